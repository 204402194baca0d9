"""What a step's update is made of: which sequences are in it, and the advantage of each of their tokens.

A zero-advantage group adds nothing to the policy gradient, so its forward and backward passes are spared. verl's
`token-mean` loss divides by the trained tokens that it is given, so the other groups' advantages are multiplied by

    trained tokens that are kept / trained tokens of all groups

which gives the gradient that the whole batch would have had. Under `seq-mean-token-mean` verl averages within each
sequence, so each sequence's advantages are multiplied by its share of its episode's trained tokens. Every episode then
weighs the same, however it is cut.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any

import torch
from transfer_queue import KVBatchMeta

from minigrid_agentloop.config.modes import updates_per_step
from minigrid_agentloop.config.requirements import averages_each_sequence, compares_within_groups, has_critic
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.errors import RunError
from minigrid_agentloop.rl.advantages import advantages
from minigrid_agentloop.rl.gae import Transition, gae
from minigrid_agentloop.training.plugin.collect import Group, forget
from minigrid_agentloop.training.plugin.estimators import estimate
from minigrid_agentloop.training.plugin.reports import Result

Column = dict[str, torch.Tensor]  # by a sequence's key, a value for each token of its response
# Under these the loss is a sum of advantages, each times something, over a count that leaving sequences out can keep.
_LINEAR_AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean")


class Update:
    def __init__(self, config: Any, settings: Settings, groups: list[Group], ranks: int) -> None:
        self._settings, self._algorithm, self._actor = settings, config.algorithm, config.actor_rollout_ref.actor
        self._kept = usable = _usable(groups, fewest_finished=1 + compares_within_groups(config))
        self._by_reply: dict[str, list[float]] = {}  # by the key of an episode's first sequence
        if not has_critic(config):
            self._estimate()
            if settings.skip_no_signal and _loss_is_linear_in_advantages(self._actor):
                self._leave_out_zero_advantage(fewest=ranks * updates_per_step(config))
        averages_tokens = self._actor.loss_agg_mode == "token-mean"
        self._scale = _trained_tokens(self._kept) / _trained_tokens(usable) if averages_tokens else 1.0
        kept = {group.ticket for group in self._kept}
        forget("train", [group for group in groups if group.ticket not in kept])

    def batch(self) -> KVBatchMeta:
        """In the order of groups, rollouts and sequences, so that a seed always gives the same mini-batches."""
        return self._batch_of([key for _, keys, _ in self._episodes() for key in keys])

    def specimen(self) -> Group | None:
        """The first of our groups that is trained on."""
        return next((group for group in self._kept if group.ticket.is_ours), None)

    def next_prompts(self) -> KVBatchMeta:
        """Those that the critic bootstraps from."""
        return self._batch_of([key for _, _, key in self._episodes() if key])

    def group_advantages(self, masks: Column) -> Column:
        column: Column = {}
        for result, keys, _ in self._episodes():
            by_token = torch.tensor(self._by_reply[keys[0]]).repeat_interleave(torch.tensor(result.reply_tokens))
            column |= spread(self._scale * by_token, keys, masks, averages_each_sequence(self._actor))
        return column

    def gae_advantages(self, masks: Column, values: Column) -> tuple[Column, Column]:
        """Return the advantages, whitened over the batch as verl does, and the critic's targets."""
        within_reply, raw = Transition(0.0, self._algorithm.gamma, self._algorithm.lam), []
        targets: Column = {}
        for result, keys, next_prompt in self._episodes():
            own = torch.cat([values[key][masks[key].bool()] for key in keys]).float()
            next_value = values[next_prompt].item() if next_prompt else 0.0
            raw.append(torch.tensor(gae(result, own.tolist(), next_value, self._settings, within_reply)))
            targets |= spread(raw[-1] + own, keys, masks)
        variance, mean = torch.var_mean(torch.cat(raw))
        column: Column = {}
        for by_token, (_, keys, _) in zip(raw, self._episodes(), strict=True):
            whitened = (by_token - mean) * torch.rsqrt(variance + 1e-8)
            column |= spread(whitened, keys, masks, averages_each_sequence(self._actor))
        return column, targets

    def logprob_gap(self, masks: Column, differences: Column, updates: int) -> float | None:
        """Over the tokens that the weights after so many `updates` sampled, if there are any."""
        gaps = []
        for result, keys, _ in self._episodes():
            versions = result.weight_versions[: len(result.reply_tokens)] or [updates] * len(result.reply_tokens)
            is_fresh = (torch.tensor(versions) >= updates).repeat_interleave(torch.tensor(result.reply_tokens))
            for key, fresh in spread(is_fresh.float(), keys, masks).items():
                if fresh.any():
                    gaps.append(differences[key][fresh.bool()].mean().abs().item())
        return fmean(gaps) if gaps else None

    def _episodes(self) -> Iterator[tuple[Result, list[str], str | None]]:
        """Each that is trained on, with the keys of its sequences and of its next prompt."""
        for group in self._kept:
            for result, keys, next_prompt in zip(group.results, group.sequences, group.next_prompts, strict=True):
                if not result.episode.error:
                    yield result, keys, next_prompt

    def _batch_of(self, keys: list[str]) -> KVBatchMeta:
        tags = {key: tag for group in self._kept for key, tag in group.tags.items()}
        return KVBatchMeta(partition_id="train", keys=keys, tags=[tags[key] for key in keys])

    def _estimate(self) -> None:
        groups, divides = [group.results for group in self._kept], self._algorithm.norm_adv_by_std_in_grpo
        table = advantages(groups, self._settings, partial(estimate, self._algorithm), divides)
        finished = [by_reply for group in table for by_reply in group if by_reply]
        self._by_reply = {keys[0]: each for (_, keys, _), each in zip(self._episodes(), finished, strict=True)}

    def _leave_out_zero_advantage(self, fewest: int) -> None:
        """`fewest` sequences are kept if there are so many, since each rank needs one for each of its mini-batches."""

        def is_zero(group: Group) -> bool:
            return not any(any(self._by_reply.get(key, ())) for key in group.sequence_keys)

        ranked, self._kept = sorted(self._kept, key=is_zero), []
        for group in ranked:
            if is_zero(group) and sum(len(kept.sequence_keys) for kept in self._kept) >= fewest:
                break
            self._kept.append(group)


