"""Replies such as `LFF`, for left, forward, forward; and a view of one line.

bash launch/grpo_cpu.sh minigrid.prompt.parser=examples/lff.py:parse \
    minigrid.prompt.observation=examples/lff.py:compact \
    'minigrid.prompt.example_actions=[L,R,F,P,D,T,FF,LF,RF,LFF,RFF]' \
    'minigrid.prompt.instructions="Reply like LFF: Left, Right, Forward, Pickup, Drop, Toggle."'
"""

from minigrid_agentloop import Observation

MOVES = {"L": "turn left", "R": "turn right", "F": "go forward", "P": "pickup", "D": "drop", "T": "toggle"}


def parse(reply: str) -> list[str]:
    letters = reply.strip()
    if not set(letters) <= MOVES.keys():
        return []
    return [MOVES[letter] for letter in letters]


def compact(observation: Observation) -> str:
    """Such as `red ball F2 L1; carrying blue key`. Of the walls, only the one straight ahead is named."""
    parts = []
    for (ahead, right), name in observation.things.items():
        if name != "wall" or right == 0:
            side = "R" if right >= 0 else "L"
            parts.append(f"{name} F{ahead} {side}{abs(right)}")
    if observation.info["carrying"]:
        parts.append(f"carrying {observation.info['carrying']}")
    return "; ".join(parts) or "nothing"
