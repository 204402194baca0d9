"""A step on a CPU while another process keeps one core busy."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks.performance.load import Row

_OURS = [sys.executable, "-m", "minigrid_agentloop"]
_SPIN = [sys.executable, "-c", "while True: pass"]


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        demos = [
            "demos",
            "minigrid.levels=GoToLocal",
            "minigrid.demos.episodes=300",
            f"minigrid.out_dir={folder}/demos",
        ]
        subprocess.run([*_OURS, *demos], stdout=subprocess.DEVNULL, check=True)
        sft = ["sft", "recipe=cpu", "minigrid.levels=GoToLocal", f"minigrid.sft.demos={folder}/demos"]
        sft += ["minigrid.sft.epochs=3", f"minigrid.out_dir={folder}/sft"]
        with subprocess.Popen([*_OURS, *sft], stdout=subprocess.PIPE, text=True) as run:
            steps = (int(line.split()[1].split("/")[0]) for line in run.stdout if line.startswith("step"))
            idle = _milliseconds_a_step(steps)
            with subprocess.Popen(_SPIN, start_new_session=True) as other:
                busy = _milliseconds_a_step(steps)
                other.kill()
            run.communicate()
    yield (
        "A step of `sft` beside a busy core",
        f"idle: {idle:.0f} ms",
        f"{busy:.0f} ms, {busy / idle:.1f} times as long",
    )


def _milliseconds_a_step(steps: Iterator[int]) -> float:
    """Over seven of the twenty lines of progress."""
    first, began = next(steps), time.perf_counter()
    last = [next(steps) for _ in range(7)][-1]
    return 1000 * (time.perf_counter() - began) / (last - first)
