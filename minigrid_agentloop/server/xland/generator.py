"""Rulesets of our own, for use offline. Each object that the goal names is the product of one hidden rule."""

import random
from itertools import product

import numpy as np

_OBJECTS = list(product((3, 4, 5, 7, 11, 12), (1, 2, 3, 4, 5, 6, 8, 9, 10, 11)))  # what can be carried, by color
# xminigrid's ids for holding an object, walking up to one, and putting two side by side; and the objects each takes.
_GOALS = {1: 1, 3: 1, 4: 2}
_RULES = {1: 1, 2: 1, 3: 2}
_GOAL_WIDTH = 5
_RULE_WIDTH = 7
_MOST_RULES = 3
_MOST_TILES = 6
_DISTRACTORS = 2


def generate(count: int) -> dict[str, np.ndarray]:
    """Return `count` different rulesets, always the same ones, as the arrays of an xminigrid benchmark."""
    chance = random.Random(0)
    rulesets: dict[str, tuple[list[int], list[list[int]], list[list[int]]]] = {}
    while len(rulesets) < count:
        goal, rules, tiles = _ruleset(chance)
        rulesets[repr((goal, rules))] = goal, rules, tiles
    goals, all_rules, all_tiles = zip(*rulesets.values(), strict=True)
    return {
        "goals": np.stack([_padded([goal], 1, _GOAL_WIDTH)[0] for goal in goals]),
        "rules": np.stack([_padded(rules, _MOST_RULES, _RULE_WIDTH) for rules in all_rules]),
        "init_tiles": np.stack([_padded(tiles, _MOST_TILES, 2) for tiles in all_tiles]),
        "num_rules": np.array([len(rules) for rules in all_rules]),
    }


def _ruleset(chance: random.Random) -> tuple[list[int], list[list[int]], list[list[int]]]:
    unused = [list(thing) for thing in chance.sample(_OBJECTS, 12)]

    def take(count: int) -> list[list[int]]:
        return [unused.pop() for _ in range(count)]

    goal = chance.choice(list(_GOALS))
    wanted = take(_GOALS[goal])
    rules = []
    placed = take(_DISTRACTORS)
    for made in wanted:
        rule = chance.choice(list(_RULES))
        placed += (ingredients := take(_RULES[rule]))
        rules.append(_encoded(rule, [*ingredients, made]))
    rules.append(_encoded(chance.choice([1, 2]), [placed[0], *take(1)]))  # a dead end
    return _encoded(goal, wanted), rules, placed


def _encoded(kind: int, things: list[list[int]]) -> list[int]:
    return [kind, *(number for thing in things for number in thing)]


def _padded(rows: list[list[int]], height: int, width: int) -> np.ndarray:
    table = np.zeros((height, width), dtype=np.uint8)
    for number, row in enumerate(rows):
        table[number, : len(row)] = row
    return table
