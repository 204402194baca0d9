"""What a folder holds, as entries that can be set side by side."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.logs import read_log
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.storage.run_folder import EPISODES, METRICS, read_run
from minigrid_agentloop.storage.trained import kind_at

KEPT_FOR_REPLAY = 12  # of each level and outcome


@dataclass(frozen=True, slots=True)
class Outcome:
    success: bool
    error: bool
    start: int  # a hash of the mission and the first observation


@dataclass
class Entry:
    """One policy's held-out episodes."""

    name: str
    kind: str  # bot, random, base, SFT, RL, SFT+RL or API
    settings: Settings
    temperature: float
    planned: int = 0  # episodes of each level; 0 for a validation, which is logged only when it is whole
    outcomes: dict[str, dict[int, Outcome]] = field(default_factory=lambda: defaultdict(dict))  # by level and seed
    attempt_wins: Counter[int] = field(default_factory=Counter)
    stop_reasons: Counter[str] = field(default_factory=Counter)
    actions: Counter[str] = field(default_factory=Counter)
    samples: dict[tuple[str, str], list[Episode]] = field(default_factory=lambda: defaultdict(list))

    @property
    def attempts(self) -> int:
        return self.settings.attempts.count

    @property
    def unfinished(self) -> str:
        """Short successes end first, so part of an evaluation says nothing of the whole."""
        done = sum(min(len(self.outcomes.get(level, ())), self.planned) for level in self.settings.levels)
        whole = self.planned * len(self.settings.levels)
        return f"{done} of {whole}" if done < whole else ""

    def add(self, episode: Episode) -> None:
        first = episode.attempts[0]
        start = hash((first.mission, first.turns[0].state or first.turns[0].observation)) if first.turns else 0
        self.attempt_wins.update(filter(episode.success_at, range(1, self.attempts + 1)))
        self.outcomes[episode.task.level][episode.task.seed] = Outcome(episode.success, bool(episode.error), start)
        self.stop_reasons[episode.stop_reason.value] += 1
        self.actions.update(move.command for move in episode.moves)
        samples = self.samples[episode.task.level, episode.stop_reason.value]
        samples.append(episode)
        samples.sort(key=lambda sample: sample.task.seed)  # the same seeds for every entry, where outcomes allow
        del samples[KEPT_FOR_REPLAY:]

    def differences(self, other: "Entry") -> list[str]:
        """Name the settings under which the two did not play the same game."""
        are_models = not {self.kind, other.kind} & {"bot", "random"}
        roles = Role.PAIRED | Role.PAIRED_FOR_MODELS if are_models else Role.PAIRED
        ours = self.settings.values(roles)
        theirs = other.settings.values(roles)
        names = sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key))
        if are_models and self.temperature != other.temperature:
            names.append("temperature")
        return names


@dataclass
class Source:
    name: str
    folder: Path
    run: dict[str, Any]  # its config.yaml
    metrics: list[dict[str, Any]]
    entries: list[Entry] = field(default_factory=list)
    episodes: int = 0

    @cached_property
    def settings(self) -> Settings:
        """Training validates on the validation seeds, whichever split its config names for `eval`."""
        settings = Settings.parse(self.run["minigrid"])
        return settings.with_values({"eval.split": "val"}) if self.run["command"] == "train" else settings

    @property
    def plays_of_a_seed(self) -> int:
        """In validation."""
        return self.run["actor_rollout_ref"]["rollout"]["val_kwargs"]["n"]

    @cached_property
    def has_finished(self) -> bool:
        if self.run["command"] == "train":
            return self.run["trainer"]["total_training_steps"] in self.series("step")
        return bool(self.entries) and not self.entries[0].unfinished

    def series(self, key: str) -> dict[int, float]:
        return {line["step"]: line[key] for line in self.metrics if line.get(key) is not None}

    @cached_property
    def episodes_by_step(self) -> dict[int, float]:
        """The training episodes that had been played by then."""
        so_far = accumulate(line.get("train/episodes", 0) for line in self.metrics)
        return dict(zip((line["step"] for line in self.metrics), so_far, strict=True))


def title_of(level: str, settings: Settings) -> str:
    """Results are set side by side only under one title."""
    parts = [level, *(f"{key}={value}" for key, value in sorted(settings.env.level_kwargs.items()))]
    if settings.env.actions == "skills":
        parts.append("with skills")
    if pairs := " or ".join(settings.missions.held_out):
        parts.append(f"missions {'with' if settings.missions.play == 'unseen' else 'without'} {pairs}")
    if settings.eval.split == "test":
        parts.append("test seeds")
    return ", ".join(parts)


def find_results(folder: Path, depth: int = 3) -> list[Path]:
    """The folder itself or, as in a sweep's, those within it."""
    if holds_results(folder):
        return [folder]
    within = sorted(folder.glob("[!.]*/")) if depth and folder.is_dir() else []
    return [found for each in within for found in find_results(each, depth - 1)]


def holds_results(folder: Path) -> bool:
    return read_run(folder) is not None and any((folder / name).exists() for name in (EPISODES, METRICS))


def read_source(folder: Path, name: str) -> Source:
    run = read_run(folder)
    if run is None or not holds_results(folder):
        raise ConfigError(f"{folder} holds no config.yaml and {EPISODES}. Give the out_dir of a train or an eval.")
    metrics = list(read_jsonl(folder / METRICS)) if (folder / METRICS).exists() else []
    source = Source(name, folder, run, metrics)
    if run["command"] not in ("train", "eval"):
        return source
    entries = _entries(source)
    for record, episode in read_log(folder / EPISODES) if (folder / EPISODES).exists() else ():
        source.episodes += 1
        # Intervals need independent episodes, so each seed counts once.
        if record.get("phase") != "train" and not record.get("rollout") and record.get("step") in entries:
            entries[record.get("step")].add(episode)
    source.entries = [entry for entry in entries.values() if entry.outcomes]
    return source


def _entries(source: Source) -> dict[int | None, Entry]:
    """An evaluation is one entry. A training run gives its first and its last validation, by step."""
    run = source.run
    settings = source.settings
    player = source.run.get("player")
    if player:
        planned = settings.eval.episodes or settings.rows.val
        return {None: Entry(player["name"], player["kind"], settings, settings.eval.temperature, planned)}
    temperature = run["actor_rollout_ref"]["rollout"]["val_kwargs"]["temperature"]
    steps = [line["step"] for line in source.metrics if "val/success" in line]
    return {
        step: Entry(f"{source.name}, step {step}", kind_at(run, step), settings, temperature)
        for step in steps[:1] + steps[-1:]
    }
