"""Whose `out_dir` it is. verl would resume from any checkpoint that it finds there."""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from minigrid_agentloop.config.compose import Config
from minigrid_agentloop.config.hooks import code_digests
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.prompts import load_instructions
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.files import write_text
from minigrid_agentloop.storage.resuming import differences

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
EPISODES = "episodes.jsonl"
SUMMARY = "summary.json"
NOTEBOOKS = "notebooks.jsonl"
GROUPS = "groups.jsonl"
TINY_FOLDER = "tiny-model"
_LONGEST_NAME = 60
FORMAT_VERSION = 1
_OF_A_TRAINER = ("train.log", "trained_layouts.json", "wandb-id", TINY_FOLDER)
_WRITTEN_BY = {
    "train": (*_OF_A_TRAINER, "report.html", "instructions.txt", NOTEBOOKS, GROUPS),
    "sft": (*_OF_A_TRAINER, "model", "rows.parquet", "verl_sft.yaml"),
    "eval": (SUMMARY, "plan.json", "report.html"),
    "demos": ("demos.json", "dropped.jsonl", "chat.jsonl"),
}
_HOLDINGS = {"train": "a training run", "sft": "a fine-tuning run", "eval": "an evaluation", "demos": "demonstrations"}


def choose_out_dir(settings: Settings, kind: str, model: str) -> Path:
    if settings.out_dir:
        return Path(settings.out_dir).expanduser().resolve()
    levels = "+".join(settings.levels)
    if len(levels) > _LONGEST_NAME:
        levels = f"{len(settings.levels)}-levels-{hashlib.sha256(levels.encode()).hexdigest()[:8]}"
    name = re.sub(r"[^\w.+-]+", "-", f"{kind}_{model[-2 * _LONGEST_NAME :]}_{levels}_seed{settings.seed}")
    return Path(os.environ.get("MINIGRID_HOME") or ".", "runs", name).resolve()


def describe_run(command: str, config: Config) -> dict[str, Any]:
    described = describe_settings(command, config.settings, config.out_dir)
    described["hook_code"] = code_digests(config.settings)
    return {"recipe": config.recipe, "began_as": config.began_as, **config.resolved(), **described}


def describe_settings(command: str, settings: Settings, out_dir: Path) -> dict[str, Any]:
    """The settings as they are stored: with the instructions themselves, since their file may change."""
    stored: dict[str, Any] = settings.model_dump(mode="json") | {"out_dir": str(out_dir)}
    if settings.prompt.instructions_file:
        stored["prompt"] |= {"instructions": load_instructions(settings), "instructions_file": None}
    described = {"format_version": FORMAT_VERSION, "command": command, "minigrid": stored}
    if settings.env.levels_file:
        described["levels_code"] = hashlib.sha256(Path(settings.env.levels_file).read_bytes()).hexdigest()[:16]
    return described


def find_log(given: str, key: str) -> Path:
    path = Path(given).expanduser().resolve()
    if path.is_dir():
        path /= EPISODES
    if not path.is_file():
        raise ConfigError(f"There is no {path}. {key} takes an {EPISODES}, or the folder of one.")
    return path


def holds_results(out_dir: Path) -> bool:
    """A folder in which nothing was logged or saved yet belongs to nobody."""
    return (out_dir / METRICS).exists() or (out_dir / EPISODES).exists() or any(out_dir.glob("checkpoints/*"))


def is_in_use(out_dir: Path) -> bool:
    """Whether a run holds the folder now. Unlike `claim`, this writes nothing and needs no right to."""
    try:
        with (out_dir / ".lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def check_same_run(out_dir: Path, run: dict[str, Any]) -> None:
    if out_dir.is_file():
        raise ConfigError(f"{out_dir} is a file. Choose another minigrid.out_dir.")
    stored = read_run(out_dir)
    in_the_way = [name for name in (CONFIG, *_WRITTEN_BY[run["command"]]) if (out_dir / name).exists()]
    if in_the_way and stored is None:
        raise ConfigError(
            f"{out_dir / in_the_way[0]} was not written by minigrid-agentloop, and would be lost. "
            "Move it, or choose another minigrid.out_dir."
        )
    if not holds_results(out_dir):
        return
    fix = "Choose another minigrid.out_dir, or delete that folder."
    if stored is None:
        raise ConfigError(f"{out_dir} holds results but no readable {CONFIG}. {fix}")
    if stored["command"] != run["command"]:
        raise ConfigError(f"{out_dir} holds {holding(stored)}. {fix}")
    changes = [
        f"\n  {key} was {one_line(old, 60)}, and is now {one_line(new, 60)}"
        for key, (old, new) in differences(stored, run).items()
    ]
    if changes:
        raise ConfigError(
            f"{out_dir} holds a different run:{''.join(changes[:5])}\n{fix} To resume, give the old values."
        )
    if run.get("trainer", {}).get("resume_mode") == "disable":
        raise ConfigError(f"{out_dir} holds a run, and trainer.resume_mode=disable would write over it. {fix}")


def check_same_tasks(out_dir: Path, settings: Settings) -> None:
    stored = read_run(out_dir)
    if stored and stored["minigrid"]["rows"] != settings.rows.model_dump():
        raise ConfigError(f"{out_dir} holds a run with other minigrid.rows. Choose another minigrid.out_dir.")


def holding(run: dict[str, Any]) -> str:
    return _HOLDINGS.get(run["command"], "a model")


def read_run(out_dir: Path, name: str = CONFIG) -> dict[str, Any] | None:
    """The stored config. A setting that came with a later release than the run's has its default."""
    try:
        stored = yaml.load((out_dir / name).read_text(encoding="utf-8-sig"), yaml.CSafeLoader)
    except (OSError, UnicodeError, yaml.YAMLError):
        return None
    if not isinstance(stored, dict) or not stored.keys() >= {"command", "minigrid"}:
        return None
    if stored.get("format_version", 1) > FORMAT_VERSION:
        raise ConfigError(f"{out_dir} was written by a newer release. Upgrade minigrid-agentloop.")
    try:
        settings = Settings.parse(stored["minigrid"])
        if "level_rules" not in settings.prompt.model_fields_set or "prompt" not in settings.model_fields_set:
            settings = settings.with_values({"prompt.level_rules": False})
        return stored | {"minigrid": settings.model_dump(mode="json")}
    except ConfigError as error:
        raise ConfigError(
            f"{out_dir / name} cannot be used: {error}\nUndo any edit to it or, if a newer release wrote it, upgrade."
        ) from None


@contextmanager
def claim(out_dir: Path, run: dict[str, Any]) -> Iterator[None]:
    """Hold the folder for one run. The lock goes with the process, however that ends."""
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(out_dir / ".lock", timeout=0.5, fallback_to_soft=False))
        except Timeout:
            raise ConfigError(f"Another run is using {out_dir}. Stop it, or choose another minigrid.out_dir.") from None
        except OSError:
            pass  # some network file systems have no locks
        check_same_run(out_dir, run)
        write_text(out_dir / CONFIG, yaml.safe_dump(run, sort_keys=False, allow_unicode=True))
        yield
