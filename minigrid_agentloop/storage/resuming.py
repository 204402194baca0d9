"""What a resume takes from the stored run, and whether the two are then the same run.

They may differ in how long, where and how fast they go. A stored config may be anybody's, so only plain values are
taken from it: what names code, a file, an address or the machine has to be given again.
"""

import re
from fnmatch import fnmatch
from typing import Any

from minigrid_agentloop.config.compose import Config
from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.dotted_keys import flatten
from minigrid_agentloop.config.hooks import BUILT_IN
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
    "train": f"{_MODEL} {_REINFORCEMENT}",
    "sft": f"{_MODEL} demonstrations",
    "eval": _PLAYER,
    "demos": _PLAYER,
}
_ONLY_SPEED = "*.attn_implementation  *.fused  *.foreach"
_ALSO_TAKEN = "trainer.total_training_steps  trainer.test_freq  trainer.save_freq  trainer.v1.trainer_mode"
_NEVER_TAKEN = """
    *path  *_files  *_target_  *.custom_chat_template  *.override_config.*  *.optimizer  *.optimizer_impl
    *.quantization  *.qat.*  trainer.device  trainer.n_gpus_per_node  trainer.nnodes  minigrid.sft.verl_overrides
"""


def values_to_take(stored: dict[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """The stored and the present value of each key that the user has not set, and that is safe to take."""
    roles = Role[stored["command"].upper()] | Role.INHERITED
    theirs = Settings.parse(stored["minigrid"])
    old = _by_full_key(theirs, roles)
    new = _by_full_key(config.settings, roles)
    tree = config.resolved()

    # The user also sets some values by way of other keys: verl's limits, a file of instructions, and the mode.
    stated = _by_full_key(Settings.parse(tree["minigrid"]), roles)
    left_out = {key for key in new if new[key] != stated.get(key)}
    if config.settings.prompt.instructions_file:
        left_out.add("minigrid.prompt.instructions")
    if config.was_given("trainer.v1.trainer_mode"):
        left_out.add("algorithm.rollout_correction.rollout_is")

    left_out.update(_by_full_key(config.settings, Role.PRIVATE | Role.PATH))
    for key, hook in _by_full_key(theirs, Role.CODE).items():
        if hook is not None and hook not in BUILT_IN:
            left_out.update([key, key.replace(".functions.", ".weights.")])

    patterns = _compared_patterns(stored)
    if stored["command"] == "train":
        patterns += f" {_ALSO_TAKEN}"
    present = dict(flatten(tree))
    for key, value in flatten(stored):
        if key in present and _matches(key, patterns):
            old[key] = value
            new[key] = present[key]

    values = {}
    for key in old | new:
        is_safe = re.fullmatch(r"[\w.-]+", key, re.ASCII) and _is_plain(old.get(key))
        if is_safe and key not in left_out and not _matches(key, _NEVER_TAKEN) and not config.was_given(key):
            values[key] = (old.get(key), new.get(key))
    return values


def _is_plain(value: Any) -> bool:
    """No escape would keep an interpolation from being read: verl resolves the config in place, and reads it again."""
    if isinstance(value, list):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return "${" not in value and value != "???"
    return isinstance(value, int | float | None)


def differences(stored: dict[str, Any], run: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each key that keeps `run` from resuming `stored`.

    Many of verl's keys follow from our settings, so where one of ours differs, it alone is named.
    """
    for identity in (_own_settings, _other_keys):
        old = identity(stored)
        new = identity(run)
        changed = {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}
        if changed:
            return changed
    return {}


def identity_of(run: dict[str, Any]) -> dict[str, Any]:
    """All that `differences` compares."""
    return _own_settings(run) | _other_keys(run)


def _own_settings(run: dict[str, Any]) -> dict[str, Any]:
    values = _by_full_key(Settings.parse(run["minigrid"]), Role[run["command"].upper()])
    if values.get("minigrid.eval.policy") in ("hf", "vllm"):  # one player, whichever engine runs its weights
        values["minigrid.eval.policy"] = "a local model"
    return values


def _other_keys(run: dict[str, Any]) -> dict[str, Any]:
    patterns = _compared_patterns(run)
    values = {}
    for key, value in flatten(run):
        if isinstance(value, list):  # task files are named from the run's folder, so that it can be moved
            value = [str(item).removeprefix(str(run["minigrid"]["out_dir"])) for item in value]
        if _matches(key, patterns) and not _matches(key, _ONLY_SPEED):
            values[key] = value
    return values


def _by_full_key(settings: Settings, roles: Role) -> dict[str, Any]:
    return {f"minigrid.{key}": value for key, value in settings.values(roles).items()}


def _compared_patterns(run: dict[str, Any]) -> str:
    patterns = f"levels_code {_COMPARED[run['command']]}"
    if run["command"] == "train" and run["algorithm"]["adv_estimator"] == "gae":
        patterns += _CRITIC
    return patterns


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatch(key, pattern) for pattern in patterns.split())


def cautions_on_resuming(stored: dict[str, Any] | None, run: dict[str, Any], saved_step: int) -> list[str]:
    """Changes that are allowed, although they bear on what is learned."""
    if not stored or not saved_step:
        return []
    cautions = []
    digests = {f"reward.functions.{name}": digest for name, digest in stored.get("reward_code", {}).items()}
    for key, digest in (digests | stored.get("hook_code", {})).items():
        if run["hook_code"].get(key) != digest:
            cautions.append(f"Warning: the file of minigrid.{key} has changed, so this run may mix two methods.")
    if stored["minigrid"]["env"]["url"] and not run["minigrid"]["env"]["url"]:
        cautions.append("Warning: the run had its own server, and goes on with the bundled one. See minigrid.env.url.")
    old = stored["trainer"]["total_training_steps"]
    new = run["trainer"]["total_training_steps"]
    if old != new and run["actor_rollout_ref"]["actor"]["optim"]["lr_scheduler_type"] != "constant":
        cautions.append(
            f"Warning: the learning rate's schedule now spans {new} steps instead of {old}, so the rate "
            f"{'jumps up' if new > old else 'drops'} after step {saved_step}."
        )
    return cautions
