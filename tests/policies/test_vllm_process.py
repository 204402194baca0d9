"""What surrounds vLLM's processes. None of it needs vLLM."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.servers import free_port
from tests.support.sockets import beyond_loopback, listeners

WORKER = """
import os, sys
from minigrid_agentloop.policies.vllm_worker import TidyWorker

vars(os).pop("pidfd_open", None)  # conda's Pythons lack it
os.environ["MINIGRID_VLLM_OWNER"] = sys.argv[1]
TidyWorker()
print("started", flush=True)
sys.stdin.read()
"""
RANK_0 = """
import os, sys
import torch.distributed
from minigrid_agentloop.policies.vllm_process import prepare_environment
from minigrid_agentloop.policies.vllm_worker import TidyWorker

prepare_environment(has_gpu=True)
url = f"tcp://127.0.0.1:{sys.argv[1]}"
if sys.argv[2] == "tidy":
    worker = TidyWorker(rank=0, distributed_init_method=url)
torch.distributed.init_process_group("gloo", url, rank=0, world_size=1)
print("started", flush=True)
sys.stdin.read()
"""
FIND_PYTHON = """
import shutil
from minigrid_agentloop.policies.vllm_process import own_the_engine

own_the_engine()
print(shutil.which("python3"), shutil.which("sh"), sep="\\n")
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


@pytest.mark.slow
@pytest.mark.parametrize("is_collected", [True, False], ids=["gone", "zombie"])
def test_a_worker_ends_with_its_owner(is_collected):
    with (
        subprocess.Popen(["cat"], **PIPES) as owner,
        subprocess.Popen([sys.executable, "-c", WORKER, str(owner.pid)], **PIPES) as worker,
    ):
        assert worker.stdout.readline() == "started\n"
        assert worker.poll() is None
        owner.kill()
        if is_collected:
            owner.wait()
        assert worker.wait(60) == -signal.SIGTERM


def test_an_engine_finds_the_programs_of_an_environment_that_was_never_activated():
    found = subprocess.check_output([sys.executable, "-c", FIND_PYTHON], env={"PATH": "/usr/bin:/bin"}, text=True)
    python, shell = map(Path, found.splitlines())
    assert python.parent == Path(sys.executable).parent
    assert shell.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("worker", "is_exposed"), [("tidy", False), pytest.param("plain", True, marks=pytest.mark.long)]
)
def test_only_a_tidy_worker_keeps_torchs_store_on_loopback(worker, is_exposed):
    port = free_port()
    with subprocess.Popen([sys.executable, "-c", RANK_0, str(port), worker], **PIPES) as process:
        assert process.stdout.readline() == "started\n"
        found = listeners([psutil.Process(process.pid)])
    assert port in {port for _, _, port in found}
    assert bool(beyond_loopback(found)) == is_exposed
