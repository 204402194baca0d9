"""Whose `out_dir` it is. verl would resume from any checkpoint that it finds there."""

import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from minigrid_agentloop.config.compose import TINY, Config
from minigrid_agentloop.config.dotted_keys import matches
from minigrid_agentloop.config.hooks import hook_files
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.prompts import load_instructions
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.files import read_jsonl, write_text
from minigrid_agentloop.storage import digests
from minigrid_agentloop.storage.earlier_releases import settings_in, with_digests
from minigrid_agentloop.storage.identity import OURS, Run, counts, differences, essence, identity_of
from minigrid_agentloop.storage.paths import is_hook, is_library, moved_to, paths_in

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
_MADE_BY_A_RUN = f". {EPISODES} {TINY_FOLDER} model model/adapter merged-step* adapter-step* checkpoints/global_step_*"
_HOLDINGS = {"train": "a training run", "sft": "a fine-tuning run", "eval": "an evaluation", "demos": "demonstrations"}


def choose_out_dir(settings: Settings, kind: str, model: str) -> Path:
    if settings.out_dir:
        return Path(settings.out_dir).expanduser().resolve()
    levels = "+".join(settings.levels)
    if len(levels) > _LONGEST_NAME:
        levels = f"{len(settings.levels)}-levels-{digests.of_text(levels)[:8]}"
    name = re.sub(r"[^\w.+-]+", "-", f"{kind}_{model[-2 * _LONGEST_NAME :]}_{levels}_seed{settings.seed}")
    return Path(os.environ.get("MINIGRID_HOME") or ".", "runs", name).resolve()


def own_folder(settings: Settings, name: str, describe: Callable[[Path], Run]) -> Path:
    """The user's out_dir. Else the usual folder or a numbered one: that which holds this very run, or the first free.

    Another server may play another game, so here its address counts too.
    """
    run = describe(Path(os.devnull))
    usual = choose_out_dir(settings, run["command"], name)
    if settings.out_dir:
        return usual
    for folder in [usual, *usual.parent.glob(f"{usual.name}-[0-9]*")]:
        stored = read_run(folder)
        is_same_server = stored and stored["minigrid"]["env"]["url"] == run["minigrid"]["env"]["url"]
        if stored and is_same_server and identity_of(stored) == identity_of(run):
            return folder
    numbered = (usual.with_name(f"{usual.name}-{number}") for number in count(2))
    return next(folder for folder in chain([usual], numbered) if not holds_results(folder))


def describe_run(command: str, config: Config) -> Run:
    tree = config.resolved()
    del tree["minigrid"]
    about = {"recipe": config.recipe, "began_as": config.began_as}
    return describe_settings(command, config.settings, config.out_dir, **about, **tree)


def describe_settings(command: str, settings: Settings, out_dir: Path, **more: Any) -> Run:
    """What config.yaml holds: the settings, `more`, and a digest and the maker of each file that they name."""
    stored: dict[str, Any] = settings.model_dump(mode="json") | {"out_dir": str(out_dir)}
    if settings.prompt.instructions_file:
        stored["prompt"] |= {"instructions": load_instructions(settings), "instructions_file": None}
    run = more | {"minigrid": stored, "format_version": FORMAT_VERSION, "command": command}
    if command in ("eval", "demos"):
        run["not_default"] = settings.departures()

    code = {f"minigrid.{key}": file for key, file in hook_files(settings).items()}
    if settings.env.levels_file:
        code["minigrid.env.levels_file"] = Path(settings.env.levels_file)
    found = {key: digests.of_code(file) for key, file in code.items()} | more.get("digests", {})
    for key, path in _inputs(run).items():
        if key not in found:
            found[key] = digests.of_module(path) if is_library(key) else digests.of_path(path)
    return run | {"digests": {key: digest for key, digest in found.items() if digest}, "made_by": _makers(run)}


def _inputs(run: Run) -> dict[str, str]:
    """The paths that count, less hooks, our own modules, and what the run makes for itself."""
    own = Path(run["minigrid"]["out_dir"])
    inputs = {}
    for key, path in paths_in(run).items():
        is_ours = path == TINY or path.startswith(OURS) or Path(path).is_relative_to(own / "rows")
        if counts(key, run) and not is_hook(key) and not is_ours:
            inputs[key] = path
    return inputs


