"""Self-imitation: each group's best episode is also trained on by cross-entropy, if it won.

bash launch/grpo_cpu.sh +minigrid.imitation.functions.best=examples/imitate_best.py:best \
    +minigrid.imitation.weights.best=0.2 minigrid.out_dir=runs/imitate_best
"""

from minigrid_agentloop import Episode


def best(groups: list[list[Episode]]) -> list[Episode]:
    leaders = [max(group, key=lambda episode: episode.reward) for group in groups]
    return [episode for episode in leaders if episode.success]
