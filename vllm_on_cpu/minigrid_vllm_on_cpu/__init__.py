"""The entry points that vLLM calls in each of its processes. They do nothing unless MINIGRID_VLLM_ON_CPU=1."""

import os
import time


def platform_class() -> str | None:
    return f"{__name__}.platform.TorchPlatform" if os.environ.get("MINIGRID_VLLM_ON_CPU") == "1" else None


def adapt_engine() -> None:
    if not platform_class():
        return
    import vllm.config.vllm
    from vllm.distributed.device_communicators import shm_broadcast

    # Without Triton vLLM would fall back on its V1 model runner. This lets it choose as it does on a GPU.
    vllm.config.vllm.HAS_TRITON = True
    # vLLM's processes spin for a second after each message, on cores that the model needs here. They wait for a ping
    # instead, but only briefly, since a ping that closely follows another may be dropped.
    shm_broadcast.SpinCondition.__init__.__defaults__ = (0,)
    wait = shm_broadcast.SpinCondition.wait
    shm_broadcast.SpinCondition.wait = lambda condition, timeout_ms=None: wait(condition, 10)
    shm_broadcast.sched_yield = lambda: time.sleep(0.0002)
