"""Each rule that a level states, held to the level. The agent is put down beside things, so that much happens."""

import random
import re
from collections import Counter

import numpy as np
import pytest
from minigrid.core.world_object import Ball, Box, Door, Goal, Key

from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.server.levels import level_ids, start_level
from minigrid_agentloop.server.rules import FROM_THE_START, NOT_DIAGONALLY, rules_of
from minigrid_agentloop.server.view import HEADINGS, name_of, pose_of

LEVELS = [name for name in level_ids() if not name.startswith("WFC")]
WIN, LOSS = "win", "loss"


def things(env, kind=(Ball, Box, Door, Key)):
    cells = enumerate(env.grid.grid)
    return {(index % env.width, index // env.width): thing for index, thing in cells if isinstance(thing, kind)}


def stand(env, x, y, direction):
    """Face the cell, if there is room to."""
    place = x - HEADINGS[direction][0], y - HEADINGS[direction][1]
    if 0 <= place[0] < env.width and 0 <= place[1] < env.height and env.grid.get(*place) is None:
        env.agent_pos, env.agent_dir = place, direction
        return True
    return False


def outcome_of(env, command):
    _, reward, terminated, _, _ = env.step(COMMANDS.index(command))
    return (WIN if reward > 0 else LOSS) if terminated else None


def tries(level, seeds, steps=25, commands=COMMANDS):
    """Yield the level and a command, and the caller plays it."""
    for seed in range(seeds):
        env, chance = start_level(level, seed), random.Random(seed)
        env.max_steps, env.over = 1000, False
        for _ in range(steps):
            if things(env) and chance.random() < 0.6:
                x, y = chance.choice(sorted(things(env) | things(env, Goal)))
                if env.carrying:
                    x, y = x + chance.randint(-2, 2), y + chance.randint(-2, 2)
                if 0 <= x < env.width and 0 <= y < env.height and not level.startswith("Memory"):
                    stand(env, x, y, chance.randrange(4))
            yield env, chance.choice(commands)
            if env.over:
                break


def in_front(env):
    return env.grid.get(*env.front_pos)


def named_in(text):
    return re.findall(r"(?:red|green|blue|purple|yellow|grey) (?:ball|box|key|door)", text)


def plain_name(thing):
    return f"{thing.color} {thing.type}"


def picks_up(env, command):
    return command == "pickup" and not env.carrying and isinstance(in_front(env), Ball | Box | Key)


def moving_balls(env, command, start):
    if command == "go forward" and in_front(env):
        return WIN if in_front(env).type == "goal" else LOSS
    return None


def done_beside(env, command, start):
    (x, y), (name,) = env.agent_pos, named_in(env.mission)
    if command == "done":
        return WIN if any(start.get((x + dx, y + dy)) == name for dx, dy in HEADINGS) else LOSS
    return LOSS if command == "toggle" else None


def fetch(env, command, start):
    if picks_up(env, command):
        return WIN if plain_name(in_front(env)) in env.mission else LOSS
    return None


def pick_up_described(env, command, start):
    if picks_up(env, command):
        wanted = set(env.mission.split()[3:]) - {"object"}
        return WIN if wanted <= {in_front(env).color, in_front(env).type} else LOSS
    return None


def put_near(env, command, start):
    first, second = named_in(env.mission)
    if picks_up(env, command) and plain_name(in_front(env)) != first:
        return LOSS
    if command == "drop" and env.carrying:
        (target,) = (place for place, name in start.items() if name == second)
        return WIN if in_front(env) is None and max(abs(env.front_pos - target)) <= 1 else LOSS
    return None


def red_then_blue(env, command, start):
    if command == "toggle" and isinstance(in_front(env), Door) and in_front(env).color == "blue":
        return WIN if env.red_door.is_open else LOSS
    return None


def doors_in_turn(env, command, start):
    order = named_in(env.mission)[:: -1 if "after" in env.mission else 1]
    opened = vars(env).setdefault("opened", [])
    if command != "toggle" or not isinstance(in_front(env), Door):
        return None
    if plain_name(in_front(env)) != order[len(opened)]:
        return None if opened and len(start) == 2 else LOSS  # of two doors, the first may be shut again
    opened.append(in_front(env))
    return WIN if len(opened) == len(order) else None


def either_box(env, command, start):
    if command in ("pickup", "toggle") and isinstance(in_front(env), Box):
        return WIN if command == "toggle" and in_front(env).contains else LOSS
    return None


ENDINGS = [
    ("Dynamic-Obstacles-5x5", "you lose if a ball or a wall is in front", moving_balls),
    ("GoToDoor-6x6", "You lose by `done` anywhere else, and by `toggle`", done_beside),
    ("GoToObject-6x6-N2", "leave the object where it is, stand directly beside it and say `done`", done_beside),
    ("Fetch-8x8-N3", "Picking up any other object loses", fetch),
    ("PickupDistDebug", "Picking up any other object loses", pick_up_described),
    ("PutNear-8x8-N3", "Picking up any but the first object loses. You get one try", put_near),
    ("RedBlueDoors-6x6", "Opening the blue door while the red one is shut loses", red_then_blue),
    ("OpenDoorsOrderN4Debug", "Opening any other door loses, and so does opening one out of turn", doors_in_turn),
    ("OpenRedBlueDoorsDebug", "Opening the second door before the first loses", doors_in_turn),
    ("HiddenKey", "Opening or picking up either box ends the attempt", either_box),
]


@pytest.mark.parametrize(("level", "words", "expected"), ENDINGS, ids=[each[0] for each in ENDINGS])
def test_a_level_ends_just_as_its_rule_says(level, words, expected):
    rules = rules_of(start_level(level, 0))
    assert words in rules.text
    seen = Counter()
    for env, command in tries(level, seeds=25, steps=60, commands=rules.commands):
        if not env.step_count:
            start = {place: plain_name(thing) for place, thing in things(env).items()}
        foretold = expected(env, command, start)
        assert outcome_of(env, command) == foretold, (env.mission, command)
        env.over = foretold is not None
        seen[foretold] += 1
    assert seen[WIN] and seen[LOSS]


def test_any_other_door_loses():
    env = start_level("OpenDoorDebug", 1, kwargs={"select_by": "color"})
    assert "Opening any other door loses" in rules_of(env).text
    outcomes = {}
    for place, door in things(env, Door).items():
        env = start_level("OpenDoorDebug", 1, kwargs={"select_by": "color"})
        assert any(stand(env, *place, direction) for direction in range(4))
        outcomes[plain_name(door)] = outcome_of(env, "toggle")
    assert outcomes == {name: WIN if name in env.mission else LOSS for name in outcomes} and len(outcomes) == 4


def test_the_balls_move_and_only_walking_is_offered():
    env = start_level("Dynamic-Obstacles-8x8", 0)
    before = things(env).keys()
    outcome_of(env, "turn left")
    assert things(env).keys() != before and rules_of(env).commands == COMMANDS[:3]


@pytest.mark.parametrize("seed", range(8))
def test_memorys_cue_is_at_the_agents_back_and_names_the_winner(seed):
    env = start_level("MemoryS13Random", seed)
    (cue_place, cue), *ends = sorted(things(env).items())
    assert "with your back to the end of the hallway where the object to match" in rules_of(env).text
    assert np.dot(np.subtract(cue_place, env.agent_pos), env.dir_vec) <= 0
    for (x, y), thing in ends:
        env = start_level("MemoryS13Random", seed)
        env.agent_pos, env.agent_dir = (x, env.height // 2), 1 if y > env.height // 2 else 3
        assert outcome_of(env, "go forward") == (WIN if thing.type == cue.type else LOSS)

    env = start_level("MemoryS13Random", seed)
    assert stand(env, *cue_place, 3)
    before = env.grid.encode().tobytes(), pose_of(env)
    for command in set(COMMANDS) - set(rules_of(env).commands):  # what is not offered does nothing
        assert outcome_of(env, command) is None and (env.grid.encode().tobytes(), pose_of(env)) == before


@pytest.mark.parametrize("level", [name for name in LEVELS if re.search("ObstructedMaze-[12]D|KeyInBox|Full", name)])
def test_boxed_keys_and_blocked_doors_are_told_where_there_are_some(level):
    env = start_level(level, 3)
    text = rules_of(env).text
    boxed = any(isinstance(box.contains, Key) for box in things(env, Box).values())
    assert bool(re.search("lies? in (a box|boxes)", text)) == boxed == (not things(env, Key))
    if "Maze" in level:
        assert ("can be carried away" in text) == (len(things(env, Ball)) > 1)


@pytest.mark.parametrize("level", ["MiniGrid-UnlockPickup", "MiniGrid-BlockedUnlockPickup"])
def test_opening_the_box_destroys_it(level):
    env = start_level(level, 0)
    (place,) = things(env, Box)
    assert "destroys it" in rules_of(env).text and any(stand(env, *place, direction) for direction in range(4))
    assert outcome_of(env, "toggle") is None and not things(env, Box)
    for place in things(env, Ball):
        assert "can be carried away" in rules_of(env).text and stand(env, *place, 0)
        assert outcome_of(env, "pickup") is None and env.carrying.type == "ball"


def test_a_room_is_named_by_its_door():
    for seed in range(5):
        env = start_level("LockedRoom", seed)
        ((x, y),) = things(env, Key)
        (room,) = (
            room
            for room in env.rooms
            if all(0 < at - top < size - 1 for at, top, size in zip((x, y), room.top, room.size, strict=True))
        )
        assert f"from the {env.grid.get(*room.doorPos).color} room" in env.mission
    assert "named by the color of its door" in rules_of(env).text


def test_next_to_is_not_diagonal_and_left_is_from_the_start():
    seen = set()
    for seed in range(12):
        for dx, dy in [(1, 0), (1, 1)]:
            env = start_level("PutNextLocal", seed)
            places = {name_of(thing): place for place, thing in things(env).items()}
            first, second = (places[name] for name in named_in(env.mission))
            if any(stand(env, *first, direction) for direction in range(4)) and not outcome_of(env, "pickup"):
                cell = second[0] + dx, second[1] + dy
                if env.grid.get(*cell) is None and any(stand(env, *cell, direction) for direction in range(4)):
                    seen.add((dx, dy, outcome_of(env, "drop")))
    assert seen == {(1, 0, WIN), (1, 1, None)}

    missions = [start_level("OpenDoorLoc", seed).mission for seed in range(20)]
    seed = next(seed for seed, mission in enumerate(missions) if "left" in mission)
    for place in things(start_level("OpenDoorLoc", seed), Door):
        env = start_level("OpenDoorLoc", seed)
        was_left = np.dot(np.subtract(place, env.agent_pos), env.right_vec) < 0
        assert any(stand(env, *place, direction) for direction in range(4))  # now it is in front
        assert (outcome_of(env, "toggle") == WIN) == was_left


@pytest.mark.slow
def test_no_level_leaves_out_a_rule_or_changes_it_with_the_layout():
    for level in LEVELS:
        rules = rules_of(start_level(level, 0))
        for env, command in tries(level, seeds=3, commands=rules.commands):
            if not env.step_count:
                assert rules_of(env) == rules
                if not level.startswith("BALROG"):
                    assert FROM_THE_START in rules.text or not re.search("on your|of you|behind you", env.mission), (
                        level
                    )
                    assert NOT_DIAGONALLY in rules.text or "next to" not in env.mission, level
            into_lava = command == "go forward" and in_front(env) and in_front(env).type == "lava"
            outcome = outcome_of(env, command)
            env.over = outcome is not None
            assert outcome != LOSS or into_lava or re.search("lose|ends", rules.text), level
