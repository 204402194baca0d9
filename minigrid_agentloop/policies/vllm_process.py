"""vLLM's engine is a process of its own. This starts it quietly, and reads its errors."""

import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from minigrid_agentloop.errors import one_line
from minigrid_agentloop.files import is_installed

# Left alone, each of these libraries listens on an address that other machines reach.
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
OWNER = "MINIGRID_VLLM_OWNER"
_ERROR = re.compile(r"\b\w+Error: (.+)")


def prepare_environment(has_gpu: bool) -> bool:
    """Call it before vLLM is imported. Return whether vLLM will run on the CPU, as it does in a rehearsal."""
    own_the_engine()
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # a fork would keep our lock and our server's pipe open
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.update(ON_LOOPBACK)
    on_cpu = not has_gpu and is_installed("minigrid_vllm_on_cpu")
    if on_cpu:
        os.environ["MINIGRID_VLLM_ON_CPU"] = "1"
    return on_cpu


def own_the_engine() -> None:
    """The engines that this process starts with `TidyWorker` will end when it does, and find its programs."""
    os.environ[OWNER] = str(os.getpid())
    # FlashInfer compiles with the `ninja` that pip installed, and the environment may never have been activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])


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
