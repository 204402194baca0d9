"""Which seeds are for training and which are held out.

A new seed is often an old layout: the same mission and grid, with the agent elsewhere. A held-out task is unseen when
no training task has its layout. Where a level has too few layouts for that, it is only kept from starting in the very
same state, and where it has too few states, the seeds are used as they come.
"""

import asyncio
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from minigrid_agentloop.client.errors import Refused
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.settings import MissionSettings
from minigrid_agentloop.episode.types import FIRST_SEED, Task
from minigrid_agentloop.errors import ConfigError

# A search ends when, after this many seeds, fewer than one in SEEDS_FOR_EACH_TASK was usable.
_FAIR_TRIAL = 128
SEEDS_FOR_EACH_TASK = 10
_SEEDS_FOR_EACH_MISSION = 500
_ANY_MISSION = MissionSettings()
_AT_ONCE = 16
_LAYOUT = "layout:"  # tells a layout's hash from a state's where both are in one set


@dataclass(frozen=True, slots=True)
class Start:
    """A task with the server's hashes of how it begins, where the server gives them."""

    task: Task
    state: str | None = None
    layout: str | None = None
    mission: str = field(default="", compare=False)

    @property
    def hashes(self) -> set[str]:
        return {each for each in (self.state, self.layout and _LAYOUT + self.layout) if each}


def hashes_of(starts: Iterable[Start]) -> set[str]:
    return {each for start in starts for each in start.hashes}


def count_seen(held_out: Collection[Start], trained_on: Collection[str]) -> int:
    return sum(any(each in trained_on for each in start.hashes) for start in held_out)


def knows_layouts(trained_on: Collection[str]) -> bool:
    """The first release kept only states, which say nothing of the layouts that were seen."""
    return not trained_on or any(each.startswith(_LAYOUT) for each in trained_on)


def overlap_warning(level: str, seen: int, held_out: int) -> str:
    return (
        f"Warning: {seen} of {level}'s {held_out} held-out tasks have the mission and grid of a task that is trained "
        "on. The level has too few layouts to keep them apart."
    )


def tasks(level: str, split: str, count: int) -> list[Task]:
    return [Task(level, FIRST_SEED[split] + index, split) for index in range(count)]


async def find_starts(server: EnvServer, wanted: list[Task]) -> list[Start]:
    """A seed that the server cannot build is left out."""

    async def find(task: Task) -> list[Start]:
        with server.environment() as env:
            try:
                first = await env.reset(task)
            except Refused:
                return []
        return [Start(task, first.state_hash, first.layout_hash, first.mission)]

    starts: list[Start] = []
    for at in range(0, len(wanted), _AT_ONCE):
        for found in await asyncio.gather(*map(find, wanted[at : at + _AT_ONCE])):
            starts += found
    return starts


async def split_level(
    server: EnvServer,
    level: str,
    train: int,
    val: int,
    trained_on: Collection[str] = (),
    missions: MissionSettings = _ANY_MISSION,
) -> tuple[list[Start], list[Start]]:
    """Return the training starts, and the held-out ones that could share a layout: those of the seen missions."""
    held_out = await choose_starts(server, level, "val", val, trained_on, missions.model_copy(update={"play": "seen"}))
    return await choose_starts(server, level, "train", train, hashes_of(held_out), missions), held_out


async def choose_starts(
    server: EnvServer,
    level: str,
    split: str,
    count: int,
    avoid: Collection[str] = (),
    missions: MissionSettings = _ANY_MISSION,
) -> list[Start]:
    """The split's first `count` seeds that have none of the hashes in `avoid`, as far as the level allows."""
    starts: list[Start] = []
    tried = other_missions = 0
    while len(starts) < count:
        if other_missions > _SEEDS_FOR_EACH_MISSION * (tried - other_missions + 1):
            side = "name no" if split == "train" or missions.play == "seen" else "name a"
            raise ConfigError(
                f"Hardly any missions of {level} {side} held-out pair. Change minigrid.missions.held_out, or the level."
            )
        if tried - other_missions >= _FAIR_TRIAL and len(starts) * SEEDS_FOR_EACH_TASK < tried - other_missions:
            if not avoid:
                raise ConfigError(f"The server refused {tried - len(starts)} of {tried} seeds of {level}.")
            states = {each for each in avoid if not each.startswith(_LAYOUT)}
            if len(states) == len(avoid):  # even they leave too few seeds
                states = set()
            return await choose_starts(server, level, split, count, states, missions)
        size = min(_AT_ONCE, count - len(starts))
        found = await find_starts(server, [Task(level, FIRST_SEED[split] + tried + n, split) for n in range(size)])
        if found and not found[0].hashes and not missions.held_out:  # nothing to compare, so spare the other resets
            return [Start(task) for task in tasks(level, split, count)]
        admitted = [start for start in found if missions.admits(start.mission, split)]
        starts += [start for start in admitted if not count_seen([start], avoid)]
        tried = tried + size
        other_missions = other_missions + len(found) - len(admitted)
    return starts
