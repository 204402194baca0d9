"""Overrides that Hydra refuses, and those that it accepts although they change nothing or would store a secret."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from minigrid_agentloop.config.dotted_keys import flatten
from minigrid_agentloop.errors import ConfigError, suggest

GROUPS = ("recipe", "precision", "model", "game", "experiment", "memory", "method")  # a later one wins
SECTIONS = {
    *("minigrid", "actor_rollout_ref", "algorithm", "critic", "custom_reward_function", "data", "distillation"),
    *("global_profiler", "model_engine", "ray_kwargs", "reward", "reward_model", "sandbox_fusion", "skip", "trainer"),
    "transfer_queue",
}
_SENT_TO_PEERS = ("minigrid.env.reset_args.", "minigrid.eval.request_args.")
_SECRET_NAME = re.compile(r"(?:\A|_)(?:api_?key|key|token|secret|password|credentials?)\Z", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")
_NUMBER_OR_SWITCH = re.compile(r"[-+]?[\d.][\d.,_ e%+-]*|true|false|yes|no|on|off", re.IGNORECASE)
_TAKE_TEXT = ("ray_kwargs.ray_init.runtime_env.", "global_profiler.global_tool_config.")
Defaults = Callable[[], dict[str, Any]]  # by dotted key; it composes a config, which is slow


def refuse_mistakes(unresolved: Any, defaults: Defaults) -> None:
    problems = [*_keys_that_nothing_reads(unresolved, defaults), *_secrets(unresolved)]
    problems += _text_for_numbers(unresolved, defaults)
    if problems:
        raise ConfigError("\n".join(problems))


def explain_override(error: Exception, defaults: Defaults) -> str:
    unknown = re.match(r"Could not override '(.+?)'", str(error))
    if not unknown:
        first_line = str(error).strip().partition("\n")[0]
        return f"Cannot read the overrides: {first_line}. Spaces and commas need inner quotes: \"key='a, b'\"."
    key = unknown[1]
    known = list(defaults())
    meant = _meant_key(key, known)
    if meant:
        return f"There is no key {key}. Did you mean {meant}?"
    return f"There is no key {key}.{suggest(key, [*known, *GROUPS])} To add a new key, write +{key}=..."


def _meant_key(key: str, known: list[str]) -> str | None:
    """The key of which this is the ending, ours before verl's."""
    endings = [each for each in known if each.endswith(f".{key}")]
    return min(endings, key=lambda each: (not each.startswith("minigrid."), each.count(".")), default=None)


def _keys_that_nothing_reads(tree: dict[str, Any], defaults: Defaults) -> Iterator[str]:
    """A new key at the top is left alone if an interpolation reads it, or if it is like none of ours."""
    for name in tree.keys() - SECTIONS:
        if f"${{{name}" in str(tree):
            continue
        if name in GROUPS and isinstance(tree[name], dict) and tree[name].keys() & SECTIONS:
            yield (
                f"The chosen {name} file would change nothing. Its very first line must be `# @package _global_`, "
                "with no `---` or byte order mark before it."
            )
            continue
        key = next(flatten({name: tree[name]}))[0]
        meant = _meant_key(key, list(defaults()))
        nearest = f" Did you mean {meant}?" if meant else suggest(name, SECTIONS, cutoff=0.75)
        if nearest or name in GROUPS:
            yield f"Nothing reads the key {key}.{nearest}"


def _text_for_numbers(tree: dict[str, Any], defaults: Defaults) -> Iterator[str]:
    """verl converts nothing, so to it the texts "false" and "no" are true."""
    for key, value in flatten(tree):
        if not isinstance(value, str) or not _NUMBER_OR_SWITCH.fullmatch(value) or key.startswith(_TAKE_TEXT):
            continue
        if key.startswith("minigrid.") and f"${{{key}}}" not in str(tree):
            continue  # our settings convert it
        default = defaults().get(key)
        if isinstance(default, int | float):
            kind = "true or false" if isinstance(default, bool) else "a number, such as 1500 or 0.5"
            yield f"{key} is the text {value!r}. Write {kind}, without quotes."


def _secrets(tree: dict[str, Any]) -> Iterator[str]:
    """verl prints the resolved config, and the run stores it."""
    for key, value in flatten(tree):
        variables = _VARIABLE.findall(str(value))
        sent_to_a_peer = variables and key.startswith(_SENT_TO_PEERS)
        reads_a_secret = any(map(_SECRET_NAME.search, variables))
        sets_a_secret = value and ".env_vars." in key and _SECRET_NAME.search(key.rpartition(".")[2])
        if sent_to_a_peer or reads_a_secret or sets_a_secret:
            yield (
                f"{key} may hold a secret, and the config is stored and logged. For a server's token, name its "
                "variable in minigrid.env.token_env. Export any other before you launch, or before `ray start`."
            )
