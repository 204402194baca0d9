"""What a resume or a branch takes from a stored run, so that a default can change without stranding it.

A stored config may be anybody's, so only plain values are taken from it: what names code, a file, an address or the
machine has to be given again.
"""

import re
from typing import Any

from omegaconf import OmegaConf

from minigrid_agentloop.config.compose import Config
from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.dotted_keys import flatten, matches
from minigrid_agentloop.config.hooks import BUILT_IN
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.errors import one_line
from minigrid_agentloop.storage.identity import Run, counts

Values = dict[str, tuple[Any, Any]]  # the stored value and the present one, by dotted key

_LENGTHS = "trainer.total_training_steps  trainer.test_freq  trainer.save_freq"
# Any other text of verl's might name a module or a file.
_SAFE_WORDS = """
    algorithm.*  *loss_mode  *loss_agg_mode  *loss_type  *.optim.*_type  *.optim.warmup_style  *_modules  *dtype
    *.strategy  trainer.v1.trainer_mode  trainer.v1.sampler.*_strategy
"""
_NEVER_TAKEN = """
    *path  *_file  *_files  *_lib  *.custom_chat_template  *.override_config.*  *.engine_kwargs.*  *.qat.*  skip.*
    trainer.n_gpus_per_node  trainer.nnodes  minigrid.sft.verl_overrides  minigrid.demos.source  minigrid.eval.policy
    minigrid.eval.api_model  minigrid.eval.*_args.*
"""


def _settings_to_take(stored: Run, config: Config, settings: Settings) -> Values:
    """Those of our settings that the user has not set."""
    theirs = Settings.parse(stored["minigrid"])
    old = _by_full_key(theirs.values_without(Role.PRIVATE | Role.PATH))
    new = _by_full_key(settings.values_without(Role.PRIVATE | Role.PATH))
    inherited = _by_full_key(theirs.values(Role.INHERITED))

    # The user also sets some values by way of other keys: verl's limits, and a file of instructions.
    stated = Settings.parse(OmegaConf.to_container(config.tree.minigrid, resolve=True))
    implied = _by_full_key(config.settings.values_without(Role(0))).items()
    as_stated = _by_full_key(stated.values_without(Role(0)))
    left_out = {key for key, value in implied if value != as_stated.get(key)}
    if settings.prompt.instructions_file:
        left_out.add("minigrid.prompt.instructions")
    for key, hook in _by_full_key(theirs.values(Role.CODE)).items():
        if hook is not None and hook not in BUILT_IN:
            left_out.update([key, key.replace(".functions.", ".weights.")])

    keys = [key for key in old | new if key in inherited or _is_wanted(key, stored)]
    return {
        key: (old.get(key), new.get(key))
        for key in keys
        if key not in left_out and _can_be_taken(key, old.get(key), config)
    }


def values_to_take(stored: Run, config: Config) -> Values:
    """The same, and verl's keys."""
    old = dict(flatten(stored))
    written = dict(flatten(OmegaConf.to_container(config.tree)))
    present = dict(flatten(config.resolved()))
    values = _settings_to_take(stored, config, config.settings)
    for key, value in old.items():
        is_known = key in present or matches(key, "actor_rollout_ref.*.mixed_precision.*_dtype")
        is_safe = not _holds_text(value) or matches(key, _SAFE_WORDS)
        is_verls = is_known and not key.startswith("minigrid.")
        if is_verls and is_safe and _is_wanted(key, stored) and _can_be_taken(key, value, config):
            values[key] = (value, present.get(key))
    for key in (written.keys() & present.keys()) - old.keys():  # the recipe has gained it since
        is_verls = written[key] is not None and not key.startswith("minigrid.")
        if is_verls and counts(key, stored) and _can_be_taken(key, None, config):
            values[key] = (None, written[key])
    if config.was_given("trainer.v1.trainer_mode"):
        values.pop("algorithm.rollout_correction.rollout_is", None)

    # A key that followed another in the stored run goes on following it.
    followers = {key for key in present if key not in written or not _is_plain(written[key])}
    leaders = {key: old[key] for key in written.keys() & old.keys() - followers if _is_plain(old[key])}
    as_stored = config.with_values({key: value for key, value in leaders.items() if value != written[key]})
    return {key: pair for key, pair in values.items() if key not in followers or as_stored.get(key) != pair[0]}


def changed_defaults(stored: Run, config: Config, settings: Settings) -> Values:
    """All that `eval` and `demos` take. Without a setting that was once chosen, another evaluation may be meant."""
    chosen = {f"minigrid.{key}" for key in [*stored.get("not_default", ()), *settings.departures()]}
    return {key: pair for key, pair in _settings_to_take(stored, config, settings).items() if key not in chosen}


def report_taken(values: Values, folder: object) -> str | None:
    changes = [f"{key}={one_line(old, 40)}" for key, (old, new) in values.items() if old != new]
    return f"Taken from the run in {folder}: {', '.join(changes)}." if changes else None


def _is_wanted(key: str, stored: Run) -> bool:
    return counts(key, stored) or (stored["command"] == "train" and matches(key, _LENGTHS))


def _can_be_taken(key: str, value: Any, config: Config) -> bool:
    is_safe = re.fullmatch(r"[\w.-]+", key, re.ASCII) and _is_plain(value) and not matches(key, _NEVER_TAKEN)
    return bool(is_safe) and not config.was_given(key)


def _is_plain(value: Any) -> bool:
    """No escape would keep an interpolation from being read: verl resolves the config in place, and reads it again."""
    if isinstance(value, list):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return "${" not in value and value != "???"
    return isinstance(value, int | float | None)


def _holds_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and any(map(_holds_text, value)))


def _by_full_key(values: dict[str, Any]) -> dict[str, Any]:
    return {f"minigrid.{key}": value for key, value in values.items()}
