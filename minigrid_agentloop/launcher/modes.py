"""What follows from `trainer.v1.trainer_mode`, so that choosing a mode takes that one override."""

from typing import Any

from minigrid_agentloop.config.compose import Config
from minigrid_agentloop.config.modes import MODE, OUR_MODES, mode_of, updates_per_step

_A = "actor_rollout_ref"
_TRANSFER = f"{_A}.rollout.checkpoint_engine"


def values_for_mode(config: Config) -> dict[str, Any]:
    """A value that the user gave stays, and is checked like any other."""
    mode = mode_of(config.tree)
    values = {}
    if mode != "sync" and not config.get("algorithm.rollout_correction.bypass_mode"):
        key = "algorithm.rollout_correction.rollout_is"
        values[key] = config.get(key) or "token"
    if mode == "separate_async":
        values |= _for_separate_gpus(config)
    unset = {key: value for key, value in values.items() if not config.was_given(key)}
    return unset | {MODE: OUR_MODES.get(mode, mode)}


def sampler_gpus(config: Config) -> int:
    """Those that only sample."""
    if mode_of(config.tree) != "separate_async":
        return 0
    return config.get(f"{_A}.rollout.n_gpus_per_node") * config.get(f"{_A}.rollout.nnodes")


def _for_separate_gpus(config: Config) -> dict[str, Any]:
    values = {
        f"{_A}.hybrid_engine": False,
        f"{_A}.rollout.nnodes": config.get(f"{_A}.rollout.nnodes") or 1,
    }
    if config.get(f"{_A}.actor.ppo_mini_batch_size"):
        values["trainer.v1.separate_async.parameter_sync_step"] = updates_per_step(config.tree)
    if config.get("trainer.device") == "cpu":
        values[f"{_TRANSFER}.backend"] = "object_store"
        values[f"{_TRANSFER}.custom_backend_module"] = "minigrid_agentloop.training.cpu.engine"
    elif config.get(f"{_TRANSFER}.backend") == "naive":
        values[f"{_TRANSFER}.backend"] = "nccl"
    return values
