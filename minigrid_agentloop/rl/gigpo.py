"""GiGPO (Feng et al., 2025): GRPO's advantage A[i] for the episode, plus a term for the turn.

G[i,t] is the return from turn t on, discounted by `credit.discount`. It is compared with the returns of all the
group's turns that began in the same state:

    A[i,t] = A[i] + step_weight * ((G[i,t] - mean of those G) / (std of those G + 1e-6) - penalty[i,t])

The penalties for an invalid action and for wasted moves are left out of R and G, so that each falls on its own turn
alone. A turn that changes nothing does not discount a negative return, which would pay for putting a loss off.
"""

from dataclasses import replace
from statistics import fmean

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.rewards import PENALTIES
from minigrid_agentloop.episode.types import Episode, Turn
from minigrid_agentloop.rl.grpo import Credit, Estimator, Groups, Return, attempt_returns, grpo, normalise


def gigpo(groups: Groups, settings: Settings, estimator: Estimator = normalise, divide_by_std: bool = True) -> Credit:
    step_weight = settings.credit.step_weight or 1.0
    groups = [[_without_penalties(episode, settings) for episode in group] for group in groups]
    credit = grpo(groups, settings, estimator)
    for group, group_credit in zip(groups, credit, strict=True):
        returns = [each for episode in group for each in _step_returns(episode, settings)]
        step_advantages = iter(normalise(returns, divide_by_std))
        for episode, advantages in zip(group, group_credit, strict=True):
            for index, turn in enumerate(episode.all_turns):
                advantages[index] += step_weight * (next(step_advantages) - _penalty(turn, settings))
    return credit


def _step_returns(episode: Episode, settings: Settings) -> list[Return]:
    returns = []
    totals = attempt_returns(episode, settings.attempts.discount)
    for number, attempt in enumerate(episode.attempts):
        values = _discounted(attempt.turns, totals[number], settings.credit.discount)
        for turn, value in zip(attempt.turns, values, strict=True):
            returns.append(Return(value, peers=(number, turn.state or turn.view)))
        if attempt.trains_its_rewrite:
            returns.append(Return(0.0, peers="rewrites"))  # which so get no term of their own
    return returns


def _discounted(turns: list[Turn], total: float, discount: float) -> list[float]:
    """G. What later attempts add to the `total` counts at the last turn."""
    returns = [turn.reward for turn in turns]
    returns[-1] = total - sum(returns[:-1])
    for index in reversed(range(len(returns) - 1)):
        later = returns[index + 1]
        only_delays = later < 0 and all(move.wasted for move in turns[index].moves)
        returns[index] += later if only_delays else discount * later
    return returns


def _without_penalties(attempt: Episode, settings: Settings) -> Episode:
    penalties = [0.0] * len(attempt.turns)
    for name, part in PENALTIES.items():
        for index, value in enumerate(part(attempt)):
            penalties[index] += settings.reward.weights[name] * value
    turns = []
    for turn, penalty in zip(attempt.turns, penalties, strict=True):
        turns.append(replace(turn, reward=round(turn.reward - penalty, 12)))
    earlier = [_without_penalties(each, settings) for each in attempt.earlier]
    return replace(attempt, turns=turns, earlier=earlier, reward=(attempt.reward or 0.0) - sum(penalties))


def _penalty(turn: Turn, settings: Settings) -> float:
    """At its whole weight, where the episode's reward counts it as a share of the turns."""
    weights = settings.reward.weights
    penalty = 0.0 if turn.readable else weights["format"]
    if turn.moves:
        penalty += weights["wasted"] * fmean(move.wasted for move in turn.moves)
    return penalty
