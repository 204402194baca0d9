"""A user's level beside the same level from `gymnasium.make`."""

import os
import random
from contextlib import contextmanager

import gymnasium
import pytest
from gymnasium.envs.registration import WrapperSpec, load_env_creator
from minigrid import envs, wrappers

from minigrid_agentloop import describe
from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.episode.types import LevelRules
from minigrid_agentloop.errors import ConfigError, EpisodeError
from minigrid_agentloop.server import levels
from minigrid_agentloop.server.environment import GridAction, GridEnvironment
from tests.support.commands import evaluate

ID = "MiniGrid-Mine-v0"
BASES = ["MiniGrid-Empty-Random-5x5-v0", "MiniGrid-LavaGapS5-v0", "MiniGrid-Fetch-5x5-N2-v0", "BabyAI-GoToObjS4-v0"]
BASES += ["MiniGrid-GoToDoor-5x5-v0", "MiniGrid-Dynamic-Obstacles-5x5-v0", "MiniGrid-DoorKey-5x5-v0"]
WRAPPERS = [
    ("minigrid.wrappers:PositionBonus", {}),
    ("minigrid.wrappers:ActionBonus", {}),
    ("minigrid.wrappers:NoDeath", {"no_death_types": ("lava", "ball"), "death_cost": -0.5}),
    ("minigrid.wrappers:StochasticActionWrapper", {"prob": 0.7}),
    ("minigrid.wrappers:ViewSizeWrapper", {"agent_view_size": 3}),
    ("gymnasium.wrappers:TransformReward", {"func": lambda reward: reward - 2}),
    ("gymnasium.wrappers:TimeLimit", {"max_episode_steps": 17}),
]


def forget_the_names():
    levels.register_levels.cache_clear()
    levels.register_levels(os.devnull)


@contextmanager
def registered(entry_point, **options):
    gymnasium.register(ID, entry_point=entry_point, disable_env_checker=True, **options)
    forget_the_names()
    try:
        yield
    finally:
        del gymnasium.registry[ID]
        forget_the_names()


def played(entry_point, commands, reset=None, **options):
    """Return the answers to the reset and to each command."""
    with registered(entry_point, **options):
        server = GridEnvironment()
        first = server.reset(level="Mine", seed=0, **reset or {})
        return [first, *(server.step(GridAction(command=command)) for command in commands)]


def with_bonus(base, bonus, wins):
    class Level(base):
        def step(self, action):
            seen, reward, terminated, truncated, info = super().step(action)
            wins.append(reward > 0)
            return seen, reward + bonus, terminated, truncated, info

    return Level


def play_beside_gymnasium(seed):
    """Return how the episode ended, and whether its last reward was positive."""
    chance = random.Random(seed)
    spec = gymnasium.spec(chance.choice(BASES))
    wins = []
    level_class = with_bonus(load_env_creator(spec.entry_point), chance.choice([0, 0.01, 0.5, -1.5]), wins)
    entry_point = chance.choice([level_class, lambda **kwargs: wrappers.PositionBonus(level_class(**kwargs))])
    chosen = chance.sample(WRAPPERS, chance.randint(0, 3) if entry_point is level_class else 0)
    options = {
        "kwargs": spec.kwargs,
        "max_episode_steps": chance.choice([None, 9, 30]),
        "additional_wrappers": tuple(WrapperSpec(path, path, kwargs) for path, kwargs in chosen),
    }
    with registered(entry_point, **options):
        theirs, ours = gymnasium.make(ID), GridEnvironment()
        mission, seen = theirs.reset(seed=seed)[0]["mission"], ours.reset(level="Mine", seed=seed)
    assert (seen.mission, seen.text) == (mission, describe(theirs))
    hashes = {}
    while not seen.done:
        action = chance.choice([0, 1, 2, 2, 2, 3, 4, 5, 6])
        picture, reward, terminated, truncated, _ = theirs.step(action)
        won = wins[-1] and terminated
        seen = ours.step(GridAction(command=COMMANDS[action]))
        assert (seen.reward, seen.done, seen.truncated) == (
            reward,
            terminated or truncated,
            truncated and not terminated,
        )
        assert (seen.goal_reached, seen.text) == (won, describe(theirs))
        assert truncated == (seen.step_idx == seen.max_steps)
        assert len(describe(theirs, view="grid").splitlines()) == 1 + len(picture["image"])
        assert hashes.setdefault(seen.state_hash, theirs.unwrapped.hash()) == theirs.unwrapped.hash()
    return "won" if won else "lost" if terminated else "timed out", reward > 0


def test_wrapped_levels_play_as_gymnasium_plays_them_step_for_step():
    endings = {play_beside_gymnasium(seed) for seed in range(50)}
    assert endings == {(ending, paid) for ending in ("won", "lost", "timed out") for paid in (True, False)}


def test_a_stock_class_with_wrappers_in_its_spec_pays_their_bonus():
    bonus = WrapperSpec("PositionBonus", "minigrid.wrappers:PositionBonus", {})
    _, *seen = played("minigrid.envs:EmptyEnv", ["done"] * 3, additional_wrappers=(bonus,))
    assert [each.reward for each in seen] == pytest.approx([1, 0.707, 0.577], abs=1e-3)


@pytest.mark.parametrize(("max_steps", "cap"), [(None, 2), (4, 4)])
def test_max_steps_replaces_a_time_limit(max_steps, cap):
    seen = played("minigrid.envs:EmptyEnv", ["done"] * cap, {"max_steps": max_steps}, max_episode_steps=2)
    assert [each.truncated for each in seen] == [False] * cap + [True] and seen[0].max_steps == cap


