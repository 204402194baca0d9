"""Which tasks a step trains on. All that the choice depends on is in `State`, which goes into the checkpoint.

A level's share of a batch follows from its weight w. `normalised` makes a term's values add up to 1.

    mix       normalised(w)
    stages    (1 - replay) * normalised(w of this stage's levels) + replay * normalised(w of earlier stages' levels)
    adaptive  (1 - probe) * normalised(w * (mixed + 1) / (groups + 1)) + probe * normalised(w)

`groups` counts the level's last training groups, up to `window`, and `mixed` those with both a success and a failure.
The tasks of another agent loop count as a level, which their `data_source` names.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import fmean

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.types import Episode


@dataclass
class State:
    stage: int = 0
    steps_in_stage: int = 0
    drawn: dict[str, int] = field(default_factory=dict)  # tasks so far, by level
    owed: dict[str, float] = field(default_factory=dict)  # how far a level is behind its share, in tasks
    recent: dict[str, list[float]] = field(default_factory=dict)  # the success rates of a level's last groups
    unfinished: list[int] = field(default_factory=list)  # tasks that were in flight at the checkpoint; they come first


class Curriculum:
    def __init__(self, settings: Settings, task_levels: Sequence[str], state: State | None = None) -> None:
        self._settings = settings
        self._plan = settings.curriculum
        self._tasks: dict[str, list[int]] = defaultdict(list)
        for task, level in enumerate(task_levels):
            self._tasks[level].append(task)
        self._stages = self._plan.stages or [[level] for level in self._tasks]
        self.state = state or State()

    def draw(self, count: int) -> list[int]:
        """Return indices of tasks. Each is of the level furthest behind its share, so small batches keep to it too."""
        shares = self.shares()
        owed = self.state.owed
        tasks = self.state.unfinished[:count]
        self.state.unfinished = self.state.unfinished[count:]
        for _ in range(count - len(tasks)):
            for level, share in shares.items():
                owed[level] = owed.get(level, 0.0) + share
            level = max((level for level in shares if shares[level]), key=owed.__getitem__)
            owed[level] -= 1
            tasks.append(self._next_task(level))
        return tasks

    def shares(self) -> dict[str, float]:
        plan = self._plan
        if plan.kind == "stages":
            current = self._stages[self.state.stage]
            earlier = [level for stage in self._stages[: self.state.stage] for level in stage if level not in current]
            return self._blend(self._weighted(current), self._weighted(earlier), plan.replay if earlier else 0.0)
        if plan.kind == "adaptive":
            promising = {level: plan.weights.get(level, 1.0) * self._disagreement(level) for level in self._tasks}
            return self._blend(promising, self._weighted(list(self._tasks)), plan.probe)
        return self._blend(self._weighted(list(self._tasks)), {}, 0.0)

    def observe(self, groups: list[list[Episode]]) -> None:
        """Take in a step's training groups. An error says nothing about a level."""
        state = self.state
        plan = self._plan
        for group in groups:
            outcomes = [episode.success for episode in group if not episode.error]
            if outcomes:
                level = group[0].task.level
                state.recent[level] = [*state.recent.get(level, []), fmean(outcomes)][-plan.window :]
        state.steps_in_stage += 1
        if plan.kind == "stages" and state.stage + 1 < len(self._stages) and self._stage_is_over():
            state.stage = state.stage + 1
            state.steps_in_stage = 0

    def turn_cap(self, step: int) -> int | None:
        first = self._plan.first_max_turns
        last = self._settings.episode.train_max_turns
        if first is None or last is None:
            return last
        return round(first + (last - first) * min(1.0, (step - 1) / self._plan.turn_cap_steps))

    def metrics(self, step: int) -> dict[str, float]:
        metrics = {f"curriculum/{level}/share": share for level, share in self.shares().items()}
        if self._plan.kind == "stages":
            metrics["curriculum/stage"] = self.state.stage + 1
        cap = self.turn_cap(step)
        if cap:
            metrics["curriculum/max_turns"] = cap
        return metrics

    def _stage_is_over(self) -> bool:
        plan = self._plan
        if plan.stage_steps and self.state.steps_in_stage >= plan.stage_steps:
            return True
        records = [self.state.recent.get(level, []) for level in self._stages[self.state.stage]]
        return plan.stage_success is not None and all(
            len(rates) == plan.window and fmean(rates) >= plan.stage_success for rates in records
        )

    def _disagreement(self, level: str) -> float:
        """The share of recent groups with both a success and a failure. One imagined such group favours new levels."""
        rates = self.state.recent.get(level, [])
        return (sum(0 < rate < 1 for rate in rates) + 1) / (len(rates) + 1)

    def _weighted(self, levels: list[str]) -> dict[str, float]:
        return {level: self._plan.weights.get(level, 1.0) for level in levels}

    def _blend(self, main: dict[str, float], rest: dict[str, float], rest_share: float) -> dict[str, float]:
        shares = dict.fromkeys(self._tasks, 0.0)
        for weights, share in ((main, 1 - rest_share), (rest, rest_share)):
            for level, weight in weights.items():
                shares[level] += share * weight / sum(weights.values())
        return shares

    def _next_task(self, level: str) -> int:
        tasks = self._tasks[level]
        drawn = self.state.drawn.get(level, 0)
        self.state.drawn[level] = drawn + 1
        epoch, place = divmod(drawn, len(tasks))
        return tasks[_shuffled(len(tasks), f"{self._settings.seed}/{level}/{epoch}")[place]]


@lru_cache(maxsize=256)
def _shuffled(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)
