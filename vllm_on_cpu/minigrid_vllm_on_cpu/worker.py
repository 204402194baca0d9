"""vLLM's GPU worker and GPU model runners, less what touches a device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from minigrid_vllm_on_cpu import experts, kernels, linear_attention  # noqa: F401  (importing installs them)

# Unless kv_cache_memory_bytes is given, the cache holds this many sequences of full length, within this size.
_CACHED_SEQUENCES, _MOST_CACHE_BYTES = 128, 2**30


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _Finished:
    """A stream or an event, on a device whose work is always done."""

    __init__ = record = synchronize = wait = wait_stream = wait_event = _nothing


class _Generator(torch.Generator):
    """vLLM winds a seeded one back after a part of a prompt. A CPU's cannot be, so it just draws on."""

    set_offset = _nothing

    def get_offset(self) -> int:
        return 0


def _stub_cuda() -> None:
    torch.Generator = _Generator
    torch.Event = torch.cuda.Event = torch.cuda.Stream = torch.cuda.current_stream = _Finished
    torch.cuda.set_stream = torch.accelerator.synchronize = torch.accelerator.empty_cache = _nothing
    torch.cuda.stream = nullcontext
    torch.Tensor.pin_memory = lambda tensor: tensor


class TorchWorker(Worker):
    def init_device(self) -> None:
        if self.use_v2_model_runner:
            from vllm.v1.worker.gpu.model_runner import GPUModelRunner
        else:
            from vllm.v1.worker.gpu_model_runner import GPUModelRunner
        _stub_cuda()
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)
        self._offloaded: list[tuple[torch.Tensor, torch.Tensor]] = []
        print(f"vLLM on a CPU: model runner V{2 if self.use_v2_model_runner else 1}", flush=True)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()

    def determine_available_memory(self) -> int:
        sequence = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in self.get_kv_cache_spec().values())
        return self.cache_config.kv_cache_memory_bytes or min(_CACHED_SEQUENCES * sequence, _MOST_CACHE_BYTES)

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(language_model=0.0, encoder=0.0)

    @torch.inference_mode()
    def sleep(self, level: int = 1) -> None:
        """What a GPU would give up becomes NaN, so that using it without a wake or a sync shows."""
        weights = list(self.get_model().parameters())
        self._offloaded = [(weight, weight.clone()) for weight in weights] if level == 1 else []
        for tensor in tree_leaves([weights, self.model_runner.kv_caches]):  # a recurrent layer has several
            tensor.fill_(torch.nan)
        print(f"vLLM on a CPU: sleep at level {level}", flush=True)

    @torch.inference_mode()
    def wake_up(self, tags: list[str] | None = None) -> None:
        if tags is None or "weights" in tags:
            while self._offloaded:
                weight, copy = self._offloaded.pop()
                weight.copy_(copy)
        if tags is None or "kv_cache" in tags:
            self.model_runner.post_kv_cache_wake_up()
