"""In the tests a bundled server is forked from a Python that has its imports already, which spares seconds each time.

Importing this module makes a process start its servers so, once `forked_servers` has named the stand-in.
"""

import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace

from minigrid_agentloop.client import bundled
from minigrid_agentloop.launcher.forking import preloaded_python
from tests.support.servers import ROOT

_STAND_IN = "TEST_SERVERS_PYTHON"


def _use_the_stand_in():
    bundled.sys = SimpleNamespace(executable=os.environ.get(_STAND_IN, sys.executable))


@contextmanager
def forked_servers():
    with preloaded_python(["tests.support.server_imports"], {"PYTHONPATH": str(ROOT)}) as stand_in:
        os.environ[_STAND_IN] = stand_in
        _use_the_stand_in()
        yield


_use_the_stand_in()
