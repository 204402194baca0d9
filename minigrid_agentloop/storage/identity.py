"""What produced a result. Resuming, pooling seeds and pairing policies all compare this.

It is all that the result's config.yaml holds, less what is declared harmless: by a role in config/settings.py, or in
config/harmless.py for verl's keys. A file counts by the digest that is stored there, so nothing here reads the disk.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.declaration import Role, harmless_to
from minigrid_agentloop.config.dotted_keys import flatten, matches, nest
from minigrid_agentloop.config.harmless import is_harmless
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.storage.paths import change_paths, is_hook, is_library

Run = dict[str, Any]  # a config.yaml, as `read_run` gives it
Identity = dict[str, Any]  # by dotted key. A key whose value is null is left out

# These describe the result, or are read below.
_ABOUT_IT = """
    format_version  recipe  began_as  digests*  made_by*  used*  rescheduled*  split_by_hash  not_default
    player.name  player.kind
"""
OURS = "minigrid_agentloop."  # such a module comes with the release, and may have had another name
_STEPS = "trainer.total_training_steps"
_SEEDS = ("minigrid.seed", "data.seed", "actor_rollout_ref.rollout.seed")
_WEIGHTS = ("player.run", "player.adapter", "player.model")
_TEACHERS_WEIGHTS = ("minigrid.eval.model", "minigrid.eval.adapter", "minigrid.eval.step")
_HARMLESS_SETTINGS = {
    command: tuple(f"minigrid.{key}." for key in Settings.keys_with(harmless_to(command) | Role.INDIRECT))
    for command in ("train", "sft", "eval", "demos")
}


@dataclass(frozen=True, eq=False)
class Content:
    """A file, a folder or a model. Earlier releases stored few digests, and then the name has to do."""

    name: str
    digest: str | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Content):
            return False
        if self.digest and other.digest:  # they did not follow a file's imports, which lengthen its digest
            return self.digest.startswith(other.digest) or other.digest.startswith(self.digest)
        return self.name == other.name

    def __repr__(self) -> str:
        if not self.digest:
            return self.name
        return f"{Path(self.name).name} with the digest {self.digest[-8:]}"


def identity_of(run: Run) -> Identity:
    """A stored result is gone on with only if this is the same. The seed counts, and the length does not."""
    return _identity(run)


def method_of(run: Run) -> Identity:
    """The same for results that differ only in their seed. Weights and demonstrations count by how they were made."""
    settings = Settings.parse(run["minigrid"])
    makers = run.get("made_by", {})
    method = _identity(run, makers) | _length(run, settings)
    method |= {f"minigrid.{key}": value for key, value in run.get("used", {}).items()}
    if settings.eval.step == "best":
        method["player.step"] = "best"
    if makers.keys() & set(_WEIGHTS) and not settings.memory.dir:  # they came with the weights
        method.pop("notebooks", None)
    return {key: value for key, value in method.items() if value is not None and key not in _SEEDS}


def seed_of(run: Run) -> int:
    """An evaluation of a training run's weights has that run's seed."""
    for key in _WEIGHTS:
        if key in run.get("made_by", {}):
            return seed_of(run["made_by"][key]["run"])
    return Settings.parse(run["minigrid"]).seed


def rules_of(run: Run) -> Identity:
    """The game that was played, by key without `minigrid.`. Scores under other rules cannot stand side by side."""
    not_rules = Role.NOT_EVAL | Role.INDIRECT | Role.PLAYER | Role.WORDING
    return _as_played(run, Settings.parse(run["minigrid"]).values_without(not_rules))


def wording_of(run: Run) -> Identity:
    """What two models must share beyond the rules, to be paired."""
    wording = _as_played(run, Settings.parse(run["minigrid"]).values(Role.WORDING))
    return {key.removeprefix("eval."): value for key, value in wording.items()}


def differences(old: Identity, new: Identity) -> dict[str, tuple[Any, Any]]:
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def counts(key: str, run: Run) -> bool:
    """Whether this dotted key, or this entry of a dictionary or a list, is part of the run's identity."""
    key = key.partition("[")[0]
    if key.startswith("minigrid.eval.") and _has_teacher(run):
        return key in _TEACHERS_WEIGHTS or counts(key, run | {"command": "eval"})
    if key.startswith("minigrid.") and f"{key}.".startswith(_HARMLESS_SETTINGS[run["command"]]):
        return False
    if key.startswith("minigrid.") and not key.startswith("minigrid.eval.vllm_args."):
        return True
    if key == "player.run" and run["minigrid"]["eval"]["policy"] in ("bot", "random"):  # it only lent its settings
        return False
    if key == "trainer.resume_from_path":  # going back to a checkpoint of its own makes no other run
        return not Path(str(run["trainer"]["resume_from_path"])).is_relative_to(run["trainer"]["default_local_dir"])
    return not matches(key, _ABOUT_IT) and not is_harmless(key, run)


