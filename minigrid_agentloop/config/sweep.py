"""Hydra's sweep grammar: from overrides such as `minigrid.seed=0,1,2` to one arm for each combination."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from minigrid_agentloop.config.compose import key_of
from minigrid_agentloop.errors import ConfigError, one_line

MAX_ARMS = 1000
_LONGEST_VALUE = 40
_FOLDER_PATTERNS = ("minigrid.eval.model", "minigrid.eval.adapter")


@dataclass(frozen=True)
class Arm:
    name: str
    words: list[str]


def arms_of(words: list[str]) -> tuple[list[str], list[Arm]]:
    """Return the names of the swept keys, and the arms. The last key varies fastest, as in Hydra."""
    swept = {place: values for place, word in enumerate(words) if (values := _swept_values(word))}
    if not swept:
        raise ConfigError("-m needs a key with several values, such as minigrid.seed=0,1,2.")
    keys = [key_of(words[place]) for place in swept]
    labels = [_shortest_ending(key, keys) for key in keys]
    choices = []  # for each key: its place, its word and its part of the name, for each value
    for (place, values), key, label in zip(swept.items(), keys, labels, strict=True):
        if key == "minigrid.out_dir":
            raise ConfigError("A sweep takes one minigrid.out_dir, and makes a folder in it for each arm.")
        if key in map(key_of, words[place + 1 :]):
            raise ConfigError(f"{key} is swept, and is then set again. Give it once.")
        as_typed = words[place].partition("=")[0]
        choices.append([(place, f"{as_typed}={value}", f"{label}-{slug}") for value, slug in _slugs(key, values)])
    arms = []
    for combination in islice(product(*choices), MAX_ARMS + 1):
        own = list(words)
        for place, word, _ in combination:
            own[place] = word
        arms.append(Arm("_".join(part for _, _, part in combination), own))
    if len(arms) > MAX_ARMS:
        raise ConfigError(f"A sweep may have {MAX_ARMS:,} arms. Split this one.")
    return labels, arms


def _swept_values(word: str) -> list[str] | None:
    key, _, value = word.partition("=")
    if key in _FOLDER_PATTERNS and "*" in value:
        pattern = str(Path(value).expanduser().absolute()).removeprefix("/")
        folders = sorted(str(path) for path in Path("/").glob(pattern) if path.is_dir())
        if not folders:
            raise ConfigError(f"{key}: no folder matches {value}.")
        return folders
    try:
        override = OverridesParser.create().parse_override(word)
    except HydraException:
        return None  # a flag, or a value that is taken as typed. Its arm reports any mistake in it.
    if not override.is_sweep_override():
        return None
    try:
        return list(dict.fromkeys(islice(override.sweep_string_iterator(), MAX_ARMS + 1)))
    except HydraException:
        raise ConfigError(f"Cannot sweep {one_line(word, 80)}. List the values, as in a,b or range(3).") from None


def _shortest_ending(key: str, keys: list[str]) -> str:
    parts = key.split(".")
    for length in range(1, len(parts)):
        ending = ".".join(parts[-length:])
        if not any(f".{other}".endswith(f".{ending}") for other in keys if other != key):
            return ending
    return key


def _slugs(key: str, values: list[str]) -> list[tuple[str, str]]:
    """Each value with its part of a folder's name. A path is known by its last part. A URL may hold a secret."""
    plain = {value: re.sub(r"[^\w.+-]+", "-", Path(value).name).strip("-") for value in values}
    uses = Counter(plain.values())
    slugs = []
    for value, slug in plain.items():
        digest = hashlib.sha256(value.encode()).hexdigest()[:6]
        if key.endswith("url"):
            slug = digest
        elif uses[slug] > 1 or not 0 < len(slug) <= _LONGEST_VALUE:
            slug = f"{slug[:_LONGEST_VALUE]}-{digest}"
        slugs.append((value, slug))
    return slugs
