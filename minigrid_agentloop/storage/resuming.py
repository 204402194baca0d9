"""Whether two configs describe the same run. They may differ in how long, where and how fast it goes."""

from fnmatch import fnmatch
from typing import Any

from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.dotted_keys import flatten
from minigrid_agentloop.config.settings import Settings

# Our own settings declare whose results they change. These are the other keys that do, or that shape a checkpoint.
_MODEL = """
    actor_rollout_ref.model.*path  actor_rollout_ref.model.custom_chat_template  actor_rollout_ref.model.*_modules
    actor_rollout_ref.model.lora_*  actor_rollout_ref.model.override_config.*  actor_rollout_ref.actor.strategy
    actor_rollout_ref.actor.optim.override_optimizer_config.*  trainer.device  trainer.n_gpus_per_node  trainer.nnodes
"""
_REINFORCEMENT = """
    algorithm.*  data.*_files  data.*_max_samples  data.seed  data.train_batch_size
    actor_rollout_ref.actor.optim.*  actor_rollout_ref.actor.ppo_mini_batch_size  actor_rollout_ref.actor.ppo_epochs
    actor_rollout_ref.actor.*shuffle  actor_rollout_ref.actor.data_loader_seed  actor_rollout_ref.actor.*clip*
    actor_rollout_ref.actor.*loss*  actor_rollout_ref.actor.tau_*  actor_rollout_ref.actor.entropy_coeff
    actor_rollout_ref.actor.freeze_*  actor_rollout_ref.actor.*qat.*  actor_rollout_ref.actor.fsdp_config.fsdp_size
    actor_rollout_ref.rollout.n  actor_rollout_ref.rollout.temperature  actor_rollout_ref.rollout.top_?
    actor_rollout_ref.rollout.seed  actor_rollout_ref.rollout.do_sample  actor_rollout_ref.rollout.ignore_eos
    actor_rollout_ref.rollout.quantization  actor_rollout_ref.rollout.val_kwargs.*  trainer.critic_warmup
"""
_CRITIC = """
    critic.model.*path  critic.model.*_modules  critic.model.lora_*  critic.optim.*  critic.ppo_mini_batch_size
    critic.ppo_epochs  critic.cliprange_value  critic.loss_*
"""
_PLAYER = "player.model  player.adapter  player.run  player.step  player.weights_written  notebooks"
_COMPARED = {
    "train": f"{_MODEL} {_REINFORCEMENT}".split(),
    "sft": f"{_MODEL} demonstrations".split(),
    "eval": _PLAYER.split(),
    "demos": _PLAYER.split(),
}
_ONLY_SPEED = (".attn_implementation", ".fused", ".foreach")


def differences(stored: dict[str, Any], run: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each key that keeps `run` from resuming `stored`.

    Many of verl's keys follow from our settings, so where one of ours differs, it alone is named.
    """
    for identity in (_own_settings, _other_keys):
        old, new = identity(stored), identity(run)
        changed = {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}
        if changed:
            return changed
    return {}


def identity_of(run: dict[str, Any]) -> dict[str, Any]:
    """All that `differences` compares."""
    return _own_settings(run) | _other_keys(run)


def _own_settings(run: dict[str, Any]) -> dict[str, Any]:
    values = Settings.parse(run["minigrid"]).values(Role[run["command"].upper()])
    if values.get("eval.policy") in ("hf", "vllm"):  # one player, whichever engine runs its weights
        values["eval.policy"] = "a local model"
    return {f"minigrid.{key}": value for key, value in values.items()}


def _other_keys(run: dict[str, Any]) -> dict[str, Any]:
    out_dir, values = str(run["minigrid"]["out_dir"]), {}
    has_critic = run["command"] == "train" and run["algorithm"]["adv_estimator"] == "gae"
    patterns = ["levels_code", *_COMPARED[run["command"]]] + _CRITIC.split() * has_critic
    for key, value in flatten(run):
        if any(fnmatch(key, pattern) for pattern in patterns) and not key.endswith(_ONLY_SPEED):
            # Task files are named from the run's folder, so that it can be moved.
            values[key] = [str(item).removeprefix(out_dir) for item in value] if isinstance(value, list) else value
    return values


def cautions_on_resuming(stored: dict[str, Any] | None, run: dict[str, Any], saved_step: int) -> list[str]:
    """Changes that are allowed, although they bear on what is learned."""
    if not stored or not saved_step:
        return []
    cautions = []
    digests = {f"reward.functions.{name}": digest for name, digest in stored.get("reward_code", {}).items()}
    for key, digest in (digests | stored.get("hook_code", {})).items():
        if run["hook_code"].get(key) != digest:
            cautions.append(f"Warning: the file of minigrid.{key} has changed, so this run may mix two methods.")
    old, new = (each["trainer"]["total_training_steps"] for each in (stored, run))
    if old != new and run["actor_rollout_ref"]["actor"]["optim"]["lr_scheduler_type"] != "constant":
        cautions.append(
            f"Warning: the learning rate's schedule now spans {new} steps instead of {old}, so the rate "
            f"{'jumps up' if new > old else 'drops'} after step {saved_step}."
        )
    return cautions
