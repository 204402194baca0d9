"""verl's three modes of training, under its own trainers and under ours."""

from collections.abc import Iterator
from typing import Any

from minigrid_agentloop.config.settings import Settings

MODE = "trainer.v1.trainer_mode"
# For each of verl's modes, the name of our trainer that extends it.
OUR_MODES = {
    "sync": "minigrid",
    "colocate_async": "minigrid_colocate_async",
    "separate_async": "minigrid_separate_async",
}
_A = "actor_rollout_ref"
_SEPARATE = "trainer.v1.separate_async"


def is_ours(tree: Any) -> bool:
    return tree.trainer.v1.trainer_mode in OUR_MODES.values()


def mode_of(tree: Any) -> str:
    """By verl's name for it."""
    name = tree.trainer.v1.trainer_mode
    return next((mode for mode, ours in OUR_MODES.items() if ours == name), name)


def batches_ahead(tree: Any) -> float:
    """How many batches are being played beside the one that a step waits for."""
    return tree.trainer.v1.get(mode_of(tree), {}).get("num_warmup_batches", 0)


def updates_per_step(tree: Any) -> int:
    return tree.data.train_batch_size // tree.actor_rollout_ref.actor.ppo_mini_batch_size


def sends_adapter_apart(tree: Any) -> bool:
    """Whether a LoRA adapter travels, without its base, to a sampler on devices of its own."""
    model = tree.actor_rollout_ref.model
    return mode_of(tree) == "separate_async" and model.lora_rank > 0 and not model.lora.merge


def asynchrony_problems(tree: Any, settings: Settings) -> Iterator[str]:
    mode = mode_of(tree)
    if sends_adapter_apart(tree) and not is_ours(tree):
        yield f"In verl's separate_async only a merged adapter reaches the sampler. Set {_A}.model.lora.merge=true."
    if mode == "sync" or not is_ours(tree):
        return
    correction = tree.algorithm.rollout_correction
    threshold = tree.trainer.v1.sampler.max_off_policy_threshold
    is_corrected = correction and (correction.rollout_is or correction.bypass_mode)
    if not is_corrected or not tree.actor_rollout_ref.rollout.calculate_log_probs:
        yield (
            f"In {mode}, tokens of older weights would be trained as if the present ones had sampled them. Set "
            f"algorithm.rollout_correction.rollout_is=token and {_A}.rollout.calculate_log_probs=true."
        )
    if threshold is not None and threshold < batches_ahead(tree) + 1:
        yield (
            f"With {batches_ahead(tree)} batches ahead, episodes get staler than "
            f"trainer.v1.sampler.max_off_policy_threshold={threshold}. Raise it, or lower "
            f"trainer.v1.{mode}.num_warmup_batches."
        )
    if settings.memory.mode == "branch":
        yield f"In {mode} a chain's next episode would start before its notebook was rewritten. Use memory=shared."
    if mode == "separate_async":
        yield from _separate_problems(tree)


def _separate_problems(tree: Any) -> Iterator[str]:
    rollout = tree.actor_rollout_ref.rollout
    options = tree.trainer.v1.separate_async
    if rollout.nnodes < 1 or rollout.n_gpus_per_node < 1:
        yield f"separate_async needs GPUs for the sampler. Set {_A}.rollout.nnodes and {_A}.rollout.n_gpus_per_node."
    if rollout.checkpoint_engine.backend == "naive":
        yield f"In separate_async weights travel between GPUs. Set {_A}.rollout.checkpoint_engine.backend=nccl."
    if sends_adapter_apart(tree) and rollout.load_format.startswith("dummy"):
        yield f"The sampler is sent only the adapter, and must read its base. Set {_A}.rollout.load_format=safetensors."
    if sends_adapter_apart(tree) and rollout.checkpoint_engine.backend == "delta_sharded":
        yield f"delta_sharded cannot carry a LoRA adapter. Set {_A}.rollout.checkpoint_engine.backend=nccl."
    if options.parameter_sync_step != updates_per_step(tree):
        yield f"{_SEPARATE}.parameter_sync_step must be the mini-batches in a batch: {updates_per_step(tree)}."
    if options.hybrid_rollout.enable_switch:
        yield f"{_SEPARATE}.hybrid_rollout.enable_switch needs verl's replay buffer, and so its stock trainer."
