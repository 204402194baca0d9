"""GRPO (Shao et al., 2024): an episode is compared with the others of its group, which all played one task.

With R[i] the reward of episode i, each of its turns gets

    A[i] = (R[i] - mean of R) / (std of R + 1e-6)

Another estimator, such as RLOO, may take that formula's place. With several attempts, attempt k is compared with the
other episodes' attempt k, and its R is its own reward plus `attempts.discount` times the R of attempt k + 1.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from statistics import fmean, stdev

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.types import Episode

Groups = list[list[Episode]]
Credit = list[list[list[float]]]  # by group and episode, an advantage for each of `Episode.all_turns`
_EPSILON = 1e-6  # as in verl's GRPO


@dataclass
class Return:
    value: float
    peers: Hashable  # it is compared with the returns that have the same value here
    tokens: int = 0  # those that are trained on it


Estimator = Callable[[list[Return]], list[float]]  # from all returns of a step to their advantages


def normalise(returns: list[Return], divide_by_std: bool = True) -> list[float]:
    """The formula above. It gives exactly 0 to a return that is alone, or among equals."""
    pools: dict[Hashable, list[float]] = defaultdict(list)
    for each in returns:
        pools[each.peers].append(each.value)
    spreads = {}
    for peers, values in pools.items():
        if min(values) < max(values):
            spreads[peers] = (fmean(values), stdev(values) + _EPSILON if divide_by_std else 1.0)
    advantages = []
    for each in returns:
        mean, scale = spreads.get(each.peers, (each.value, 1.0))
        advantages.append((each.value - mean) / scale)
    return advantages


def grpo(groups: Groups, settings: Settings, estimator: Estimator = normalise) -> Credit:
    returns = []
    for number, group in enumerate(groups):
        for episode in group:
            returns += _returns_of(episode, number, settings)
    advantages = iter(estimator(returns))

    credit: Credit = []
    for group in groups:
        credit.append([])
        for episode in group:
            by_attempt = [next(advantages) for _ in episode.attempts]
            credit[-1].append([by_attempt[attempt] for attempt in _judging_attempts(episode)])
    return credit


def attempt_returns(episode: Episode, discount: float) -> list[float]:
    """R, for each attempt."""
    # Without the rounding, the order of a sum could tell equal rewards apart.
    returns = [round(attempt.reward or 0.0, 12) for attempt in episode.attempts]
    for index in reversed(range(len(returns) - 1)):
        returns[index] += discount * returns[index + 1]
    return returns


def _returns_of(episode: Episode, group: int, settings: Settings) -> list[Return]:
    values = attempt_returns(episode, settings.attempts.discount)
    returns = [Return(value, peers=(group, attempt)) for attempt, value in enumerate(values)]
    for turn, attempt in zip(episode.all_turns, _judging_attempts(episode), strict=True):
        returns[attempt].tokens += len(turn.reply.token_ids or ())
    return returns


def _judging_attempts(episode: Episode) -> list[int]:
    """A turn is judged by its own attempt, and a notebook's rewrite by the attempt that read it, if there is one."""
    judges = []
    for number, attempt in enumerate(episode.attempts):
        judges += [number] * len(attempt.turns)
        if attempt.trains_its_rewrite:
            judges.append(min(number + 1, len(episode.earlier)))
    return judges
