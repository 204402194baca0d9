"""The trainer's losses, passed on to `metrics.jsonl` and the terminal. verl starts its own file anew on a resume."""

import json
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from minigrid_agentloop.storage.run_log import RunLog

_LINES_SHOWN = 20


class SftProgress:
    def __init__(self, verl_file: Path, log: RunLog, steps: int, say: Callable[[str], None]) -> None:
        self._file = verl_file
        self._log = log
        self._steps = steps
        self._say = say
        self._read = 0
        self._losses: list[float] = []

    def show_news(self) -> None:
        if not self._file.exists():
            return
        with self._file.open("rb") as file:
            file.seek(self._read)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._read += len(line) + 1
            entry = json.loads(line)
            step = entry["step"]
            metrics = {name: value for name, value in entry["data"].items() if value is not None}
            self._log.add_metrics(step, metrics)
            self._losses.append(metrics.get("train/loss", float("nan")))
            if step % -(-self._steps // _LINES_SHOWN) == 0 or step == self._steps:
                self._say(f"step {step:>{len(str(self._steps))}}/{self._steps}  loss {fmean(self._losses):.4f}")
                self._losses.clear()
