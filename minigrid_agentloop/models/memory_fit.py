"""Whether a run fits the GPUs and the host, by arithmetic on the model's shape, and which settings would make it fit.

Tests hold a micro-batch's figure against counted tensors. None has been held against a real GPU.
`doctor --smoke` measures the true peaks.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any, Self

from minigrid_agentloop.config.compose import Config
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.models.shape import ModelShape

GIB = 2**30
_CUDA_CONTEXTS = 1.5 * GIB  # of the trainer's process and vLLM's
_VLLM_WORKSPACE = 2 * GIB  # activations and CUDA graphs, inside vLLM's share
_RAY_PROCESSES = 6 * GIB  # on the host
_PROCESSES_OF_A_GPU = 4 * GIB  # on the host
_BYTES_PER_LOGIT = 16  # the logit, its log-prob and their gradients, in fp32
SHORTEST_VIEW = 32  # tokens between two replies, which get no logits

_A = "actor_rollout_ref"
_KEYS = {
    "vllm_share": f"{_A}.rollout.gpu_memory_utilization",
    "offloads_weights": f"{_A}.actor.fsdp_config.param_offload",
    "offloads_optimizer": f"{_A}.actor.fsdp_config.optimizer_offload",
    "recomputes": f"{_A}.model.enable_gradient_checkpointing",
    "tensor_parallel": f"{_A}.rollout.tensor_model_parallel_size",
    "tokens": "minigrid.context.max_tokens",
    "lora_rank": f"{_A}.model.lora_rank",
}


@dataclass(frozen=True)
class Workload:
    """The settings that decide a run's memory."""

    shape: ModelShape
    gpus_per_node: int
    nodes: int
    value_bytes: int  # of the type that is computed in
    reply_tokens: int
    sequences_per_pass: float
    bucket_bytes: int
    vllm_share: float
    offloads_weights: bool
    offloads_optimizer: bool
    recomputes: bool
    tensor_parallel: int
    tokens: int
    lora_rank: int
    models: int = 1  # that are trained; a critic is as large as the actor

    @classmethod
    def of(cls, config: Config, shape: ModelShape) -> Self:
        settings = config.settings
        return cls(
            shape,
            gpus_per_node=config.get("trainer.n_gpus_per_node"),
            nodes=config.get("trainer.nnodes"),
            value_bytes=4 if config.get(f"{_A}.rollout.dtype") == "float32" else 2,
            reply_tokens=settings.prompt.reply_budget,
            sequences_per_pass=config.get(f"{_A}.actor.ppo_max_token_len_per_gpu") / settings.context.max_tokens,
            bucket_bytes=config.get(f"{_A}.rollout.checkpoint_engine.update_weights_bucket_megabytes") * 2**20,
            models=2 if config.get("algorithm.adv_estimator") == "gae" else 1,
            **{name: config.get(key) for name, key in _KEYS.items()},
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), shape=ModelShape(**fields["shape"]))

    def on_a_gpu(self, card: float) -> dict[str, float]:
        """The bytes that each phase needs. The phases take turns."""
        resident = self._weights + self._moments - self._offloaded
        gradients = self._moments / 2
        moments_during_sync = 0 if self.offloads_optimizer else self._moments
        phases = {
            "rollout": resident + self.vllm_share * card,
            "update": self._weights + self._moments + gradients + self._one_pass,
            "weight sync": self._weights + moments_during_sync + self._vllm_weights + self.bucket_bytes,
        }
        return {phase: need + _CUDA_CONTEXTS for phase, need in phases.items()}

    @property
    def on_the_host(self) -> float:
        # verl reads the model in fp32: in every rank if its embeddings are tied, and else in the first alone.
        loading = 4 * self.shape.parameters
        if self.shape.is_tied:
            loading *= self.gpus_per_node
        # verl's offloading and vLLM's sleep both copy into pinned memory, which torch keeps once it has it.
        pinned = self._offloaded
        if self.lora_rank:  # without LoRA, vLLM discards its weights instead
            pinned += self._vllm_weights
        running = pinned * self.shape.pinned_growth * self.gpus_per_node
        return max(loading, running) + _RAY_PROCESSES + _PROCESSES_OF_A_GPU * self.gpus_per_node

    def cache_tokens(self, card: float) -> int:
        """What is left of vLLM's share for keys and values."""
        room = self.vllm_share * card - self._vllm_weights - _VLLM_WORKSPACE
        return int(room * self.tensor_parallel / (self.shape.cached_per_token * self.value_bytes))

    def shortfall(self, card: float, host: float) -> str | None:
        for phase, need in self.on_a_gpu(card).items():
            if need > card:
                return f"The {phase} needs about {need / GIB:.0f} GiB on each GPU, which has {card / GIB:.0f}."
        if self.cache_tokens(card) < self.tokens:
            return f"vLLM's share of a GPU, {self.vllm_share * card / GIB:.0f} GiB, cannot hold the model and a cache."
        if self.on_the_host > host:
            return f"The run needs about {self.on_the_host / GIB:.1f} GiB of host memory, and has {host / GIB:.1f}."
        return None

    @property
    def _trained(self) -> float:
        """The trained parameters that one rank holds."""
        everywhere = self.lora_rank * self.shape.adapter_per_rank or self.shape.parameters
        return self.models * everywhere / (self.gpus_per_node * self.nodes)

    @property
    def _weights(self) -> float:
        frozen = self.models * self.shape.parameters / (self.gpus_per_node * self.nodes) if self.lora_rank else 0
        return self.value_bytes * frozen + 4 * self._trained

    @property
    def _moments(self) -> float:
        return 2 * 4 * self._trained

    @property
    def _offloaded(self) -> float:
        """What the trainer keeps on the host between updates."""
        offloaded = 0.0
        if self.offloads_weights:
            offloaded += self._weights
        if self.offloads_optimizer:
            offloaded += self._moments
        return offloaded

    @property
    def _vllm_weights(self) -> float:
        return self.value_bytes * self.shape.parameters / self.tensor_parallel

    @property
    def _one_pass(self) -> float:
        """A micro-batch, and the layers that FSDP has gathered for it."""
        shape = self.shape
        gathered = 2 * shape.parameters / shape.layers + shape.vocabulary * shape.width
        tokens = self.tokens * self.sequences_per_pass
        activations = micro_batch_bytes(shape, tokens, self.reply_tokens, self.value_bytes, self.recomputes)
        return self.value_bytes * gathered + activations


