"""Generalised advantage estimation for PPO, with one discount between turns and another between tokens, as in Verlog.

An episode's trained tokens form one chain, across all its sequences. Observations are not in it, so their length
discounts nothing. With V[i] the critic's value just before token i,

    delta[i] = r[i] + gamma[i] * V[i+1] - V[i]
    A[i]     = delta[i] + gamma[i] * lambda[i] * A[i+1]

A turn's reward falls on the last token of its reply. There gamma and lambda are `credit.discount` and `credit.lam`, and
within a reply they are verl's `algorithm.gamma` and `algorithm.lam`. Between attempts, gamma is `attempts.discount`.
After the last token V is 0, unless a turn cap cut the episode: it is then the value of the turn that would have come.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.types import Episode, StopReason


@dataclass(frozen=True)
class Transition:
    """What follows one token."""

    reward: float
    gamma: float
    lam: float


def gae(
    episode: Episode, values: Sequence[float], next_value: float, settings: Settings, within_reply: Transition
) -> list[float]:
    """An advantage for each trained token. The critic's target is that plus the token's value."""
    chain = []
    for turn, after_reply in zip(episode.all_turns, _after_replies(episode, settings), strict=True):
        chain += [within_reply] * (len(turn.reply.token_ids or ()) - 1) + [after_reply]
    advantage = 0.0
    backwards = []
    for transition, value in zip(reversed(chain), reversed(values), strict=True):
        delta = transition.reward + transition.gamma * next_value - value
        advantage = delta + transition.gamma * transition.lam * advantage
        backwards.append(advantage)
        next_value = value
    return backwards[::-1]


def needs_bootstrap(episode: Episode, settings: Settings) -> bool:
    """The level's own cap is a true end, and so is the cap on one of several attempts."""
    has_cap = settings.episode.train_max_turns or settings.episode.max_turns
    return bool(has_cap) and settings.attempts.count == 1 and episode.stop_reason is StopReason.TURN_LIMIT


def _after_replies(episode: Episode, settings: Settings) -> Iterator[Transition]:
    credit = settings.credit
    for attempt in episode.attempts:
        for turn in attempt.turns[:-1]:
            yield Transition(turn.reward, credit.discount, credit.lam)
        gamma = credit.discount if attempt is episode else settings.attempts.discount
        yield Transition(attempt.turns[-1].reward, gamma, credit.lam)
        if attempt.trains_its_rewrite:
            yield Transition(0.0, 1.0, credit.lam)
