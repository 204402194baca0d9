"""`-m`: a command once for each arm of a sweep. Each arm is a process of its own, so it can fail alone."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from minigrid_agentloop.cli.arguments import ONLY_SHOWING
from minigrid_agentloop.cli.report import leave_report
from minigrid_agentloop.config.compose import key_of
from minigrid_agentloop.config.sweep import arms_of
from minigrid_agentloop.errors import ConfigError, RunError
from minigrid_agentloop.evaluation.report.sources import find_results
from minigrid_agentloop.launcher.console import say
from minigrid_agentloop.launcher.process import run_attached

_OUT_DIR = "minigrid.out_dir"


def run(options: Namespace) -> None:
    if not options.words:
        raise ConfigError("Give a launcher and its overrides: bash launch/warm_start.sh minigrid.seed=0,1,2")
    _sweep("sweep", options.words)


def run_command(command: list[str], words: list[str]) -> None:
    """For one of our own commands that was given `-m`."""
    name = "train" if command[0] == "supervise" else command[0]
    _sweep(f"{name}_sweep", words, [sys.executable, "-P", "-m", "minigrid_agentloop", *command])


def _sweep(kind: str, words: list[str], program: list[str] | None = None) -> None:
    labels, arms = arms_of(words)
    root = _root(words, default="_".join([kind, *labels]))
    failed = []
    for number, arm in enumerate(arms, start=1):
        say(f"== {arm.name}, arm {number} of {len(arms)}")
        if run_attached([*(program or []), *arm.words, f"{_OUT_DIR}={root / arm.name}"]):
            failed.append(arm.name)
    if not ONLY_SHOWING & {*words} and find_results(root):
        leave_report(root)
    if failed:
        raise RunError(
            f"{len(failed)} of {len(arms)} arms failed: {', '.join(failed)}. The same command tries them again."
        )


def _root(words: list[str], default: str) -> Path:
    given = [word.partition("=")[2].strip("'\"") for word in words if key_of(word) == _OUT_DIR]
    root = Path(given[-1]) if given else Path(os.environ.get("MINIGRID_HOME") or ".", "runs", default)
    return root.expanduser().resolve()