def _makers(run: Run, seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The run that made each input, where one of ours did."""
    seen = (*seen, Path(run["minigrid"]["out_dir"]))
    essences: dict[Path, Run] = {}  # YAML writes one object once
    makers = {}
    for key, name in _inputs(run).items():
        path = Path(name)
        for folder in [path, *path.parents[:2]] if path.is_absolute() else []:
            part = str(path.relative_to(folder))
            if folder not in seen and matches(part, _MADE_BY_A_RUN) and (maker := read_run(folder, seen=seen)):
                makers[key] = {"part": part, "run": essences.setdefault(folder, essence(maker))}
    return makers


def find_log(given: str, key: str) -> Path:
    path = Path(given).expanduser().resolve()
    if path.is_dir():
        path /= EPISODES
    if not path.is_file():
        raise ConfigError(f"There is no {path}. {key} takes an {EPISODES}, or the folder of one.")
    return path


def holds_results(out_dir: Path) -> bool:
    """A folder belongs to nobody until something is logged or saved there, other than errors."""
    if (out_dir / METRICS).exists() or any(out_dir.glob("checkpoints/*")):
        return True
    logs = [out_dir / name for name in (EPISODES, "dropped.jsonl") if (out_dir / name).exists()]
    if not (out_dir / CONFIG).exists():
        return bool(logs)
    return any(not record.get("error") for log in logs for record in read_jsonl(log))


def is_in_use(out_dir: Path) -> bool:
    """Whether a run holds the folder now. Unlike `claim`, this writes nothing and needs no right to."""
    try:
        with (out_dir / ".lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def check_same_run(out_dir: Path, run: Run) -> None:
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
    changes = differences(identity_of(stored), identity_of(run))
    if changes:
        raise ConfigError(f"{out_dir} holds a different run:{listed(changes)}\n{fix} {_how_to_go_on(run)}")
    if run.get("trainer", {}).get("resume_mode") == "disable":
        raise ConfigError(f"{out_dir} holds a run, and trainer.resume_mode=disable would write over it. {fix}")


def _how_to_go_on(run: Run) -> str:
    if run["command"] != "train":
        return "To resume, give the old values."
    return (
        "To resume, give the old values. To go on from its weights with the new ones, add another minigrid.out_dir "
        "and trainer.resume_from_path=FOLDER/checkpoints/global_step_N."
    )


def listed(changes: dict[str, tuple[Any, Any]]) -> str:
    """Many of verl's keys follow from our settings, so where one of ours differs, it alone is named."""
    keys = [key for key in changes if key.startswith("minigrid.")] or list(changes)
    return "".join(
        f"\n  {key} was {one_line(changes[key][0], 60)}, and is now {one_line(changes[key][1], 60)}" for key in keys[:5]
    )


def check_same_tasks(out_dir: Path, settings: Settings) -> None:
    stored = read_run(out_dir)
    if stored and stored["minigrid"]["rows"] != settings.rows.model_dump():
        raise ConfigError(f"{out_dir} holds a run with other minigrid.rows. Choose another minigrid.out_dir.")


def holding(run: Run) -> str:
    return _HOLDINGS.get(run["command"], "a model")


def read_run(out_dir: Path, name: str = CONFIG, seen: tuple[Path, ...] = ()) -> Run | None:
    """The stored config, as this release would have written it in the place where it lies now."""
    try:
        stored = yaml.load((out_dir / name).read_text(encoding="utf-8-sig"), yaml.CSafeLoader)
    except (OSError, UnicodeError, yaml.YAMLError):
        return None
    if not isinstance(stored, dict) or not stored.keys() >= {"command", "minigrid"}:
        return None
    if stored.get("format_version", 1) > FORMAT_VERSION:
        raise ConfigError(f"{out_dir} was written by a newer release. Upgrade minigrid-agentloop.")
    try:
        run = stored | {"minigrid": settings_in(stored).model_dump(mode="json")}
    except ConfigError as error:
        raise ConfigError(
            f"{out_dir / name} cannot be used: {error}\nUndo any edit to it or, if a newer release wrote it, upgrade."
        ) from None
    if run["command"] not in _HOLDINGS:
        return run
    folder = out_dir.resolve()
    if "digests" in run:
        return moved_to(folder, run)
    run = moved_to(folder, with_digests(run, folder))
    return run | {"made_by": _makers(run, seen)}


@contextmanager
def claim(out_dir: Path, run: Run) -> Iterator[None]:
    """Hold the folder for one run. The lock goes with the process, however that ends."""
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(out_dir / ".lock", timeout=0.5, fallback_to_soft=False))
        except Timeout:
            raise ConfigError(f"Another run is using {out_dir}. Stop it, or choose another minigrid.out_dir.") from None
        except OSError:
            pass  # some network file systems have no locks
        record(out_dir, run)
        yield


def note_download(out_dir: Path, run: Run) -> None:
    """A model on the hub has a digest only once it is here, and the hub may have another by now."""
    names = {key: name for key, name in _inputs(run).items() if not is_library(key) and not Path(name).exists()}
    found = {key: digest for key, name in names.items() if (digest := digests.of_path(name))}
    if found:
        record(out_dir, run | {"digests": run["digests"] | found})


def note_refused(out_dir: Path, keys: set[str]) -> None:
    """The result was made without these settings. They keep their values too, so that its command resumes it."""
    run = read_run(out_dir)
    if run and keys:
        record(out_dir, run | {"used": run.get("used", {}) | dict.fromkeys(sorted(keys))})


def record(out_dir: Path, run: Run) -> None:
    """Write config.yaml. What was noted while the stored results were made stays."""
    check_same_run(out_dir, run)
    stored = read_run(out_dir) if holds_results(out_dir) else None
    if stored:
        run = dict(run)
        for key in ("digests", "used", "rescheduled"):
            if key in stored:
                run[key] = stored[key] | run.get(key, {})
        run["made_by"] = run["made_by"] | stored["made_by"]
        if "not_default" in stored:
            run["not_default"] = stored["not_default"]
    write_text(out_dir / CONFIG, yaml.safe_dump(run, sort_keys=False, allow_unicode=True))
