"""Very many episodes, at once and one after another, through the real client."""

import asyncio
import resource
import time
from collections.abc import Iterator

import psutil

from benchmarks.performance.load import Row
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.episode.types import Task
from tests.support.playing import make_rules, make_settings, play_on
from tests.support.servers import Server, bundled_server

_FEW, _MANY, _TURNS, _IN_ALL = 200, 2000, 20, 100_000


def measure() -> Iterator[Row]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with bundled_server() as server:
        results = []
        for at_once in (_FEW, _MANY):
            began = time.perf_counter()
            lost, peak = asyncio.run(_play(server, range(at_once), at_once, _TURNS))
            results.append(f"{time.perf_counter() - began:.1f} s, {lost} lost, server at {peak:.0f} MiB")
        yield f"{_MANY:,} episodes of up to {_TURNS} turns at once", f"{_FEW} at once: {results[0]}", results[1]
    with bundled_server() as server:
        _, early = asyncio.run(_play(server, range(_IN_ALL // 10), _FEW, turns=1))
        lost, late = asyncio.run(_play(server, range(_IN_ALL // 10, _IN_ALL), _FEW, turns=1))
    yield (
        f"The server's memory over {_IN_ALL:,} episodes of one turn",
        f"after {_IN_ALL // 10:,}: {early:.0f} MiB",
        f"{late:.0f} MiB, {lost} lost",
    )


async def _play(running: Server, seeds: range, at_once: int, turns: int) -> tuple[int, float]:
    """Return the episodes that ended in an error, and the server's most resident memory."""
    rules, process, waiting = make_rules(episode={"max_turns": turns}), psutil.Process(running.process.pid), iter(seeds)

    async def play_some() -> int:
        return sum([bool((await play_on(server, Task("GoToLocal", seed), rules)).error) for seed in waiting])

    async with EnvServer(running.url, make_settings().env) as server:
        players, peak = asyncio.gather(*(play_some() for _ in range(at_once))), 0
        while not players.done():
            peak = max(peak, process.memory_info().rss)
            await asyncio.sleep(0.1)
    return sum(players.result()), peak / 2**20
