"""The server's CPU time for a step."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.performance.load import Row, cpu_seconds, play_at_random
from tests.support.servers import Server, bundled_server, running

PLAIN_SERVER = str(Path(__file__).with_name("plain_server.py"))


def measure() -> Iterator[Row]:
    with running(Server([PLAIN_SERVER])) as plain_server, bundled_server() as our_server:
        for level in ("GoToLocal", "BossLevel"):
            plain, ours = _microseconds(plain_server, level, 8_000), _microseconds(our_server, level, 30_000)
            yield (
                f"Server CPU for a step of {level} in groups of 8, resets included",
                f"stock OpenEnv and minigrid: {plain:,.0f} µs",
                f"{ours:.0f} µs, {plain / ours:.1f} times less",
            )


def _microseconds(server: Server, level: str, steps: int) -> float:
    play_at_random(server.port, steps // 10, level, first_seed=10**6)
    before = cpu_seconds(server.process.pid)
    play_at_random(server.port, steps, level)
    return 1e6 * (cpu_seconds(server.process.pid) - before) / steps
