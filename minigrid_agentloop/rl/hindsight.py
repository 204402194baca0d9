"""Imitate the shortest way to each mission that an episode fulfilled by chance, played again under that mission.

An episode that puts the red ball next to the wrong key still shows how to put it next to that key. This is hindsight
relabelling (Andrychowicz et al., 2017), learned by imitation as in GCSL (Ghosh et al., 2021).
"""

from dataclasses import replace
from itertools import pairwise

from minigrid_agentloop.data.splits import split_of
from minigrid_agentloop.episode.types import Episode, Turn
from minigrid_agentloop.rl.ways import Replay, Ways

# Each level, with every two neighbouring words of its training missions so far. A checkpoint keeps it.
word_pairs: set[tuple[str, str, str]] = set()


def hindsight(groups: list[list[Episode]], replay: Replay) -> list[Episode]:
    for group in groups:
        word_pairs.update(_word_pairs(group[0].task.level, group[0].mission))

    drafts = []
    for group in groups:
        first = group[0]
        for mission, way in _fulfilled(group)[: len(group)]:
            drafts.append(replace(first, task=replace(first.task, mission=mission), turns=way))
    # With another mission, a layout may be one that is held out.
    return [episode for episode in replay(drafts) if episode.success and split_of(episode.layout or "") == "train"]


def _fulfilled(group: list[Episode]) -> list[tuple[str, list[Turn]]]:
    """Each other mission with the shortest way to it, the shortest first."""
    ways = Ways(group)
    level = group[0].task.level
    shortest: dict[str, list[Turn]] = {}
    for episode in group:
        for turn in episode.turns:
            for mission in turn.moves[-1].fulfilled if turn.moves else ():
                # The level could have given it, and so it names no pair that is held out.
                if mission != episode.mission and _word_pairs(level, mission) <= word_pairs:
                    way = ways.ending_with(turn)
                    shortest[mission] = min(shortest.get(mission, way), way, key=len)
    return sorted(shortest.items(), key=lambda found: len(found[1]))


def _word_pairs(level: str, mission: str) -> set[tuple[str, str, str]]:
    return {(level, first, second) for first, second in pairwise(["", *mission.split(), ""])}