def _has_teacher(run: Run) -> bool:
    """Then `minigrid.eval` says who teaches."""
    return run["command"] == "train" and bool(run["minigrid"].get("imitation", {}).get("weights", {}).get("teacher"))


def essence(run: Run) -> Run:
    """What a later result keeps of the run that made its weights or its demonstrations: enough for `method_of`."""
    whole: Run = {key: run[key] for key in ("minigrid", "digests", "made_by", "used", "rescheduled") if key in run}
    rest = {key: value for key, value in run.items() if key not in whole}
    needed = (_STEPS, "trainer.default_local_dir")
    kept = {key: value for key, value in flatten(rest) if value is not None and (key in needed or counts(key, run))}
    return nest(kept, into=whole)


def _identity(run: Run, makers: dict[str, Any] | None = None) -> Identity:
    identity = {}
    for key, value in flatten(_with_contents(run, makers)):
        if is_library(key):
            value = list(filter(None, value if isinstance(value, list) else [value]))
        if value not in (None, {}, []) and counts(key, run):
            identity[key] = value
    return identity


def _with_contents(run: Run, makers: dict[str, Any] | None = None) -> Run:
    """With every setting, and with what each path holds in its place."""
    run = run | {"minigrid": Settings.parse(run["minigrid"]).model_dump(mode="json")}

    def content(key: str, path: str) -> Any:
        if not counts(key, run) or (is_library(key) and path.startswith(OURS)):
            return None
        if makers and key in makers:
            return makers[key]["part"], method_of(makers[key]["run"])
        digest = run.get("digests", {}).get(key)
        if digest and is_hook(key):
            digest = f"{path.rpartition(':' if ':' in path else '.')[2]}:{digest}"
        return Content(path.removeprefix(f"{run['minigrid']['out_dir']}/"), digest)

    return change_paths(run, content)


def _length(run: Run, settings: Settings) -> Identity:
    if run["command"] == "train":
        steps = run["trainer"]["total_training_steps"]
        return {_STEPS: steps, "minigrid.stop_at": settings.stop_at, "rescheduled": run.get("rescheduled")}
    if run["command"] == "eval":
        return {"episodes": settings.eval.episodes or settings.rows.val, "samples": settings.eval.samples}
    if run["command"] == "demos":
        return {"levels": settings.levels, "episodes": (settings.demos.episodes, settings.demos.episodes_of)}
    return {}


def _as_played(run: Run, settings: dict[str, Any]) -> Identity:
    """These settings as the result's held-out episodes had them."""
    played = dict(flatten(_with_contents(run)["minigrid"])) | run.get("used", {})
    if run["command"] == "train":
        played["eval.split"] = "val"
        played["eval.temperature"] = run["actor_rollout_ref"]["rollout"]["val_kwargs"]["temperature"]
    return {key: played[key] for key in settings if played[key] is not None}