def micro_batch_bytes(
    shape: ModelShape, tokens: float, reply_tokens: int, value_bytes: int = 2, recomputes: bool = True
) -> float:
    """The activations and logits of one forward and backward pass, if every reply has `reply_tokens`."""
    in_a_layer = 12 * shape.width + 4 * shape.inner
    per_token = shape.layers * in_a_layer
    if recomputes:  # each layer's input, and one layer's activations with their gradients
        per_token = shape.layers * shape.width + 2 * in_a_layer
    scored = tokens * reply_tokens / (reply_tokens + SHORTEST_VIEW)
    return value_bytes * tokens * per_token + _BYTES_PER_LOGIT * scored * shape.vocabulary


def workload_to_check(config: Config, shape: ModelShape | None) -> Workload | None:
    """The estimate knows vLLM beside FSDP2 on GPUs, with the weights in their usual places."""
    usual = {"trainer.device": "cuda", f"{_A}.rollout.name": "vllm", f"{_A}.actor.strategy": "fsdp2"}
    is_usual = all(config.get(key) == value for key, value in usual.items())
    offloads_each_layer = config.get(f"{_A}.actor.fsdp_config.offload_policy")
    has_separate_sampler = config.get("trainer.v1.trainer_mode").endswith("separate_async")
    if not shape or not config.settings.check_memory_fit or not is_usual or offloads_each_layer or has_separate_sampler:
        return None
    return Workload.of(config, shape)


def check_fit(workload: Workload, card: float, host: float) -> str:
    """`card` and `host` are the bytes of the smallest GPU and of its machine."""
    if problem := workload.shortfall(card, host):
        raise ConfigError(
            f"{problem} {_advice(workload, card, host)} This is an estimate; minigrid.check_memory_fit=false skips it."
        )
    phases = ", ".join(f"{phase} {need / GIB:.0f}" for phase, need in workload.on_a_gpu(card).items())
    return (
        f"about {phases} of {card / GIB:.0f} GiB on a GPU, and {workload.on_the_host / GIB:.0f} of {host / GIB:.0f} "
        f"on the host; a cache of {workload.cache_tokens(card):,} tokens"
    )


def _advice(workload: Workload, card: float, host: float) -> str:
    for changes in _changes(workload):
        if not replace(workload, **changes).shortfall(card, host):
            return f"It would fit with: {' '.join(f'{_KEYS[name]}={str(to).lower()}' for name, to in changes.items())}."
    return f"No setting makes it fit. Choose a smaller {_A}.model.path, or a larger machine."


def _changes(workload: Workload) -> Iterator[dict[str, Any]]:
    """Those that leave alone what is learned come first, and among them the fewest."""
    shares = sorted((share / 100 for share in range(20, 95, 5)), key=lambda share: abs(share - workload.vllm_share))
    harmless: dict[str, list[Any]] = {
        "vllm_share": shares,
        "offloads_weights": [not workload.offloads_weights],
        "offloads_optimizer": [not workload.offloads_optimizer],
        "recomputes": [True],
        "tensor_parallel": [size for size in (2, 4, 8) if workload.gpus_per_node % size == 0],
    }
    shorter = [{"tokens": tokens} for tokens in (8192, 4096, 2048, 1024) if tokens < workload.tokens]
    adapters = [] if workload.lora_rank else [{"lora_rank": 32} | each for each in [{}, *shorter]]
    for costly in [{}, *shorter, *adapters]:
        for count in range(len(harmless) + 1):
            for names in combinations(harmless, count):
                for values in product(*(harmless[name] for name in names)):
                    yield dict(zip(names, values, strict=True)) | costly
