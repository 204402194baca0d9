"""What a person at the terminal needs to know of a run, read from the files that the trainer writes."""

import json
import math
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from minigrid_agentloop.errors import one_line
from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.rl.agreement import LOGPROB_GAP
from minigrid_agentloop.rl.scores import cut_off_note
from minigrid_agentloop.storage.run_folder import METRICS

LOG = "train.log"
_OUR_ERROR = re.compile(r"^minigrid_agentloop\.[\w.]+: (.+)", re.MULTILINE)
_TAIL_LINES = 25
_BARREN_STEPS = 5
_MOSTLY = 0.9
_CAUSE = "GRPO learns only from groups in which some do better than others."
_SUSPECT_GAP = 0.1  # meant to be well above rounding in bf16


def say(text: str) -> None:
    print(text, flush=True)


def warn(text: str) -> None:
    """For what a dry run says too, whose standard output is the command alone."""
    print(text, file=sys.stderr, flush=True)


def show_config(tree: dict[str, Any]) -> None:
    say(yaml.safe_dump(tree, sort_keys=False, allow_unicode=True).rstrip())


def report(check: str, finding: str) -> None:
    say(f"{check:<9} {finding}")


class Progress:
    def __init__(
        self, out_dir: Path, levels: list[str], steps: int, verbose: bool, say: Callable[[str], None], advice: str = ""
    ) -> None:
        """`advice` is for a run that gets no learning signal."""
        self._advice = f"{_CAUSE} {advice}".strip()
        self._metrics = out_dir / METRICS
        self._log = out_dir / LOG
        self._levels = levels
        self._steps = steps
        self._verbose = verbose
        self._say = say
        self._log_read = size_of(self._log)
        self._last_line = self._read_last_lines()[-1:]
        self._barren_steps = 0
        self._first_seen: tuple[int, float] | None = None  # a step, and when it was shown

    def show_news(self) -> None:
        if self._verbose and (text := _read_from(self._log, self._log_read)):
            self._log_read += len(text)
            self._say(text.decode(errors="replace").rstrip("\n"))
        lines = self._read_last_lines()
        if not self._last_line:
            news = lines
        elif self._last_line[0] in lines:
            news = lines[lines.index(self._last_line[0]) + 1 :]
        else:
            news = []  # on a resume the trainer cuts the file back, and its last line is then old news
        self._last_line = lines[-1:]
        for line in news:
            self._show_step(json.loads(line))

    def summary(self) -> str:
        logged = list(read_jsonl(self._metrics)) if self._metrics.exists() else []
        lines = []
        if not any(line.get("train/success") for line in logged):
            lines.append(f"No training episode succeeded. {self._advice}")
        validations = [line for line in logged if "val/success" in line]
        if not validations:
            return "\n".join([*lines, "There was no validation."])
        earlier = validations[:-1][:1]  # the first, unless it is the only one
        last = validations[-1]
        steps = " -> ".join(f"step {line['step']}" for line in [*earlier, last])
        lines.append(f"Held-out success, {steps}:")
        for level in self._levels:
            if f"val/{level}/success" in last:
                rates = [f"{line[f'val/{level}/success']:.0%}" for line in earlier]
                lines.append(f"  {level}: {' -> '.join([*rates, _success(last, f'val/{level}')])}")
        return "\n".join(lines)

    def _show_step(self, line: dict[str, Any]) -> None:
        head = f"step {line['step']:>{len(str(self._steps))}}/{self._steps}"
        if "train/reward" in line:
            text = f"{head}  success {line['train/success']:4.0%}  reward {line['train/reward']:5.2f}"
            text += f"  turns {line['train/turns']:4.1f}  invalid {line['train/unreadable']:3.0%}"
            if "train/no_signal_groups" in line:
                text += f"  zero advantage {line['train/no_signal_groups']:4.0%}"
            if cause := cut_off_note(line.get("train/cut_off")):
                text += f"  {cause}"
            if line.get(LOGPROB_GAP) is not None:
                text += f"  log-prob gap {line[LOGPROB_GAP]:.0e}"
            if line["train/errors"]:
                text += f"  errors {line['train/errors']:.0f}"
            if "timing_s/step" in line:
                text += f"  {line['timing_s/step']:.1f} s"
            self._say(text + self._time_left(line["step"]))
        self._warn(line)
        for level in self._levels:
            if f"val/{level}/success" in line:
                self._say(f"{head}  held-out {level}: {_success(line, f'val/{level}')}")

    def _time_left(self, step: int) -> str:
        """By the clock since the first step that was shown, so validation and saving count too."""
        self._first_seen = self._first_seen or (step, time.monotonic())
        first, began = self._first_seen
        if not first < step < self._steps:
            return ""
        minutes = math.ceil((time.monotonic() - began) / (step - first) * (self._steps - step) / 60)
        return f"  {minutes // 60} h {minutes % 60} min left" if minutes >= 60 else f"  {minutes} min left"

    def _warn(self, line: dict[str, Any]) -> None:
        if (line.get(LOGPROB_GAP) or 0) > _SUSPECT_GAP:
            self._say(
                "Warning: sampler and trainer disagree on log-probs. The weights may not be reaching the sampler."
            )
        for source in self._levels:
            if f"train/{source}/turns" not in line and line.get(f"train/{source}/errors"):
                self._say(f"Warning: {line[f'train/{source}/errors']:.0f} episodes of {source} failed. See {LOG}.")
        if line.get("memory/flawed"):
            self._say("Warning: a notebook was cut to minigrid.memory's limits, or is no longer UTF-8 text.")
        if "train/success" in line:
            mostly_tied = line.get("train/no_signal_groups", 0) >= _MOSTLY and line["train/success"] < 0.5
            self._barren_steps = self._barren_steps + 1 if mostly_tied or not line["train/success"] else 0
            if self._barren_steps == _BARREN_STEPS:
                self._say(f"Warning: hardly any episode has succeeded in {_BARREN_STEPS} steps. {self._advice}")

    def _read_last_lines(self) -> list[bytes]:
        """The whole lines in the end of the file: more than can be written between two looks."""
        if not self._metrics.exists():
            return []
        start = max(0, size_of(self._metrics) - 2**20)
        lines = _read_from(self._metrics, start).split(b"\n")[:-1]
        return lines[1:] if start else lines


