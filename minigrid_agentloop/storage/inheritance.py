"""Settings that come with a run, a model or a set of demonstrations. The command line wins over them."""

from collections.abc import Callable
from typing import Any

from minigrid_agentloop.config.compose import Config
from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.hooks import BUILT_IN, absolute, hook_paths
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.errors import ConfigError, one_line

_TRUST = "If you trust this folder, add minigrid.eval.trust_remote_code=true."


def settings_from(config: Config, stored: dict[str, Any], warn: Callable[[str], None]) -> Settings:
    """The settings for playing as a stored run or an exported model did."""
    role = Role.EXPORTED if stored["command"] == "export" else Role.INHERITED
    settings = config.settings.with_values(_inherited(config, stored, role, warn))
    if stored["minigrid"]["env"]["levels_file"] and not settings.env.levels_file:
        warn("Warning: the run had a levels file, which is code. To play its levels, set minigrid.env.levels_file.")
    if stored["minigrid"]["env"]["url"] and not settings.env.url:
        warn("Warning: the run had its own server, and this uses the bundled one. To use it, set minigrid.env.url.")
    return settings


def inherit(config: Config, stored: dict[str, Any], role: Role, warn: Callable[[str], None]) -> Config:
    """The stored values become overrides, so that the trainer's process gets them too."""
    inherited = _inherited(config, stored, role, warn)
    return config.with_values({f"minigrid.{key}": value for key, value in inherited.items()})


def check_same_observation(stored: dict[str, Any], settings: Settings) -> None:
    """For learning from a log, which holds the text that was read and not the `Observation`. A file may have moved."""
    theirs = Settings.parse(stored["minigrid"]).prompt.observation
    if (theirs or "").rpartition(":")[2] != (settings.prompt.observation or "").rpartition(":")[2]:
        raise ConfigError(
            f"These episodes were logged with minigrid.prompt.observation={one_line(theirs or 'null')}, and cannot "
            "be worded anew. Use that function, or make new demonstrations."
        )


def _inherited(config: Config, stored: dict[str, Any], role: Role, warn: Callable[[str], None]) -> dict[str, Any]:
    theirs = Settings.parse(stored["minigrid"])
    ours = config.settings.values(role)
    ours |= {key: absolute(path) for key, path in hook_paths(config.settings).items()}  # as a run stores them
    changes_results = theirs.values_without(Role.NOT_EVAL)
    taken = {}
    for key, value in theirs.values(role).items():
        replaced_by_file = key == "prompt.instructions" and config.was_given("minigrid.prompt.instructions_file")
        if not replaced_by_file and not config.was_given(f"minigrid.{key}"):
            taken[key] = value
        elif key in changes_results and (replaced_by_file or ours.get(key) != value):
            was = "null" if value is None else one_line(value, 40)
            warn(f"Warning: minigrid.{key} departs from the run's setting, which was {was}.")
    if not config.settings.eval.trust_remote_code:
        _leave_out_code(taken, hook_paths(theirs), warn)
    return taken


def _leave_out_code(taken: dict[str, Any], hooks: dict[str, str], warn: Callable[[str], None]) -> None:
    """One part of a weighted sum can be left out. Without any other hook, the model would play another game."""
    for key, path in hooks.items():
        if key not in taken or path in BUILT_IN:
            continue
        if ".functions." not in key:
            raise ConfigError(
                f"The run used minigrid.{key}={one_line(path)}, which is code. {_TRUST} "
                f"Or name your own copy, with minigrid.{key}=FILE:NAME."
            )
        del taken[key]
        taken.pop(key.replace(".functions.", ".weights.", 1), None)  # a weight without its function is an error
        warn(f"Warning: the run's minigrid.{one_line(key, 60)} is code, and is left out. {_TRUST}")
