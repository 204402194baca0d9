"""verl's advantage estimators, and those that a user has registered there, given one score for each episode."""

from typing import Any

import numpy as np
import torch
from verl import DataProto
from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY
from verl.trainer.ppo.ray_trainer import compute_advantage

from minigrid_agentloop.errors import ConfigError, RunError, suggest
from minigrid_agentloop.rl.grpo import Return

_ROUNDING = 1e-8  # equal rewards can leave so much, and must leave exactly 0


def check_registered(name: str) -> None:
    if name not in ADV_ESTIMATOR_REGISTRY:
        raise ConfigError(
            f"There is no algorithm.adv_estimator={name}.{suggest(name, ADV_ESTIMATOR_REGISTRY)} Add the module that "
            "registers your own to actor_rollout_ref.model.external_lib."
        )


def estimate(algorithm: Any, returns: list[Return]) -> list[float]:
    """Each episode becomes one row, of its trained tokens alone, with the reward on the last."""
    lengths = torch.tensor([each.tokens for each in returns])
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    rewards = torch.zeros(mask.shape, dtype=torch.float64)
    rewards[range(len(returns)), lengths - 1] = torch.tensor([each.value for each in returns], dtype=torch.float64)
    rows = DataProto.from_dict(
        {"token_level_rewards": rewards, "response_mask": mask},
        {"uid": np.array([str(each.peers) for each in returns], dtype=object)},
    )
    name = algorithm.adv_estimator
    divides = algorithm.norm_adv_by_std_in_grpo
    table = compute_advantage(rows, name, norm_adv_by_std_in_grpo=divides, config=algorithm).batch["advantages"]
    if not torch.allclose(table * mask, table[:, :1] * mask) or not table[:, 0].isfinite().all():
        raise RunError(
            f"algorithm.adv_estimator={name} must give all tokens of an episode one finite value. "
            "For a value for each turn, use minigrid.credit.function."
        )
    return [value if abs(value) > _ROUNDING else 0.0 for value in table[:, 0].tolist()]
