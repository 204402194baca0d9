"""A count bonus for exploration: a reward part with a number for each turn, beside the usual parts.

bash launch/grpo_cpu.sh +minigrid.reward.functions.count=examples/count_bonus.py:count_bonus \
    +minigrid.reward.weights.count=0.02
"""

from collections import Counter
from math import sqrt

from minigrid_agentloop import Episode


def count_bonus(episode: Episode) -> list[float]:
    """A turn earns 1 / sqrt(n) for the n-th visit, in this episode, to the cell on which it ends."""
    positions = [turn.info["position"] for turn in episode.turns]
    visits = Counter(positions[:1])
    bonuses = []
    for position in positions[1:]:  # a turn ends where the next begins
        visits[position] += 1
        bonuses.append(1 / sqrt(visits[position]))
    return [*bonuses, 0.0]  # no turn follows the last