def size_of(log: Path) -> int:
    return log.stat().st_size if log.exists() else 0


def cause_of_failure(log: Path, start: int, saved_step: int) -> str:
    """Our own last error in the log from `start` on, or else its last lines."""
    text = _read_from(log, start).decode(errors="replace")
    tail = "\n".join(one_line(re.sub(r"\x1b\[[\d;]*m", "", line), 400) for line in text.splitlines()[-_TAIL_LINES:])
    errors = _OUR_ERROR.findall(text)
    cause = errors[-1] if errors else f"The trainer failed. {log} ends:\n{tail}"
    if saved_step:
        cause += f"\nThe same command resumes from step {saved_step}."
    return cause


def _read_from(log: Path, start: int) -> bytes:
    with log.open("rb") as file:
        file.seek(start)
        return file.read()


def _success(line: dict[str, Any], prefix: str) -> str:
    text = f"{line[f'{prefix}/success']:.0%} of {line[f'{prefix}/episodes']:.0f} episodes"
    if line[f"{prefix}/errors"]:
        text += f", {line[f'{prefix}/errors']:.0f} of them errors"
    if cause := cut_off_note(line.get(f"{prefix}/cut_off")):
        text += f", with {cause}"
    rates = [f"{rate:.0%}" for name, rate in line.items() if name.startswith(f"{prefix}/success_at_attempt_")]
    if rates:
        text += f" (by attempt: {', '.join(rates)})"
    return text
