"""One fork server for all the tests' runs, with vLLM imported too. Runs that test how processes start do not use it."""

import shlex
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from minigrid_agentloop.launcher import forking
from tests.support.servers import ROOT

PRELOADED = (
    *forking.PRELOADED,
    "tests.support.quick_servers",
    *("verl.trainer.sft_trainer", "transformers.models.llama.modeling_llama"),
    *(
        "minigrid_agentloop.cli.supervise",
        "minigrid_agentloop.evaluation.report.page",
        "minigrid_agentloop.models.tiny",
    ),
)
# These are read on import.
ENVIRONMENT = {
    **{"VERL_PLATFORM": "cpu", "MINIGRID_VLLM_ON_CPU": "1", "OMP_NUM_THREADS": "1", "TQ_NUM_THREADS": "1"},
    **{"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_LOGGING_LEVEL": "WARN"},
    "PYTHONPATH": str(ROOT),
}


@contextmanager
def forked_workers():
    """Yield the override with which a run uses it."""
    modules = PRELOADED + (forking.PRELOADED_FOR_VLLM if find_spec("minigrid_vllm_on_cpu") else ())
    with forking.preloaded_python(modules, ENVIRONMENT) as stand_in:
        first, last = Path(stand_in).read_text().splitlines()
        real = f'case "$*" in -I*|*" serve "*) exec {shlex.quote(sys.executable)} "$@";; esac'  # for the launchers
        Path(stand_in).write_text(f"{first}\n{real}\n{last}\n")
        yield f"++{forking.PY_EXECUTABLE}={stand_in}"


def stand_in_of(words):
    """The stand-in that `forked_workers` names, if its override is among the words."""
    return next((str(word).partition("=")[2] for word in words if ".py_executable=" in str(word)), None)
