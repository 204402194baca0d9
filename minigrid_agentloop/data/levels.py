"""The levels of a run, each under its one name, however the user spelled it."""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from minigrid_agentloop.config.address import parse_address
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.types import LevelRules
from minigrid_agentloop.errors import ConfigError, MinigridError
from minigrid_agentloop.server.levels import SUITES, find_level, is_stock, level_ids, register_levels, start_level
from minigrid_agentloop.server.rules import rules_of


def level_names(settings: Settings, split: str = "train") -> list[str]:
    if settings.env.levels_file and settings.env.url:
        raise ConfigError("minigrid.env.levels_file is for the bundled server. Give it to yours, as `--levels-file`.")
    if settings.env.levels_file:
        register_levels(settings.env.levels_file)
    if settings.env.url:
        parse_address(settings.env.url)  # a bad address is the cause to report, rather than an unknown level
    return spell_out(settings.levels_for(split), settings.env.url)


def spell_out(entries: list[str], url: str | None) -> list[str]:
    """Replace each suite by its levels, and each spelling by the level's name."""
    names = []
    for entry in entries:
        for spelling in SUITES.get(entry.strip().casefold(), [entry]):
            names.append(level_name(spelling, url))
    return list(dict.fromkeys(names))


def notes_on_shared_names(levels: Iterable[str]) -> list[str]:
    """A line for each of these names that fits both a BabyAI and a MiniGrid level."""
    ids = level_ids()
    return [
        f"{name} means {ids[name]}. For MiniGrid's level of that name, write MiniGrid-{name}."
        for name in dict.fromkeys(levels)
        if ids.get(name, "").startswith("BabyAI-") and f"MiniGrid-{name}" in ids
    ]


def is_babyai(name: str) -> bool:
    return level_ids().get(name, "").startswith(("BabyAI-", "BALROG-"))


def level_name(spelling: str, url: str | None) -> str:
    try:
        return find_level(spelling)
    except ConfigError:
        if url and spelling.strip(" ."):
            return spelling.strip()  # somebody else's server may know it; the checks will ask
        raise


@lru_cache(maxsize=1024)
def logged_level_name(spelling: str) -> str:
    try:
        return find_level(spelling)
    except ConfigError:
        return spelling  # another server's


def stock_levels(settings: Settings) -> dict[str, LevelRules]:
    """The rules of those of the levels that `gymnasium.make` builds with no file of the user's, by id."""
    found = {}
    for name in map(logged_level_name, settings.levels):
        if name in level_ids() and is_stock(name):
            with suppress(MinigridError):  # WFC, without its patterns
                level = start_level(name, 0, kwargs=settings.env.level_kwargs)
                found[level_ids()[name]] = rules_of(level, with_skills=settings.env.actions == "skills")
    return found
