"""The function that gives each turn of a step's groups its advantage, and the checks of what it gives."""

from dataclasses import replace
from typing import Any

from minigrid_agentloop.config.hooks import Hook
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.rl.gigpo import gigpo
from minigrid_agentloop.rl.grpo import Credit, Estimator, Groups, grpo

ALL_GROUPS = "the step's groups"


class Methods:
    def __init__(self, settings: Settings, estimator: Estimator, divide_by_std: bool) -> None:
        offered: dict[str, Any] = {"settings": settings, "estimator": estimator, "divide_by_std": divide_by_std}
        method = gigpo if settings.credit.step_weight else grpo
        self._built_in = Hook("credit.function", f"{method.__module__}:{method.__name__}", **offered)
        self._credit = self._built_in
        if settings.credit.function:
            self._credit = Hook("credit.function", settings.credit.function, **offered)
        self.hook = self._credit

    def credit(self, groups: Groups, are_ours: list[bool]) -> Credit:
        """A user's function is for MiniGrid's episodes, and is not given another agent loop's."""
        if self._credit is self._built_in:
            return _credit_by(self._built_in, groups)
        credit: Credit = [[] for _ in groups]
        for hook, for_ours in ((self._credit, True), (self._built_in, False)):
            numbers = [number for number, is_ours in enumerate(are_ours) if is_ours == for_ours]
            given = _credit_by(hook, [groups[number] for number in numbers])
            for number, group_credit in zip(numbers, given, strict=True):
                credit[number] = group_credit
        return credit


def has_no_signal(group: list[Episode], settings: Settings) -> bool:
    """Whether all of a group's advantages will be 0, which dynamic sampling must know before credit is given.

    That can be foreseen only for a built-in method that compares within groups, so `max_refills` needs one.
    """
    method = gigpo if settings.credit.step_weight else grpo
    (credit,) = method([[episode for episode in group if not episode.error]], settings)
    return not any(map(any, credit))


def _credit_by(hook: Hook, groups: Groups) -> Credit:
    if not groups:
        return []
    given = copy_of(groups)
    as_given = [list(group) for group in given]  # the function may sort its own, and answer in that order
    by_episode = {}
    for group, group_credit in zip(
        given, hook.items(hook(given, ALL_GROUPS), len(given), "group", ALL_GROUPS), strict=True
    ):
        task = group[0].task
        for episode, values in zip(group, hook.items(group_credit, len(group), "episode", task), strict=True):
            values = hook.items(values, len(episode.all_turns), "turn", task)
            by_episode[id(episode)] = [hook.number(value, task) for value in values]
    for originals, copies in zip(groups, as_given, strict=True):
        for original, copy in zip(originals, copies, strict=True):
            if len(by_episode.get(id(copy), ())) != len(original.all_turns):
                raise hook.error("took episodes or turns out of its groups. It must leave them whole.", original.task)
    return [[by_episode[id(episode)] for episode in group] for group in as_given]


def copy_of(groups: Groups) -> Groups:
    """So that what a function changes reaches no other, and no log."""
    return [[_copy_of_episode(episode) for episode in group] for group in groups]


def _copy_of_episode(episode: Episode) -> Episode:
    earlier = [_copy_of_episode(attempt) for attempt in episode.earlier]
    return replace(episode, turns=list(episode.turns), reward_parts=dict(episode.reward_parts), earlier=earlier)
