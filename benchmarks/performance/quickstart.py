"""From `git clone` to the end of the README's first command, with empty caches."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.performance.load import Row, peak_memory
from minigrid_agentloop.files import read_jsonl
from tests.support.servers import ROOT


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        clone = Path(folder, "clone")
        began = time.perf_counter()
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        caches = {"UV_CACHE_DIR": f"{folder}/uv", "PIP_NO_CACHE_DIR": "1", "HF_HOME": f"{folder}/hub"}
        command = ["bash", "launch/grpo_cpu.sh"]
        with subprocess.Popen(command, cwd=clone, env=os.environ | caches, stdout=subprocess.DEVNULL) as run:
            gibibytes = peak_memory(run)
        minutes, seconds = divmod(round(time.perf_counter() - began), 60)
        _, *steps = read_jsonl(next(clone.glob("runs/*/metrics.jsonl")))
    parts = ("step", "gen", "adv", "old_log_prob", "update_actor")
    means = ", ".join(f"{part} {fmean(step[f'timing_s/{part}'] for step in steps):.1f} s" for part in parts)
    success = steps[-1]["val/success"]
    yield "The first command", "", f"{minutes} min {seconds} s, {gibibytes:.1f} GiB, {success:.0%}; {means}"
