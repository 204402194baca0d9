"""The whole loop: demonstrations, fine-tuning, GRPO, an evaluation of each stage, and one report.

Each stage is one of our commands, in a process and a folder of its own. So each resumes by itself, and `--dry-run`
prints commands that can be run by hand.
"""

import re
import shlex
import sys
import time
from argparse import Namespace
from pathlib import Path

from minigrid_agentloop.config.compose import MODEL, key_of
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import write_text
from minigrid_agentloop.launcher.console import say, warn
from minigrid_agentloop.launcher.process import run_attached
from minigrid_agentloop.storage.run_folder import METRICS, SUMMARY, holding, read_run

_OUT_DIR = "minigrid.out_dir"
_TEACHER = ("minigrid.eval.policy", "minigrid.eval.model", "minigrid.eval.adapter")


def run(options: Namespace) -> None:
    folders = _with_keys(options.overrides, _OUT_DIR)
    if not folders:
        raise ConfigError(f"Say where the results go: {_OUT_DIR}=FOLDER")
    root = Path(folders[-1].partition("=")[2]).expanduser()
    _check_root(root)
    stages = _stages(root, options)
    if options.dry_run:
        for words in stages.values():
            say(shlex.join(["minigrid-agentloop", *map(_without_secrets, words)]))
        return

    began = time.monotonic()
    for name, words in stages.items():
        say(f"== {name}, after {time.monotonic() - began:.0f} s")
        _run_command(words)
    for result in (root / "eval/3-grpo" / SUMMARY, root / "grpo" / METRICS):
        write_text(root / result.name, result.read_text(encoding="utf-8"))
    results = [root / "sft", root / "grpo", *sorted(root.glob("eval/*"))]
    _run_command(["report", *map(str, results), "--output", str(root / "report.html")])
    say(f"Done after {time.monotonic() - began:.0f} s. The last stage's figures are in {root / SUMMARY}")


def _check_root(root: Path) -> None:
    """Its last act is to write these files, which must then be no one else's."""
    fix = f"Choose another {_OUT_DIR}."
    stored = read_run(root)
    if root.is_file():
        raise ConfigError(f"{root} is a file. {fix}")
    if stored:
        raise ConfigError(f"{root} holds {holding(stored)}, and a warm start needs a folder of its own. {fix}")
    has_begun = any(read_run(root / stage) for stage in ("demos", "sft", "grpo"))
    for name in (SUMMARY, METRICS, "report.html"):
        if (root / name).exists() and not has_begun:
            raise ConfigError(f"{root / name} was not written by a warm start, and would be lost. {fix}")


def _stages(root: Path, options: Namespace) -> dict[str, list[str]]:
    """Each stage's folder, and its command. A policy that is named only gives the demonstrations."""
    teacher = _with_keys(options.overrides, *_TEACHER)
    first_model = _with_keys(options.overrides, MODEL)
    recipe = _with_keys(options.overrides, "recipe") or ["recipe=cpu"]
    shared = [word for word in options.overrides if key_of(word) not in (*_TEACHER, MODEL, "recipe", _OUT_DIR)]
    training = [*shared, recipe[-1]]
    if options.rehearse:
        training.append("--rehearse")
    evaluation = ["eval", *_evaluation_sizes(root, options.rehearse), *shared]
    of_sft = [*evaluation, f"minigrid.eval.model={root / 'sft'}"]
    of_grpo = [*evaluation, f"minigrid.eval.model={root / 'grpo'}"]

    stages = {
        "demos": ["demos", *shared, *teacher, "minigrid.episode.train_max_turns=null"],
        "sft": ["sft", *training, *first_model, f"minigrid.sft.demos={root / 'demos'}"],
        "grpo": ["train", *training, f"{MODEL}={root / 'sft'}"],
        "eval/1-untrained": [*of_sft, "minigrid.eval.step=0", "minigrid.eval.name=untrained"],
        "eval/2-sft": [*of_grpo, "minigrid.eval.step=0", "minigrid.eval.name=SFT"],
        "eval/3-grpo": [*of_grpo, "minigrid.eval.name=SFT+GRPO"],
        "eval/4-random": [*of_grpo, "minigrid.eval.policy=random"],
        "eval/5-bot": [*of_grpo, "minigrid.eval.policy=bot"],
    }
    if options.no_untrained:
        del stages["eval/1-untrained"]
    return {name: [*words, f"{_OUT_DIR}={root / name}"] for name, words in stages.items()}


def _evaluation_sizes(root: Path, rehearsing: bool) -> list[str]:
    """A recipe may shorten validation to suit its hardware, and all evaluations must play the same game.

    A rehearsal's are short, unless some in its folder have been played to the end already.
    """
    begun = filter(None, map(read_run, root.glob("eval/*")))
    if rehearsing and all(run["minigrid"]["episode"]["max_turns"] for run in begun):
        return ["minigrid.eval.episodes=8", "minigrid.episode.max_turns=4"]
    return ["minigrid.eval.episodes=100", "minigrid.episode.max_turns=null"]


def _run_command(words: list[str]) -> None:
    status = run_attached([sys.executable, "-P", "-m", "minigrid_agentloop", *words])
    if status:
        warn(f"The warm start stopped in `{words[0]}`. The same command resumes.")
        sys.exit(status if status > 0 else 128 - status)  # a signal, as a shell would report it


def _with_keys(overrides: list[str], *keys: str) -> list[str]:
    return [word for word in overrides if key_of(word) in keys]


def _without_secrets(word: str) -> str:
    """A URL's login or query may be one."""
    return re.sub(r"url=.*[@?].*", "url=hidden", word)
