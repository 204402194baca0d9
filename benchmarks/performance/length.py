"""What a turn costs in a whole step with real vLLM, in short and long episodes with at most 12 turns of history."""

import tempfile
from collections.abc import Iterator

from benchmarks.performance.load import Row
from benchmarks.performance.server import PLAIN_SERVER
from benchmarks.performance.step import MAZES, describe, mean, our_steps, overrides_for
from tests.support.servers import Server, running


def measure() -> Iterator[Row]:
    yield "A turn of MultiRoom, with a window of 12 turns", _cost(12), _cost(120)


def _cost(turns: int) -> str:
    case = [*MAZES, f"minigrid.episode.max_turns={turns}", "minigrid.context.max_turns=12"]
    with tempfile.TemporaryDirectory() as folder, running(Server([PLAIN_SERVER])) as server:
        steps, gibibytes = our_steps(overrides_for(case, server, folder), folder)
    milliseconds = 1000 * mean(steps, "timing_s/step") / (mean(steps, "train/turns") * mean(steps, "train/episodes"))
    return f"{turns} turns: {milliseconds:.1f} ms a turn; {describe(steps)}, in {gibibytes:.1f} GiB"
