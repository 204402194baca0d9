"""How long the CPU launcher takes to its first episode."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks.performance.load import Row
from minigrid_agentloop.launcher.forking import PY_EXECUTABLE
from tests.support.servers import ROOT

_ONE_SHORT_EPISODE_FIRST = ["minigrid.rows.val=1", "minigrid.episode.max_turns=1", "trainer.total_training_steps=1"]


def measure() -> Iterator[Row]:
    plain, forked = _seconds(f"+{PY_EXECUTABLE}={sys.executable}"), _seconds()
    yield (
        "From `launch/grpo_cpu.sh` to the end of its first episode",
        f"each process imports verl itself: {plain:.0f} s",
        f"{forked:.0f} s, {forked / plain:.0%} of that",
    )


def _seconds(*overrides: str) -> float:
    with tempfile.TemporaryDirectory() as out_dir:
        command = ["bash", ROOT / "launch/grpo_cpu.sh", *_ONE_SHORT_EPISODE_FIRST, f"minigrid.out_dir={out_dir}"]
        began = time.perf_counter()
        with subprocess.Popen([*command, *overrides], stdout=subprocess.PIPE, text=True) as run:
            (ended,) = [time.perf_counter() for line in run.stdout if line.startswith("step 0")]
    return ended - began
