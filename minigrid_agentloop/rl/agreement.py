"""The checks that the sampler plays with the weights that the trainer has.

The log-prob gap catches weights that are wrong for any reason, once they differ by more than rounding does. The
sampler's count of its weight syncs catches one that was lost, however small the update was.
"""

import math
from collections.abc import Iterable
from typing import Any

from omegaconf import OmegaConf

from minigrid_agentloop.errors import RunError

LOGPROB_GAP = "train/logprob_gap"
LIMIT = "minigrid.max_logprob_gap"
_ROLLOUT = "actor_rollout_ref.rollout"


def obstacle_to_gap(tree: Any) -> str | None:
    """Name a setting under which there is no gap to read, or a gap between equal weights."""
    rollout = tree.actor_rollout_ref.rollout
    if not rollout.calculate_log_probs:
        return f"{_ROLLOUT}.calculate_log_probs=false, the sampler gives no log-probs"
    if OmegaConf.select(tree, "algorithm.rollout_correction") is None:
        return "algorithm.rollout_correction=null, verl does not compare log-probs"
    if tree.algorithm.rollout_correction.bypass_mode:
        return "algorithm.rollout_correction.bypass_mode=true, the trainer takes the sampler's log-probs for its own"
    if rollout.name != "vllm":
        return None
    if rollout.logprobs_mode == "processed_logprobs":
        if rollout.top_p < 1 or rollout.top_k > 0:
            return f"{_ROLLOUT}.top_p or top_k, vLLM gives log-probs among the kept tokens alone"
    elif rollout.logprobs_mode != "raw_logprobs" or rollout.temperature != 1:
        return f"{_ROLLOUT}.logprobs_mode={rollout.logprobs_mode}, vLLM gives other values than it samples by"
    return None


def check_gap(metrics: dict[str, Any], limit: float | None) -> None:
    """gap = the mean over sequences of |mean log-prob by the trainer - mean log-prob by the sampler|

    Only tokens that the trainer's present weights sampled count. An asynchronous batch may hold none, and has no gap.
    """
    if not limit or LOGPROB_GAP not in metrics:
        return
    gap = metrics[LOGPROB_GAP]
    if math.isnan(gap) or gap > limit:
        raise RunError(
            f"The sampler's and the trainer's log-probs differ by {gap:.3g}, over {LIMIT}={limit:g}. "
            "They may not have the same weights, so this step is not kept."
        )


def check_versions(sampled_with: Iterable[int], updates: int) -> None:
    """`sampled_with` holds the steps whose weights the sampler says that it used. `updates` were due at the start."""
    oldest = min(sampled_with, default=updates)
    if oldest < updates:
        raise RunError(
            f"The sampler played with the weights of step {oldest}, and the trainer had those of step {updates}. "
            "A weight sync was lost, so these episodes were not used."
        )
