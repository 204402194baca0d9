"""How long the CPU launcher and a rehearsal take to their first episode."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks.performance.load import Row
from minigrid_agentloop.launcher.forking import PY_EXECUTABLE
from tests.support.servers import ROOT
from tests.support.vllm import TINY_REHEARSAL

_ONE_SHORT_EPISODE_FIRST = ["minigrid.rows.val=1", "minigrid.episode.max_turns=1"]


def measure() -> Iterator[Row]:
    for launcher, flags in (("grpo_cpu.sh", ()), ("grpo_l40s.sh", TINY_REHEARSAL)):
        plain = _seconds(launcher, *flags, f"+{PY_EXECUTABLE}={sys.executable}")
        forked = _seconds(launcher, *flags)
        yield (
            f"From `{' '.join([launcher, *flags[:1]])}` to the end of its first episode",
            f"each process imports verl itself: {plain:.0f} s",
            f"{forked:.0f} s, {forked / plain:.0%} of that",
        )


def _seconds(launcher: str, *overrides: str) -> float:
    with tempfile.TemporaryDirectory() as out_dir:
        command = ["bash", ROOT / "launch" / launcher, *_ONE_SHORT_EPISODE_FIRST, f"minigrid.out_dir={out_dir}"]
        began = time.perf_counter()
        with subprocess.Popen([*command, *overrides], stdout=subprocess.PIPE, text=True) as run:
            ended = next(time.perf_counter() for line in run.stdout if line.startswith("step"))
            run.terminate()
            run.communicate()
    return ended - began
