"""For a group with a failure, a teacher takes that episode over part of the way, and its replies are imitated.

A student of demonstrations never sees how to recover from its own mistakes. Here the teacher starts from states that
the student reaches, as in DAgger (Ross et al., 2011).
"""

from dataclasses import replace
from random import Random

from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.rl.ways import Replay


def teacher(groups: list[list[Episode]], hand_over: Replay) -> list[Episode]:
    drafts = []
    for group in groups:
        failures = [episode for episode in group if not episode.success]
        if failures:
            turns = failures[0].turns
            chance = Random(str([turn.state for turn in turns]))  # the same after a resume
            kept = chance.randint(0, len(turns) // 2)  # the teacher needs turns to win in
            drafts.append(replace(failures[0], turns=turns[:kept]))
    return [episode for episode in hand_over(drafts) if episode.success]
