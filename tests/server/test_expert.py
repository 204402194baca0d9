"""The expert for classic levels: it wins, knows only what was seen, and takes over from any state."""

import random

import gymnasium
import pytest
from minigrid.core.world_object import Ball, Box, Door, Goal, Key, Lava, Wall

from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.server.bot import adviser_for
from minigrid_agentloop.server.game import GridGame
from minigrid_agentloop.server.levels import SUITES, level_ids, start_level
from minigrid_agentloop.server.rules import rules_of
from minigrid_agentloop.server.skills.game import SkillGame, why_no_skills
from minigrid_agentloop.server.text import describe
from tests.support.commands import command

CLASSIC = SUITES["classic"]
WITH_SKILLS = [level for level in CLASSIC if not why_no_skills(start_level(level, 0))]


def start(level, seed, cap=None, kind=GridGame):
    return kind(level, seed, cap, with_advice=True, variant=0)


def follow(game):
    """Play as advised, and return whether the game has ended."""
    allowed = rules_of(game.level).commands
    while (advice := game.advice()[0]) is not None:
        assert advice in getattr(game, "legal", allowed)
        if any(game.step(advice)[1:]):
            return True
    return False


def wander(game, chance, turns):
    """Random moves, and now and then the advised one, so that keys and doors are reached. Return whether it ended."""
    for _ in range(turns):
        advice, _ = game.advice()
        move = chance.choice(list(getattr(game, "legal", COMMANDS[:6])))
        if any(game.step(advice if advice and chance.random() < 0.3 else move)[1:]):
            return True
    return False


@pytest.mark.parametrize("level", [*CLASSIC, "ObstructedMaze-2Q", "MultiRoom-N6", "KeyInBox", "PutNextS5N2Carrying"])
def test_it_wins_within_the_cap(level):
    for seed in range(2):
        game = start(level, seed)
        assert follow(game) and game.goal_reached


@pytest.mark.parametrize("level", WITH_SKILLS)
def test_it_wins_with_skills(level):
    game = start(level, 0, kind=SkillGame)
    assert follow(game) and game.goal_reached


def test_drop_takes_any_free_cell_when_the_good_one_turns_out_to_lie_at_a_door():
    game = start("MiniGrid-KeyCorridorS3R3", 26, kind=SkillGame)
    assert follow(game) and game.goal_reached


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("level", CLASSIC)
def test_it_wins_99_of_100_seeds(level):
    games = [start(level, seed) for seed in range(100)]
    assert sum(follow(game) and game.goal_reached for game in games) >= 99


@pytest.mark.parametrize("level", CLASSIC)
def test_it_takes_over_from_a_student(level):
    """It may give up only where the box to pick up was destroyed."""
    taken_over = 0
    for seed in range(200):
        game = start(level, seed, cap=1000)
        if wander(game, random.Random(seed), turns=(3, 10, 30)[seed % 3]):
            continue
        is_spoiled = game.mission.startswith("pick up") and game.env.obj not in game.env.grid.grid
        assert follow(game) == game.goal_reached == (not is_spoiled)
        taken_over += 1
        if taken_over == 4:
            return
    pytest.fail("random play always ended the game")


@pytest.mark.parametrize("kind", [GridGame, SkillGame])
def test_it_says_that_it_cannot_once_the_box_is_destroyed(kind):
    game = start("MiniGrid-UnlockPickup", 0, kind=kind)
    box = game.env.obj
    game.env.grid.set(*box.cur_pos, None)
    assert not follow(game) and game.advice() == (None, None) and game.steps < 60


@pytest.mark.parametrize("level", ["FourRooms", "LockedRoom", "MultiRoom-N6", "MemoryS17Random", "ObstructedMaze-Full"])
@pytest.mark.parametrize("seed", range(2))
def test_unseen_cells_do_not_change_its_advice(level, seed):
    """What was in sight is told by stock minigrid. A third of the moves are random."""
    chance = random.Random(seed)
    game = start(level, seed)
    stock = gymnasium.make(level_ids()[level]).unwrapped
    stock.reset(seed=seed)
    unseen = {(x, y) for x in range(stock.width) for y in range(stock.height)}
    played = []
    for _ in range(15):
        visible = stock.gen_obs_grid()[1]
        unseen -= {cell for cell in unseen if (place := stock.relative_coords(*cell)) and visible[place]}
        advice = game.advice()
        move = chance.choice(COMMANDS[:3]) if chance.random() < 0.3 else advice[0]
        played.append((advice, move))
        stock.step(COMMANDS.index(move))
        if any(game.step(move)[1:]):
            break

    twin = GridGame(level, seed, None, with_advice=False)
    for cell in sorted(unseen):
        others = [None, Wall(), Lava(), Goal(), Ball("blue"), Key("green"), Box("grey"), Door("red")]
        twin.env.grid.set(*cell, chance.choice(others))
    expert = adviser_for(twin.env, level)
    last_action = None
    for advice, move in played:
        assert expert.advise(last_action, twin.view) == advice
        last_action = COMMANDS.index(move)
        twin.step(move)
    assert len(unseen) > 50 and len(played) > 5


def test_what_a_box_holds_does_not_change_its_advice():
    game, twin = start("ObstructedMaze-1Dlhb", 0), start("ObstructedMaze-1Dlhb", 0)
    (box,) = (thing for thing in twin.env.grid.grid if isinstance(thing, Box))
    box.contains = None
    while box in twin.env.grid.grid:
        advice = game.advice()
        assert twin.advice() == advice
        game.step(advice[0])
        twin.step(advice[0])


def test_a_lava_crossing_needs_no_memory():
    """One view calls for one move, on all layouts, so a student that sees only the view can copy it."""
    moves = {}
    for seed in range(40):
        game = start("LavaCrossingS9N1", seed)
        while not game.goal_reached:
            move, _ = game.advice()
            assert moves.setdefault(describe(game.view), move) == move
            game.step(move)


def test_a_mission_that_it_cannot_read_is_refused():
    env = start_level("Empty-5x5", 0)
    env.mission = "dance twice"
    with pytest.raises(ConfigError, match=r"cannot play Mine: .* 'dance twice' is none"):
        adviser_for(env, "Mine")


@pytest.mark.slow
def test_the_list_of_levels_tells_which_have_an_expert_and_skills(capsys):
    assert command("levels") == 0
    blocks = capsys.readouterr().out.split("\n\n")
    headings = {name: block.partition(" (")[0] for block in blocks for name in block.partition(")\n")[2].split()}
    assert headings["DoorKey-8x8"] == "MiniGrid, with an expert and skills"
    assert headings["MemoryS7"] == "MiniGrid, with an expert and no skills"
    assert headings["Playground"] == "MiniGrid, with skills and no expert"
    assert any("UnlockPickup means BabyAI-UnlockPickup-v0." in block for block in blocks)
