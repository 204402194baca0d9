"""How soon the trainer goes on after a rollout."""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.performance.load import Row
from minigrid_agentloop.files import read_jsonl
from tests.support.servers import ROOT

_VERL_POLL_SECONDS = 2
_BATCH_OF_L40S = ["data.train_batch_size=4", "actor_rollout_ref.rollout.n=8", "minigrid.context.max_turns=null"]


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as out_dir:
        overrides = [*_BATCH_OF_L40S, "trainer.total_training_steps=15", f"minigrid.out_dir={out_dir}"]
        subprocess.run(["bash", ROOT / "launch/grpo_cpu.sh", *overrides], stdout=subprocess.DEVNULL, check=True)
        yield handover_of(Path(out_dir), "32 episodes of one row")


def handover_of(out_dir: Path, batch: str) -> Row:
    steps = list(read_jsonl(out_dir / "metrics.jsonl"))[1:]
    lags = [line["timing_s/after_last_episode"] for line in steps]
    polled = [lag + -line["timing_s/gen"] % _VERL_POLL_SECONDS for lag, line in zip(lags, steps, strict=True)]
    return (
        f"From the last episode's end to the trainer going on, with {batch}",
        f"verl's {_VERL_POLL_SECONDS} s poll, worked out for the same rollouts: {fmean(polled):.2f} s",
        f"{fmean(lags):.2f} s on average, {max(lags):.2f} s at most",
    )
