"""Episodes an hour in each of the trainer's modes, when one group in eight is long and the server is slow."""

import asyncio
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from subprocess import DEVNULL

from benchmarks.performance.load import Row
from minigrid_agentloop.files import read_jsonl
from tests.support.forking import forked_workers
from tests.support.proxy import Proxy
from tests.support.servers import bundled_server

_DELAY_SECONDS = 0.2
_OVERRIDES = [
    *("recipe=cpu", "minigrid.levels=[GoToObjS4,UnlockLocal]", "+minigrid.curriculum.weights.GoToObjS4=7"),
    *("minigrid.episode.train_max_turns=80", "minigrid.rows.train=128", "minigrid.rows.val=1"),
    *("data.train_batch_size=8", "trainer.total_training_steps=12", "minigrid.skip_no_signal=false"),
    *("trainer.val_before_train=false", "trainer.test_freq=-1"),
]


def measure() -> Iterator[Row]:
    with forked_workers() as quick_start, bundled_server() as server:
        runs = {
            mode: asyncio.run(_train(server.port, quick_start, f"trainer.v1.trainer_mode={mode}"))
            for mode in ("sync", "colocate_async", "separate_async")
        }
    baseline = runs.pop("sync")
    for mode, steps in runs.items():
        gain = _episodes_an_hour(steps) / _episodes_an_hour(baseline)
        yield f"Episodes an hour in `{mode}`", f"`sync`: {_describe(baseline)}", f"{_describe(steps)}; {gain:.1f} times"


async def _train(port: int, *overrides: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as out_dir:
        async with Proxy(port, lambda data: _DELAY_SECONDS) as proxy:
            where = [f"minigrid.env.url={proxy.url}", f"minigrid.out_dir={out_dir}"]
            run = await asyncio.create_subprocess_exec(
                sys.executable, "-m", "minigrid_agentloop", "train", *_OVERRIDES, *overrides, *where, stdout=DEVNULL
            )
            if await run.wait():
                raise RuntimeError("The run failed.")
        return list(read_jsonl(Path(out_dir, "metrics.jsonl")))


def _episodes_an_hour(steps: list[dict[str, float]]) -> float:
    """Over all steps, so the first one's wait and the last one's count too."""
    return 3600 * sum(step["train/episodes"] for step in steps) / sum(step["timing_s/step"] for step in steps)


def _describe(steps: list[dict[str, float]]) -> str:
    turns = sum(step["train/turns"] for step in steps) / len(steps)
    return f"{_episodes_an_hour(steps):,.0f}, of {turns:.1f} turns on average"
