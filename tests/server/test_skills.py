"""Skills in the server: they act by ordinary moves, know only what was seen, and the teacher wins with them."""

import random

import gymnasium
import pytest
from minigrid.core.world_object import Ball, Box, Door, Key, Lava, Wall

from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.errors import ConfigError, EpisodeError
from minigrid_agentloop.server.environment import GridAction, GridEnvironment
from minigrid_agentloop.server.levels import SUITES, level_ids
from minigrid_agentloop.server.skills.game import SkillGame

LEVELS = ["PutNextLocal", "UnblockPickup", "BossLevel", "DoorKey-8x8", "LavaCrossingS9N2", "ObstructedMaze-1Dlhb"]


def start(level, seed, advice=False):
    return SkillGame(level, seed, None, advice, variant=0)


def chosen(game, chance):
    """Every skill is as likely as can be, and exploring more so."""
    return "explore" if "explore" in game.legal and chance.random() < 0.3 else chance.choice(list(game.legal))


def play_the_teacher(game):
    """Return the skills and the last reward."""
    used = []
    while (advice := game.advice()[0]) is not None:
        used.append(advice)
        reward, *endings = game.step(advice)
        if any(endings):
            return used, reward
    return used, 0


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("seed", range(4))
def test_the_moves_of_skills_end_alike_in_stock_minigrid(level, seed):
    game, chance = start(level, seed, advice=level in LEVELS[:3]), random.Random(seed)
    stock = gymnasium.make(level_ids()[level]).unwrapped
    stock.reset(seed=seed)
    for turn in range(40):
        advice = game.advice()[0] if turn >= 3 * seed else None
        outcome, expected = game.step(advice or chosen(game, chance)), (0, False, False)
        for move in game.moves:
            assert expected == (0, False, False)
            expected = stock.step(COMMANDS.index(move))[1:4]
        assert outcome == expected and game.steps == stock.step_count
        assert stock.grid == game.env.grid and tuple(stock.agent_pos) == tuple(game.env.agent_pos)
        assert not isinstance(stock.grid.get(*stock.agent_pos), Lava)
        if any(outcome[1:]):
            break
    assert game.steps


@pytest.mark.parametrize("level", ["BossLevel", "SynthLoc", "MultiRoom-N6", "LockedRoom"])
@pytest.mark.parametrize("seed", range(4))
def test_cells_that_stay_unseen_change_nothing(level, seed):
    """What was in sight is told by stock minigrid."""
    game, chance = start(level, seed), random.Random(seed)
    stock = gymnasium.make(level_ids()[level]).unwrapped
    stock.reset(seed=seed)
    cells = [(x, y) for x in range(stock.width) for y in range(stock.height)]

    def in_sight():
        visible = stock.gen_obs_grid()[1]
        return {cell for cell in cells if (place := stock.relative_coords(*cell)) and visible[place]}

    seen, shown, used = in_sight(), [(game.text(), list(game.legal), [])], []
    for _ in range(4):
        used.append(chosen(game, chance))
        ended = any(game.step(used[-1])[1:])
        shown.append((game.text(), list(game.legal), game.moves))
        for move in game.moves:
            stock.step(COMMANDS.index(move))
            seen |= in_sight()
        if ended:
            break

    twin, unseen = start(level, seed), [cell for cell in cells if cell not in seen]
    for cell in unseen:
        twin.env.grid.set(*cell, chance.choice([None, Wall(), Ball("red"), Key("blue"), Box("grey"), Door("red")]))
    twin._map.update(twin.env, twin.view)
    again = [(twin.text(), list(twin._controller.legal_skills()), [])]
    for skill in used:
        twin.step(skill)
        again.append((twin.text(), list(twin.legal), twin.moves))
    assert len(unseen) > 20 and again == shown


@pytest.mark.parametrize("level", SUITES["ladder"])
def test_the_teacher_wins(level):
    assert all(play_the_teacher(start(level, seed, advice=True))[1] > 0 for seed in range(8))


@pytest.mark.parametrize("level", ["BlockedUnlockPickup", "KeyInBox", "UnlockToUnlock", "PutNextS5N2Carrying"])
def test_the_teacher_wins_past_blockers_boxes_and_locks(level):
    assert all(play_the_teacher(start(level, seed, advice=True))[1] > 0 for seed in range(3))


def test_the_text_holds_just_the_legal_skills_and_recalls_sides_as_the_mission_means_them():
    checked = 0
    for seed in range(60):
        game = start("PickupLoc", seed)
        while "explore" in game.legal:
            game.step("explore")
        wanted, listed = game.env.instrs.desc, []
        for line in (line for line in game.text().splitlines() if line.startswith("- ")):
            label, verbs = line.removeprefix("- ").split(": ")
            name = label.partition(" (")[0]
            listed += [f"{verb} {name}" for verb in verbs.split(", ")]
            thing = game.legal[f"go to {name}"].thing
            if wanted.loc and wanted.type in (None, thing.type) and wanted.color in (None, thing.color):
                assert (wanted.loc in label) == (thing in wanted.obj_set)
                checked += 1
        assert listed == list(game.legal)
    assert checked > 20


def test_a_skill_that_fails_says_why_and_takes_no_step():
    game = start("UnlockLocal", 0)
    while "explore" in game.legal:
        game.step("explore")
    steps, door = game.steps, next(name for name in game.legal if name.startswith("open"))
    game.step(door)
    assert game.text().startswith(f"`{door}` failed: it is locked, and you carry no {door.split()[1]} key.")
    game.step("drop")
    assert game.text().startswith("`drop` failed: it is not among the listed skills.") and game.steps == steps


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"level": "Dynamic-Obstacles-5x5"}, "its obstacles move"),
        ({"level": "GoToDoor-5x5"}, "saying `done`"),
        ({"level": "Playground", "advice": True}, "no mission"),
        ({"text_style": "balrog"}, "wording of their own"),
        ({"actions": "skill"}, "primitive or skills"),
    ],
)
def test_a_reset_that_cannot_have_skills_is_refused(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        GridEnvironment().reset(seed=0, **{"actions": "skills"} | arguments)


def test_a_skill_is_refused_among_single_moves():
    env = GridEnvironment()
    assert env.reset(seed=0).legal_actions is None
    with pytest.raises(EpisodeError, match="actions=skills"):
        env.step(GridAction(command="explore"))
