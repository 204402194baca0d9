"""Which tasks are for training, validation and test.

A new seed is often an old layout: the same mission and grid, with the agent elsewhere. So a layout's hash decides its
split, and a split takes those of its seeds whose layout falls to it. The three are then apart on any mix of levels,
and each is a random sample of a level's layouts. A level with too few layouts is not split: its seeds are taken as
they come.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from minigrid_agentloop.client.errors import Refused
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.settings import MissionSettings
from minigrid_agentloop.episode.types import FIRST_SEED, Task
from minigrid_agentloop.errors import ConfigError

_TRIAL = 128  # the tasks by which a level is judged
# A level is split if those tasks have so many layouts, in all and for each split.
_FEWEST_LAYOUTS = 20
_FEWEST_IN_A_SPLIT = 2
_SEEDS_FOR_EACH_TASK = 500  # a search that is slower than this has failed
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


def split_of(layout: str) -> str:
    """70% of all layouts are for training, and 15% each for validation and test. Trained models rely on this rule."""
    percentile = int.from_bytes(hashlib.sha256(layout.encode()).digest()) % 100
    if percentile < 70:
        return "train"
    return "val" if percentile < 85 else "test"


def hashes_of(starts: Iterable[Start]) -> set[str]:
    return {each for start in starts for each in start.hashes}


def states_in(hashes: Iterable[str]) -> set[str]:
    return {each for each in hashes if not each.startswith(_LAYOUT)}


def count_seen(held_out: Collection[Start], trained_on: Collection[str]) -> int:
    return sum(any(each in trained_on for each in start.hashes) for start in held_out)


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


@dataclass(frozen=True)
class TaskPool:
    """The tasks of one level that a split can draw on."""

    server: EnvServer
    level: str
    split: str
    missions: MissionSettings = _ANY_MISSION

    async def can_be_split(self) -> bool:
        """Each split judges by the same seeds, so they agree, however many tasks they want."""
        layouts: dict[str, str] = {}
        tried = 0
        async for start in self._starts(FIRST_SEED["train"], by_hash=False):
            tried += 1
            if not start.layout or tried > _TRIAL:
                break
            layouts[start.layout] = split_of(start.layout)
            sizes = Counter(layouts.values())
            if len(layouts) >= _FEWEST_LAYOUTS and all(sizes[split] >= _FEWEST_IN_A_SPLIT for split in FIRST_SEED):
                return True
        return False

    async def take(self, count: int, by_hash: bool, avoid: Sequence[Collection[str]] = ()) -> list[Start]:
        """The first `count` tasks that have none of the hashes in `avoid[0]`.

        Where fewer than one in ten do, the next set is tried, and at last none.
        """
        unwanted = avoid[0] if avoid else ()
        starts: list[Start] = []
        tried = 0
        async for start in self._starts(FIRST_SEED[self.split], by_hash):
            if not start.hashes and not self.missions.held_out:  # nothing to choose by, so spare the other resets
                return [Start(task) for task in tasks(self.level, self.split, count)]
            tried += 1
            if not count_seen([start], unwanted):
                starts.append(start)
            if len(starts) == count:
                return starts
            if tried >= _TRIAL and len(starts) * 10 < tried:
                break
        return await self.take(count, by_hash, avoid[1:])

    async def _starts(self, first_seed: int, by_hash: bool) -> AsyncIterator[Start]:
        tried = built = admitted = taken = 0
        while True:
            size = min(_AT_ONCE, tried + 1)  # one task may be all that is wanted
            wanted = [Task(self.level, first_seed + tried + index, self.split) for index in range(size)]
            tried += size
            for start in await find_starts(self.server, wanted):
                built += 1
                if not self.missions.admits(start.mission, self.split):
                    continue
                admitted += 1
                if not by_hash or split_of(start.layout or "") == self.split:
                    taken += 1
                    yield start

            if tried >= _TRIAL and built * 10 < tried:
                raise ConfigError(f"The server refused {tried - built} of {tried} seeds of {self.level}.")
            if built > _SEEDS_FOR_EACH_TASK * (admitted + 1):
                side = "name no" if self.missions.admits("", self.split) else "name a"
                raise ConfigError(
                    f"Hardly any missions of {self.level} {side} held-out pair. Change minigrid.missions.held_out, "
                    "or the level."
                )
            if admitted > _SEEDS_FOR_EACH_TASK * (taken + 1):
                raise ConfigError(
                    f"From seed {first_seed:,} on, {self.level} has hardly any layouts of the {self.split} split. "
                    "Let the level draw its layouts alike for all seeds."
                )


async def choose_starts(
    server: EnvServer, level: str, split: str, count: int, missions: MissionSettings = _ANY_MISSION
) -> list[Start]:
    pool = TaskPool(server, level, split, missions)
    return await pool.take(count, await pool.can_be_split())


async def first_start(server: EnvServer, level: str) -> Start:
    """Any task that the server can build, and always the same."""
    return (await TaskPool(server, level, "val").take(1, by_hash=False))[0]
