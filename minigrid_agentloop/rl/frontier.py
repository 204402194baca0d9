"""For a group with no win, imitate the shortest way to the last discovery of the episode that discovered most.

A discovery is a cell seen, or a thing picked up, for the first time. The policy so learns to go straight to the edge of
what it has explored, and explores on from there. The idea is that of Go-Explore (Ecoffet et al., 2021) and RAPID (Zha
et al., 2021).
"""

from dataclasses import replace

from minigrid_agentloop.episode.types import Episode, StopReason
from minigrid_agentloop.rl.ways import Replay, Ways


def frontier(groups: list[list[Episode]], replay: Replay) -> list[Episode]:
    drafts = []
    for group in groups:
        if any(episode.success for episode in group):
            continue
        explorer = max(group, key=lambda episode: sum(move.discoveries for move in episode.moves))
        turns = explorer.turns
        if explorer.stop_reason is StopReason.FAILURE:
            turns = turns[:-1]  # a step into lava may show new cells too
        finds = [turn for turn in turns if any(move.discoveries for move in turn.moves)]
        if finds:
            drafts.append(replace(explorer, turns=Ways(group).ending_with(finds[-1])))

    confirmed = []
    for draft, episode in zip(drafts, replay(drafts), strict=True):
        went_the_same_way = [turn.state for turn in episode.turns] == [turn.state for turn in draft.turns]
        if went_the_same_way and episode.stop_reason is StopReason.TURN_LIMIT:
            confirmed.append(episode)
    return confirmed
