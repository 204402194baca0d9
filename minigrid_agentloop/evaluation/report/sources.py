"""What a folder holds, as entries that can be set side by side."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.logs import read_log
from minigrid_agentloop.data.task_files import is_marked_unsplit
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.evaluation.plan import read_plan
from minigrid_agentloop.evaluation.report.entries import Entry
from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.rl.metrics import final_step
from minigrid_agentloop.rl.scores import Figures
from minigrid_agentloop.storage.identity import Identity, differences, rules_of, wording_of
from minigrid_agentloop.storage.run_folder import EPISODES, METRICS, SUMMARY, is_in_use, read_run
from minigrid_agentloop.storage.trained import kind_at

_ALWAYS_IN_A_TITLE = ("env.level_kwargs", "env.actions", "missions.", "eval.split")


@dataclass
class Source:
    name: str
    folder: Path
    run: dict[str, Any]  # its config.yaml
    metrics: list[dict[str, Any]]
    is_running: bool
    entries: list[Entry] = field(default_factory=list)
    episodes: int = 0
    told_apart_by: list[str] = field(default_factory=list)  # its rules that others in the report do not share

    @cached_property
    def settings(self) -> Settings:
        return Settings.parse(self.run["minigrid"])

    @cached_property
    def rules(self) -> Identity:
        return rules_of(self.run)

    @property
    def plays_of_a_seed(self) -> int:
        """In validation."""
        return self.run["actor_rollout_ref"]["rollout"]["val_kwargs"]["n"]

    @cached_property
    def has_finished(self) -> bool:
        if self.run["command"] == "train":
            planned = self.run["trainer"]["total_training_steps"]
            return final_step(planned, self.metrics, self.settings) in self.series("step")
        return bool(self.entries) and self.entries[0].is_whole

    @property
    def is_unfinished(self) -> bool:
        return self.run["command"] in ("train", "eval") and not self.has_finished

    def series(self, key: str) -> dict[int, float]:
        return {line["step"]: line[key] for line in self.metrics if line.get(key) is not None}

    @cached_property
    def episodes_by_step(self) -> dict[int, float]:
        """The training episodes that had been played by then."""
        so_far = accumulate(line.get("train/episodes", 0) for line in self.metrics)
        return dict(zip((line["step"] for line in self.metrics), so_far, strict=True))

    def title(self, level: str) -> str:
        """Results are set side by side only under one title."""
        settings = self.settings
        parts = [level, *(f"{key}={value}" for key, value in sorted(settings.env.level_kwargs.items()))]
        if settings.env.actions == "skills":
            parts.append("with skills")
        if pairs := " or ".join(settings.missions.held_out):
            parts.append(f"missions {'with' if settings.missions.play == 'unseen' else 'without'} {pairs}")
        if self.rules["eval.split"] == "test":
            parts.append("test seeds")
        return ", ".join(parts + self.told_apart_by)


def find_results(folder: Path, depth: int = 3) -> list[Path]:
    """The folder itself or, as in a sweep's, those within it."""
    if holds_results(folder):
        return [folder]
    within = sorted(folder.glob("[!.]*/")) if depth and folder.is_dir() else []
    return [found for each in within for found in find_results(each, depth - 1)]


def holds_results(folder: Path) -> bool:
    return read_run(folder) is not None and any((folder / name).exists() for name in (EPISODES, METRICS))


def read_sources(given: Sequence[Path]) -> list[Source]:
    """A folder within a given one is named from there."""
    names: dict[Path, str] = {}
    for root in (folder.resolve() for folder in given):
        for folder in find_results(root) or [root]:
            names.setdefault(folder, root.name if folder == root else str(folder.relative_to(root)))
    uses = Counter(names.values())
    sources = []
    for folder, name in names.items():
        if uses[name] > 1:
            name = f"{folder.parents[name.count('/')].name}/{name}"
        sources.append(_read_source(folder, name))
    _name_evaluations(sources)
    _tell_rules_apart([source for source in sources if source.run["command"] in ("train", "eval")])
    return sources


def _name_evaluations(sources: list[Source]) -> None:
    """An evaluation goes by its player's name everywhere, with its folder's added where that is not enough."""
    uses = Counter(entry.name for source in sources for entry in source.entries)
    for source in sources:
        if source.run["command"] == "eval":
            (entry,) = source.entries
            if uses[entry.name] > 1:
                entry.name += f" ({source.name})"
            source.name = entry.name


def _tell_rules_apart(sources: list[Source]) -> None:
    defaults = rules_of({"command": "eval", "minigrid": {}})
    varied = {key for source in sources for key in differences(sources[0].rules, source.rules)}
    for source in sources:
        for key, (_, value) in sorted(differences(defaults, source.rules).items()):
            if key in varied and not key.startswith(_ALWAYS_IN_A_TITLE):
                as_typed = json.dumps(value) if isinstance(value, bool | None) else value
                source.told_apart_by.append(f"{key}={as_typed}")


def _read_source(folder: Path, name: str) -> Source:
    run = read_run(folder)
    if run is None or not holds_results(folder):
        raise ConfigError(f"{folder} holds no config.yaml and {EPISODES}. Give the out_dir of a train or an eval.")
    is_running = is_in_use(folder)  # asked first, so that a run which ends meanwhile does not seem stopped
    metrics = list(read_jsonl(folder / METRICS)) if (folder / METRICS).exists() else []
    source = Source(name, folder, run, metrics, is_running)
    if run["command"] not in ("train", "eval"):
        return source
    entries = _entries(source)
    for record, episode in read_log(folder / EPISODES) if (folder / EPISODES).exists() else ():
        source.episodes += 1
        if record.get("phase") != "train" and record.get("step") in entries:
            entries[record.get("step")].add(episode, record)
    source.entries = [entry for entry in entries.values() if entry.plays or entry.plan]
    return source


def _entries(source: Source) -> dict[int | None, Entry]:
    """An evaluation is one entry. A training run gives its first and its last validation, by step."""
    run = source.run
    settings = source.settings
    player = source.run.get("player")
    if player:
        plan = read_plan(source.folder, settings)
        labels = _labels_in_summary(source.folder)
        return {None: Entry(player["name"], player["kind"], settings, wording_of(run), plan, labels)}
    labels = {level: {"is_split": not is_marked_unsplit(source.folder, level)} for level in settings.levels_for("val")}
    steps = [line["step"] for line in source.metrics if "val/success" in line]
    return {
        step: Entry(f"{source.name}, step {step}", kind_at(run, step), settings, wording_of(run), labels=labels)
        for step in steps[:1] + steps[-1:]
    }


def _labels_in_summary(folder: Path) -> dict[str, Figures]:
    try:
        levels = json.loads((folder / SUMMARY).read_bytes())["levels"]
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError):
        raise ConfigError(f"{folder / SUMMARY} is damaged. The evaluation's command writes it again.") from None
    return {level: {key: each.get(key) for key in ("is_split", "seen_layouts")} for level, each in levels.items()}
