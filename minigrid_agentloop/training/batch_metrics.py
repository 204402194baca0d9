"""What is logged of a batch: how far the sampler and the trainer agree, and verl's usual metrics."""

from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from verl import DataProto
from verl.trainer.ppo.core_algos import agg_loss
from verl.trainer.ppo.metric_utils import compute_data_metrics, compute_throughout_metrics, compute_timing_metrics
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.utils.debug.metrics import calculate_debug_metrics

from minigrid_agentloop.rl.agreement import LOGPROB_GAP
from minigrid_agentloop.training.batch import Batch, Column


def compare_with_the_sampler(
    batch: Batch, log_probs: Column, entropies: Column, step: int, config: Any, metrics: dict[str, Any]
) -> dict[str, Column]:
    """Add to `metrics`, and return the columns of verl's rollout correction. No sampler said what is imitated."""
    sampled = batch.samplers_log_probs()
    played = ~batch.is_imitated
    mask = batch.mask[played]
    actor = config.actor_rollout_ref.actor
    aggregation = {"loss_agg_mode": actor.loss_agg_mode, "loss_scale_factor": actor.loss_scale_factor}
    metrics["actor/entropy"] = agg_loss(entropies[played], mask, **aggregation).item()
    if not config.actor_rollout_ref.rollout.calculate_log_probs:
        return {}

    columns = {"old_log_probs": log_probs[played], "rollout_log_probs": sampled[played], "response_mask": mask}
    data = DataProto.from_dict(columns | {"responses": mask})  # verl reads only their shape
    metrics.update(calculate_debug_metrics(data))
    correction = config.algorithm.get("rollout_correction")
    if not correction:
        return {}
    metrics.update(_logprob_gap(batch, log_probs - sampled, step))
    corrected, found = compute_rollout_correction_and_add_to_batch(data, correction)
    metrics.update(found)
    changed = {}
    for name, setting in (("rollout_is_weights", "rollout_is"), ("response_mask", "rollout_rs")):
        if correction.get(setting):
            values = corrected.batch[name]
            changed[name] = batch.mask.to(values.dtype).index_put((played,), values)
    return changed


def _logprob_gap(batch: Batch, differences: Column, step: int) -> dict[str, float]:
    """Over the tokens that the present weights sampled, if there are any."""
    by_sample = []
    for sample in batch.samples:
        is_fresh = [float(oldest >= step - 1) for oldest, _ in sample.rollout.versions]
        if is_fresh:
            by_sample.append(sample.by_token(is_fresh))
        else:
            by_sample.append(torch.full([sample.rollout.trained_tokens], float(sample.group is not None)))
    fresh = batch.spread(by_sample).bool()
    gaps = (differences.where(fresh, 0).sum(1) / fresh.sum(1))[fresh.any(1)].abs()
    return {LOGPROB_GAP: fmean(gaps.tolist())} if len(gaps) else {}


def verls_metrics(batch: Batch, step: int, seconds: dict[str, float], gpus: int) -> dict[str, float]:
    """Those that verl's trainer would compute from its queue, under the same names."""
    rollouts = [sample.rollout for sample in batch.samples]
    rewards = _rewards(batch)[:, None]
    turns = batch.for_each_row([len(rollout.episode.turns) for rollout in rollouts]).numpy()
    columns = {
        "returns": batch.columns["advantages"],  # where there is no critic
        **batch.columns,
        "token_level_scores": rewards,
        "token_level_rewards": rewards,
        "prompt_length": batch.prompt_lengths.float(),
        "response_length": batch.response_lengths.float(),
        # verl reads only the shapes of these two.
        "prompts": rewards.expand(-1, int(batch.prompt_lengths.max())),
        "responses": batch.mask,
    }
    lengths = (batch.prompt_lengths + batch.response_lengths).tolist()
    data = DataProto.from_dict(columns, {"__num_turns__": turns}, meta_info={"global_token_num": lengths})
    metrics = compute_data_metrics(data, use_critic="values" in columns)
    metrics |= compute_timing_metrics(data, seconds)
    metrics |= compute_throughout_metrics(data, seconds, gpus)

    versions = batch.for_each_row([list(rollout.version_range(step - 1).values()) for rollout in rollouts])
    oldest, newest = versions.numpy().T
    for name, values in {
        "num_turns": turns,
        "off_policy/trajectory_spans": newest - oldest + 1,
        "off_policy/trajectory_staleness": step - 1 - newest,
        "off_policy/trajectory_staleness_worst": step - 1 - oldest,
    }.items():
        for statistic in (np.mean, np.max, np.min):
            metrics[f"training/{name}/{statistic.__name__}"] = statistic(values)
    return metrics


def generations(batch: Batch, tokenizer: Any) -> dict[str, Any]:
    """What verl writes into `trainer.rollout_data_dir`, with a line for each row."""
    decode = partial(tokenizer.batch_decode, skip_special_tokens=True)
    names = []
    for number, sample in enumerate(batch.samples):
        names += [f"{number}_{index}" for index in range(len(sample.rollout.sequences))]
    return {
        "inputs": decode([sequence.prompt_ids for sequence in batch.sequences]),
        "outputs": decode([sequence.response_ids for sequence in batch.sequences]),
        "gts": [None] * len(names),
        "scores": _rewards(batch).tolist(),
        "reward_extra_infos_dict": {"uid": names},
    }


def _rewards(batch: Batch) -> torch.Tensor:
    return batch.for_each_row([float(sample.rollout.episode.reward or 0) for sample in batch.samples])