def spread(by_token: torch.Tensor, keys: list[str], masks: Column, by_share: bool = False) -> Column:
    """Lay an episode's values over its sequences' trained tokens: [5, 6, 7] and [1, 1, 0, 1] give [5, 6, 0, 7]."""
    counts = [int(masks[key].sum()) for key in keys]
    if sum(counts) != len(by_token):
        raise RunError(f"An episode's sequences hold {sum(counts)} trained tokens, and its record {len(by_token)}.")
    column = {}
    for key, piece in zip(keys, by_token.split(counts), strict=True):
        share = len(piece) / len(by_token) if by_share else 1
        column[key] = torch.zeros(len(masks[key])).masked_scatter(masks[key].bool(), share * piece)
    return column


def _loss_is_linear_in_advantages(actor: Any) -> bool:
    has_other_terms = actor.use_kl_loss or actor.entropy_coeff or actor.policy_loss.loss_mode != "vanilla"
    return not has_other_terms and (actor.loss_agg_mode in _LINEAR_AGGREGATIONS or bool(actor.loss_scale_factor))


def _usable(groups: list[Group], fewest_finished: int) -> list[Group]:
    """An episode that alone of its group finished has nothing to be compared with."""
    usable = [group for group in groups if sum(not episode.error for episode in group.episodes) >= fewest_finished]
    if not usable:
        causes = Counter(episode.error for group in groups for episode in group.episodes if episode.error)
        cause, count = causes.most_common(1)[0]
        raise RunError(f"No group has enough finished episodes to learn from. {count} ended with: {cause}")
    return usable


def _trained_tokens(groups: list[Group]) -> int:
    return sum(sum(result.reply_tokens) for group in groups for result in group.results)
