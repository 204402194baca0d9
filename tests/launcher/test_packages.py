"""An environment in which a package is installed and does not load, as after a mismatched install."""

import os
import subprocess
import sys

import pytest

from tests.support.runs import MISMATCH, with_broken

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("package", "override", "named"),
    [("torchvision", "minigrid.env.view=image", "torchvision"), ("tensordict", "minigrid.seed=0", "verl")],
)
def test_a_package_that_the_run_needs_gets_one_sentence(tmp_path, package, override, named):
    command = [sys.executable, "-m", "minigrid_agentloop", "doctor", override]
    environment = os.environ | with_broken(package, tmp_path)
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    (sentence,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert sentence.startswith(f"Error: {named}") and MISMATCH in sentence and "pip install" in sentence
