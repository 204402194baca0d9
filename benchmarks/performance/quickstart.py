"""The CPU launcher's whole run, and how soon its trainer goes on after each rollout."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.performance.handover import handover_of
from benchmarks.performance.load import Row
from minigrid_agentloop.files import read_jsonl
from tests.support.servers import ROOT


def measure() -> Iterator[Row]:
    for seed in range(5):
        yield from _run(seed)


def _run(seed: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as out_dir:
        began, peak = time.perf_counter(), 0
        command = ["bash", ROOT / "launch/grpo_cpu.sh", f"minigrid.out_dir={out_dir}", f"minigrid.seed={seed}"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
            while run.poll() is None:
                with suppress(psutil.Error, subprocess.TimeoutExpired):
                    parent = psutil.Process(run.pid)
                    peak = max(peak, sum(p.memory_full_info().pss for p in [parent, *parent.children(recursive=True)]))
                    run.wait(10)
        if run.returncode:
            raise RuntimeError("The launcher failed.")
        minutes, seconds = divmod(round(time.perf_counter() - began), 60)
        yield handover_of(Path(out_dir), "64 episodes of up to ten rows")
        validations = [line for line in read_jsonl(Path(out_dir, "metrics.jsonl")) if "val/success" in line]
    success = ", ".join(f"{line['val/success']:.0%} at step {line['step']}" for line in validations)
    yield (
        f"The quickstart, after the install, from seed {seed}",
        "",
        f"{minutes} min {seconds} s, {peak / 2**30:.1f} GiB at most, {success}",
    )
