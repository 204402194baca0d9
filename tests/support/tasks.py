"""A split's tasks, worked out without a server and without the search that is under test."""

from functools import cache
from itertools import count, islice

from minigrid_agentloop.data.splits import split_of
from minigrid_agentloop.episode.types import FIRST_SEED
from minigrid_agentloop.server.game import GridGame


@cache
def layout_of(level, seed):
    return GridGame(level, seed, None, False).layout_hash()


def first_seeds(level, split, how_many):
    """For a level that has enough layouts to be split."""
    seeds = (seed for seed in count(FIRST_SEED[split]) if split_of(layout_of(level, seed)) == split)
    return list(islice(seeds, how_many))
