"""vLLM's engine is a process of its own. This starts it quietly, reads its errors, and leaves nothing behind."""

import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from minigrid_agentloop.errors import one_line
from minigrid_agentloop.files import is_installed

_OWNER = "MINIGRID_VLLM_OWNER"
_ERROR = re.compile(r"\b\w+Error: (.+)")


def prepare_environment(has_gpu: bool) -> bool:
    """Call it before vLLM is imported. Return whether vLLM will run on the CPU, as it does in a rehearsal."""
    own_the_engine()
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # a fork would keep our lock and our server's pipe open
    for name, value in {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_LOGGING_LEVEL": "ERROR"}.items():
        os.environ.setdefault(name, value)
    on_cpu = not has_gpu and is_installed("minigrid_vllm_on_cpu")
    if on_cpu:
        os.environ["MINIGRID_VLLM_ON_CPU"] = "1"
    return on_cpu


def own_the_engine() -> None:
    """The engines that this process starts with `TidyWorker` will end when it does."""
    os.environ[_OWNER] = str(os.getpid())


class TidyWorker:
    """A `worker_extension_cls` that leaves nothing behind. An engine whose owner was killed would keep the GPU."""

    def __new__(cls, **_: Any) -> "TidyWorker":
        owner = psutil.Process(int(os.environ[_OWNER]))
        threading.Thread(target=_end_with, args=[owner], daemon=True).start()
        return super().__new__(cls)

    def unlink_shared_memory(self) -> None:
        """Call it once all processes have attached. The kernel then frees the segments however those end."""
        # By inode, since a semaphore is mapped under the temporary name that it was made with.
        inodes = {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/" in line}
        for entry in os.scandir("/dev/shm"):
            if entry.name.startswith(("psm_", "sem.mp-")) and str(entry.inode()) in inodes:
                Path(entry).unlink(missing_ok=True)


def _end_with(owner: psutil.Process) -> None:
    # `owner.wait()` would go on until the owner's parent had collected its exit status.
    with suppress(psutil.NoSuchProcess):
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def output_to(log: Path) -> Iterator[None]:
    """Processes that are started meanwhile go on writing there."""
    sys.stdout.flush()
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    with log.open("ab") as file:
        for stream in saved:
            os.dup2(file.fileno(), stream)
    try:
        yield
    finally:
        sys.stdout.flush()
        for stream, copy in saved.items():
            os.dup2(copy, stream)
            os.close(copy)


def cause_of(error: Exception, log: Path) -> str:
    """An error in the engine's process reaches ours only as "see the cause above"."""
    logged = _ERROR.search(log.read_text(errors="replace")) if log.exists() else None
    return one_line(logged[1] if logged else " ".join(str(error).split()), 600)
