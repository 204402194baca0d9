"""For a group with a win, imitate the shortest way to it through all the states that the group visited.

A lucky win wanders, and GRPO rewards each of its turns alike. This is self-imitation (Oh et al., 2018) with the
detours cut out.
"""

from dataclasses import replace

from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.rl.ways import Replay, Ways


def shortcut(groups: list[list[Episode]], replay: Replay) -> list[Episode]:
    drafts = []
    for group in groups:
        ways = Ways(group)
        wins = [ways.ending_with(episode.turns[-1]) for episode in group if episode.success]
        if wins:
            drafts.append(replace(group[0], turns=min(wins, key=len)))
    return [episode for episode in replay(drafts) if episode.success]