def ends_by_itself(each_step, at_the_end, info=None):
    class Level(envs.EmptyEnv):
        def step(self, action):
            seen, _, _, truncated, _ = super().step(action)
            if action == self.actions.done:
                return (
                    seen,
                    each_step + (self._reward() if at_the_end is None else at_the_end),
                    True,
                    truncated,
                    info or {},
                )
            return seen, each_step, False, truncated, {}

    return Level


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize(
    ("each_step", "at_the_end", "info", "won"),
    [
        (0, 1, None, True),
        (0.01, 1, None, True),
        (-2, None, None, True),
        (0, 0, None, False),
        (0.01, 0, None, False),
        (-0.01, 0.01, None, False),
        (0, 1, {"is_success": False}, False),
        (-1, 0, {"is_success": True}, True),
    ],
)
def test_an_ending_of_the_levels_own(each_step, at_the_end, info, won, steps_before):
    *_, last = played(ends_by_itself(each_step, at_the_end, info), ["turn left"] * steps_before + ["done"])
    assert last.done and last.goal_reached == won


def test_a_goal_that_the_level_does_not_pay_for_is_no_win():
    class NotYet(envs.EmptyEnv):
        def step(self, action):
            seen, _, *rest = super().step(action)
            return seen, 0, *rest

    *_, last = played(NotYet, ["go forward", "turn right", "go forward"], kwargs={"size": 4})
    assert last.done and not last.goal_reached


def test_a_wrapper_may_end_the_game_and_reword_the_mission():
    class WinByTurning(gymnasium.Wrapper):
        level_rules = "Turning right wins."

        def reset(self, **arguments):
            seen, info = self.env.reset(**arguments)
            return seen | {"mission": "turn"}, info

        def step(self, action):
            seen, _, _, truncated, info = self.env.step(action)
            return seen, float(action == 1), action == 1, truncated, info

    first, _, last = played(lambda: WinByTurning(envs.FetchEnv()), ["turn left", "turn right"])
    assert (first.mission, first.level_rules, last.goal_reached) == ("turn", LevelRules("Turning right wins."), True)


def test_a_wrapper_that_renumbers_the_actions():
    class FourActions(gymnasium.ActionWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.action_space = gymnasium.spaces.Discrete(4)

        def action(self, action):
            return [0, 1, 2, 5][action]

    def make():
        return FourActions(load_env_creator(gymnasium.spec("MiniGrid-HiddenKey-v0").entry_point)())

    first, _, last = played(make, ["turn left", "toggle"])
    assert first.level_rules.commands == ("turn left", "turn right", "go forward", "toggle") and last.done
    with pytest.raises(EpisodeError, match="has no `pickup`"):
        played(make, ["pickup"])
    with pytest.raises(ConfigError, match="lacks moves that skills make"):
        played(make, [], {"actions": "skills"})


@pytest.mark.parametrize(
    ("entry_point", "cause"),
    [
        ("gymnasium.envs.toy_text:FrozenLakeEnv", "is no MiniGridEnv"),
        (lambda: wrappers.FullyObsWrapper(envs.EmptyEnv()), "Set minigrid.env.whole_map=true"),
        (
            lambda: gymnasium.wrappers.TransformAction(envs.EmptyEnv(), int, gymnasium.spaces.Discrete(9)),
            "seven, or fewer",
        ),
        (type("Level", (envs.EmptyEnv,), {"level_rules": ["Run."]}), "must be a str"),
    ],
)
def test_what_cannot_be_played_as_it_is_is_refused(entry_point, cause):
    with pytest.raises(ConfigError, match=cause):
        played(entry_point, [])


def test_only_stock_levels_take_the_fast_path():
    assert all(map(levels.is_stock, levels.level_ids()))
    with registered("minigrid.envs:EmptyEnv", max_episode_steps=5):
        assert not levels.is_stock("Mine")


@pytest.mark.parametrize("level", ["DoorKey-8x8", "BossLevel", "BALROG-open"])
@pytest.mark.parametrize("options", [{}, {"view": "grid"}, {"whole_map": True}, {"text_style": "default"}])
def test_describe_gives_the_servers_text(level, options):
    env = gymnasium.make(levels.level_ids()[level])
    with pytest.raises(ConfigError, match="reset first"):
        describe(env)
    env.reset(seed=4)
    assert describe(env, **options) == GridEnvironment().reset(level=level, seed=4, **options).text


@pytest.mark.slow
def test_eval_counts_lava_as_a_failure_though_each_step_pays(tmp_path):
    (tmp_path / "levels.py").write_text(
        """
import gymnasium
from minigrid.envs import LavaGapEnv

class Generous(LavaGapEnv):
    level_rules = "Each step pays."

    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward + 0.01, *rest

gymnasium.register("MiniGrid-Mine-v0", entry_point=Generous, kwargs={"size": 5})
"""
    )
    overrides = [
        f"minigrid.env.levels_file={tmp_path}/levels.py",
        "minigrid.levels=Mine",
        "minigrid.eval.policy=random",
    ]
    try:
        _, episodes = evaluate(tmp_path / "eval", *overrides, "minigrid.eval.episodes=2", "minigrid.eval.samples=8")
    finally:
        gymnasium.registry.pop(ID, None)
        forget_the_names()
    ended = [each for each in episodes if each["stop_reason"] in ("success", "failure")]
    assert all(each["success"] == (each["turns"][-1]["moves"][0]["reward"] > 0.1) for each in ended)
    assert not all(each["success"] for each in ended)
    assert {each["level_rules"]["text"] for each in episodes} == {"Each step pays."}
