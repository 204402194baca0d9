"""Running the trainer as a child process, and leaving none of its descendants behind."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 10


def supervise(command: Sequence[str], environment: dict[str, str], log: Path, on_tick: Callable[[], None]) -> int:
    """Run `command` with its output appended to `log`, and return its exit status."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Ray's orphans become our children, so that we can find them
    # Slurm sets AMD's variable for NVIDIA's cards too, and verl refuses it beside CUDA_VISIBLE_DEVICES.
    environment = {name: value for name, value in environment.items() if name != "ROCR_VISIBLE_DEVICES"}
    earlier = set(psutil.Process().children(recursive=True))
    with log.open("ab") as output:
        child = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C comes to us alone, and we stop things in order
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),  # in case we are killed outright
        )
    try:
        while child.poll() is None:
            on_tick()
            time.sleep(0.25)
        on_tick()
        return child.returncode
    finally:
        _end_descendants(child, earlier)


def run_attached(command: Sequence[str]) -> int:
    """Run a command of ours on our own terminal. If we are stopped, it is asked to stop and waited for."""
    child = subprocess.Popen(
        command, start_new_session=True, preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    )
    try:
        return child.wait()
    except KeyboardInterrupt:
        os.killpg(child.pid, signal.SIGTERM)
        child.wait()
        raise


def _end_descendants(child: subprocess.Popen[bytes], spared: set[psutil.Process]) -> None:
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE_SECONDS)
    for _ in range(5):  # one may start another just as it is killed
        left = [process for process in psutil.Process().children(recursive=True) if process not in spared]
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(left, timeout=2)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
