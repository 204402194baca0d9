"""Which episodes a step trains on, and the advantage of each of their trained tokens.

A zero-advantage group adds nothing to the policy gradient, so its forward and backward passes are spared. An episode to
imitate needs no loss of its own: where the old log-probs are the present ones, a constant advantage gives the gradient
of cross-entropy. verl's `token-mean` loss divides by the trained tokens that it is given, so all advantages are
multiplied by

    trained tokens in the batch / trained tokens of all groups

which gives the gradient of: the loss of all groups + for each imitation function, its weight x its mean cross-entropy.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from minigrid_agentloop.config.modes import updates_per_step
from minigrid_agentloop.config.requirements import averages_each_sequence, compares_within_groups
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.errors import RunError
from minigrid_agentloop.rl.gae import Transition, gae
from minigrid_agentloop.rl.grpo import Credit
from minigrid_agentloop.training.plugin.runner import Rollout
from minigrid_agentloop.training.rollouts import Group

# Under these the loss is a sum of advantages, each times something, over a count that leaving sequences out can keep.
_LINEAR_AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean")


@dataclass(eq=False)
class Sample:
    """An episode that is trained on. Each tensor has a value for each trained token."""

    rollout: Rollout
    group: Group | None  # None for an episode that is imitated
    advantages: torch.Tensor = field(default_factory=torch.Tensor)  # with a critic, they come once it has valued it

    def by_token(self, by_turn: list[float]) -> torch.Tensor:
        """Repeat each turn's value for the tokens of its reply. A turn beyond the trained ones has none."""
        lengths = [len(turn.reply.token_ids or ()) for turn in self.rollout.episode.all_turns]
        return torch.tensor(by_turn[: len(lengths)]).repeat_interleave(torch.tensor(lengths))


def usable_groups(groups: list[Group], config: Any) -> list[Group]:
    """An episode that alone of its group finished has nothing to be compared with."""
    fewest = 2 if compares_within_groups(config) else 1
    usable = [group for group in groups if len(group.finished) >= fewest]
    if not usable:
        causes = Counter(episode.error for group in groups for episode in group.episodes if episode.error)
        cause, count = causes.most_common(1)[0]
        raise RunError(f"No group has enough finished episodes to learn from. {count} ended with: {cause}")
    return usable


def choose_samples(
    groups: list[Group], credit: Credit | None, lessons: dict[str, list[Rollout]], config: Any, settings: Settings
) -> list[Sample]:
    """In the order of groups and rollouts, so that a seed always gives the same mini-batches."""
    by_group = [[Sample(rollout, group) for rollout in group.finished] for group in groups]
    played = [sample for samples in by_group for sample in samples]
    if credit is None:
        return played
    for sample, by_turn in zip(played, [each for group in credit for each in group], strict=True):
        sample.advantages = sample.by_token(by_turn)

    actor = config.actor_rollout_ref.actor
    kept = played
    if settings.skip_no_signal and _loss_is_linear_in_advantages(actor):
        ranks = config.trainer.n_gpus_per_node * config.trainer.nnodes
        kept = _without_zero_advantage(by_group, fewest_sequences=ranks * updates_per_step(config))
    imitated = []
    for name, rollouts in lessons.items():
        imitated += _to_imitate(rollouts, settings.imitation.weights[name], played, actor)
    samples = kept + imitated
    if actor.loss_agg_mode == "token-mean":
        scale = _trained_tokens(samples) / _trained_tokens(played)
        for sample in samples:
            sample.advantages = scale * sample.advantages
    return samples


def add_gae(
    samples: list[Sample], values: list[torch.Tensor], next_values: list[float], config: Any, settings: Settings
) -> list[torch.Tensor]:
    """Fill in the advantages, whitened over the batch as verl does, and return the critic's targets."""
    returns = []
    within_reply = Transition(0.0, config.algorithm.gamma, config.algorithm.lam)
    for sample, own, next_value in zip(samples, values, next_values, strict=True):
        sample.advantages = torch.tensor(gae(sample.rollout.episode, own.tolist(), next_value, settings, within_reply))
        returns.append(sample.advantages + own)
    variance, mean = torch.var_mean(torch.cat([sample.advantages for sample in samples]))
    for sample in samples:
        sample.advantages = (sample.advantages - mean) * torch.rsqrt(variance + 1e-8)
    return returns


def has_zero_advantage(samples: list[Sample]) -> bool:
    """Of one group's samples. A group that has none, since it was replaced or had errors, teaches nothing either."""
    return not any(torch.any(sample.advantages) for sample in samples)


def _without_zero_advantage(by_group: list[list[Sample]], fewest_sequences: int) -> list[Sample]:
    """`fewest_sequences` are kept if there are so many, since each rank needs one for each of its mini-batches."""
    kept: list[Sample] = []
    for samples in sorted(by_group, key=has_zero_advantage):
        if has_zero_advantage(samples) and sum(len(sample.rollout.sequences) for sample in kept) >= fewest_sequences:
            break
        kept += samples
    return kept


def _to_imitate(rollouts: list[Rollout], weight: float, played: list[Sample], actor: Any) -> list[Sample]:
    """Together they weigh `weight` times as much as the played episodes would with an advantage of 1."""
    samples = [Sample(rollout, group=None) for rollout in rollouts if rollout.sequences and weight]
    if not samples:
        return []
    size = len if averages_each_sequence(actor) else _trained_tokens
    advantage = weight * size(played) / size(samples)
    for sample in samples:
        sample.advantages = torch.full([sample.rollout.trained_tokens], advantage)
    return samples


def _trained_tokens(samples: list[Sample]) -> int:
    return sum(sample.rollout.trained_tokens for sample in samples)


def _loss_is_linear_in_advantages(actor: Any) -> bool:
    has_other_terms = actor.use_kl_loss or actor.entropy_coeff or actor.policy_loss.loss_mode != "vanilla"
    return not has_other_terms and (actor.loss_agg_mode in _LINEAR_AGGREGATIONS or bool(actor.loss_scale_factor))
