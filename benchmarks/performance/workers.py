"""Steps a second, with one worker and with one for each core."""

import os
import time
from collections.abc import Iterator

from benchmarks.performance.load import Row, play_at_random
from tests.support.servers import bundled_server

_STEPS = 50_000


def measure() -> Iterator[Row]:
    cores = len(os.sched_getaffinity(0))
    (one, _), (many, client_share) = _throughput(1), _throughput(cores)
    yield (
        f"`serve --workers {cores}`",
        f"one worker: {one:,.0f} steps/s",
        f"{many:,.0f} steps/s, {many / one:.2f} times as many, while the client takes {client_share:.2f} of a core",
    )


def _throughput(workers: int) -> tuple[float, float]:
    with bundled_server(f"--workers={workers}") as server:
        play_at_random(server.port, _STEPS // 5)
        began, cpu_before = time.perf_counter(), time.process_time()
        play_at_random(server.port, _STEPS)
        seconds = time.perf_counter() - began
    return _STEPS / seconds, (time.process_time() - cpu_before) / seconds
