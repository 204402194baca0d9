"""One policy's held-out episodes: an evaluation, or one validation of a training run."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.evaluation.plan import Plan
from minigrid_agentloop.evaluation.summary import figures_of
from minigrid_agentloop.rl.scores import Figures, Score
from minigrid_agentloop.storage.identity import Identity, differences

KEPT_FOR_REPLAY = 12  # of each level and outcome


@dataclass
class Entry:
    name: str
    kind: str  # bot, random, base, SFT, RL, SFT+RL or API
    settings: Settings
    wording: Identity
    plan: Plan | None = None  # a validation has none, and is logged only when it is whole
    labels: dict[str, Figures] = field(default_factory=dict)  # by level, what the episodes alone do not tell
    plays: dict[tuple[str, int, int], Score] = field(default_factory=dict)  # by level, seed and sample
    starts: dict[tuple[str, int], int] = field(default_factory=dict)  # a hash of each task's mission and first state
    actions: Counter[str] = field(default_factory=Counter)
    kept: dict[tuple[str, str], list[tuple[int, Episode]]] = field(default_factory=lambda: defaultdict(list))

    @property
    def attempts(self) -> int:
        return self.settings.attempts.count

    @property
    def is_whole(self) -> bool:
        """Short successes end first, so part of an evaluation says little of the whole."""
        return not self.plan or len(self.plays) == self.plan.episodes

    @cached_property
    def scores(self) -> dict[str, list[Score]]:
        by_level = defaultdict(list)
        for (level, _, _), score in sorted(self.plays.items()):
            by_level[level].append(score)
        return dict(by_level)

    @cached_property
    def levels(self) -> dict[str, Figures]:
        by_level = {}
        for level, scores in self.scores.items():
            by_level[level] = figures_of(scores, self.attempts) | self.labels.get(level, {})
        return by_level

    @cached_property
    def overall(self) -> Figures:
        return figures_of(self.plays.values(), self.attempts)

    def add(self, episode: Episode, record: dict[str, Any]) -> None:
        task = episode.task
        sample = record.get("rollout", 0)
        if self.plan and not self.plan.includes(task, sample):
            return
        while not self.plan and (task.level, task.seed, sample) in self.plays:  # a file of tasks may repeat one
            sample += 1
        self.plays[task.level, task.seed, sample] = Score.of(episode, record)
        first = episode.attempts[0]
        if first.turns:
            start = first.turns[0].state or first.turns[0].observation
            self.starts[task.level, task.seed] = hash((first.mission, start))
        self.actions.update(move.command for move in episode.moves)
        kept = self.kept[task.level, episode.stop_reason.value]
        kept.append((sample, episode))
        kept.sort(key=lambda each: (each[0], each[1].task.seed))  # the same seeds for every entry, where outcomes allow
        del kept[KEPT_FOR_REPLAY:]

    def worded_apart(self, other: "Entry") -> list[str]:
        """The settings in which two models were not asked alike. The bot and random play read no words."""
        if {self.kind, other.kind} & {"bot", "random"}:
            return []
        return sorted(differences(self.wording, other.wording))
