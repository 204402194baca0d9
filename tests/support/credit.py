"""Episodes written out by hand, and their advantages."""

from functools import partial

from omegaconf import OmegaConf

from minigrid_agentloop import Episode, Reply, Task, Turn
from minigrid_agentloop.rl.methods import Methods
from minigrid_agentloop.training.estimators import estimate


def episode(states, reward, hashed=True, tokens=2, **fields):
    """A turn for each letter. In a capital one the reply is unreadable."""
    turns = []
    for number, state in enumerate(states, start=1):
        own = reward * (number == len(states)) - 0.1 * state.isupper() / len(states)
        reply = Reply("drop", token_ids=[7] * (tokens - 1) + [2])
        name = state.lower()
        turns.append(Turn(f"view {name}", reply, state.islower(), (), name if hashed else None, reward=own))
    return Episode(Task("A", 0, "train"), turns=turns, reward=sum(turn.reward for turn in turns), **fields)


def methods(settings, divide_by_std=True, estimator="grpo"):
    algorithm = OmegaConf.create({"adv_estimator": estimator, "norm_adv_by_std_in_grpo": divide_by_std, "gamma": 0.5})
    return Methods(settings, partial(estimate, algorithm), divide_by_std)


def advantages(group, settings, divide_by_std, estimator="grpo"):
    return methods(settings, divide_by_std, estimator).credit([group], [True])[0]
