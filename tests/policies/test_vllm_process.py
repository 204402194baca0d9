"""What surrounds vLLM's processes. None of it needs vLLM."""

import signal
import subprocess
import sys

import pytest

WORKER = """
import os, sys
from minigrid_agentloop.policies.vllm_process import TidyWorker

vars(os).pop("pidfd_open", None)  # conda's Pythons lack it
os.environ["MINIGRID_VLLM_OWNER"] = sys.argv[1]
TidyWorker()
print("started", flush=True)
sys.stdin.read()
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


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
