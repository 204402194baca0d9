"""A per-turn estimator: a turn's discounted return, less the mean return so far at that turn of an episode.

bash launch/grpo_cpu.sh minigrid.credit.function=examples/turn_credit.py:credit minigrid.out_dir=runs/turn_credit
"""

from minigrid_agentloop import Episode

DISCOUNT = 0.9
seen: dict[int, tuple[int, float]] = {}  # by turn: how many returns, and their mean. A checkpoint keeps it


def credit(groups: list[list[Episode]]) -> list[list[list[float]]]:
    return [[advantages(episode) for episode in group] for group in groups]


def advantages(episode: Episode) -> list[float]:
    values = []
    future = 0.0
    for index, turn in reversed(list(enumerate(episode.all_turns))):
        future = turn.reward + DISCOUNT * future
        count, mean = seen.get(index, (0, 0.0))
        values.append(future - mean)
        seen[index] = (count + 1, mean + (future - mean) / (count + 1))
    return values[::-1]
