"""One attempt in the real xminigrid environment. The seed chooses the ruleset, and with the variant the layout."""

import hashlib
import secrets
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import jax
import numpy as np
import xminigrid
from xminigrid.benchmarks import Benchmark
from xminigrid.types import RuleSet

from minigrid_agentloop.episode.types import FIRST_SEED
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.server.xland.files import official_file, read_rulesets
from minigrid_agentloop.server.xland.generator import generate
from minigrid_agentloop.server.xland.names import BUILT_IN, FILE, XLandLevel
from minigrid_agentloop.server.xland.words import mission_of, view_of

_ACTIONS = ("go forward", "turn right", "turn left", "pickup", "drop", "toggle")
_BUILT_IN_RULESETS = 5000
_TRAINING_SHARE = 0.8


class XLandGame:
    def __init__(self, level: XLandLevel, seed: int | None, variant: int, file: str | None) -> None:
        seed = secrets.randbelow(FIRST_SEED["val"]) if seed is None else seed
        self._ruleset = ruleset_for(level.benchmark, seed, file)
        reset, self._step, self.max_steps = _compiled(level.rooms, level.size)
        self.mission = mission_of(self._ruleset.goal.tolist())
        self.steps = 0
        self.goal_reached = False
        self._take_in(reset(self._ruleset, np.uint32(seed % 2**32), np.uint32(variant)))

    def step(self, command: str) -> tuple[float, bool, bool]:
        if command not in _ACTIONS:  # XLand has no `done`, so that takes no step
            return 0.0, False, False
        self._take_in(self._step(self._ruleset, self._timestep, _ACTIONS.index(command)))
        self.steps += 1
        reward = float(self._timestep.reward)
        self.goal_reached = reward > 0
        return reward, self.goal_reached, self.steps >= self.max_steps

    def position(self) -> tuple[int, int]:
        row, column = self._timestep.state.agent.position.tolist()
        return column, row

    def state_hash(self) -> str:
        return _hash(self._timestep.state.grid, self._timestep.state.agent, self._ruleset)

    def layout_hash(self) -> str:
        return _hash(self._timestep.state.grid, self._ruleset)

    def advice(self) -> tuple[None, None]:
        return None, None

    def frame(self) -> None:
        return None

    def _take_in(self, timestep: Any) -> None:
        self._timestep = timestep
        agent = timestep.state.agent
        self.view = view_of(timestep.observation.tolist(), int(agent.direction), agent.pocket.tolist())


def _hash(*trees: Any) -> str:
    parts = jax.tree.leaves(trees)
    return hashlib.blake2b(b"".join(np.asarray(part).tobytes() for part in parts), digest_size=8).hexdigest()


def ruleset_for(benchmark: str, seed: int, file: str | None) -> Any:
    part = _split(benchmark, file)[seed >= FIRST_SEED["val"]]
    index = seed % len(part.goals)
    return RuleSet(goal=part.goals[index], rules=part.rules[index], init_tiles=part.init_tiles[index])


@cache
def _split(name: str, file: str | None) -> tuple[Any, Any]:
    """The training and the held-out rulesets, shuffled and split as AMAGO does."""
    parts = jax.tree.map(np.asarray, _load(name, file).shuffle(jax.random.key(0)).split(_TRAINING_SHARE))
    if not len(parts[1].goals):
        raise ConfigError("The benchmark has too few rulesets to hold some out. It needs 3 or more.")
    return parts


def _load(name: str, file: str | None) -> Any:
    if name == BUILT_IN:
        return Benchmark(**generate(_BUILT_IN_RULESETS))
    if name == FILE and not file:
        raise ConfigError("This server has no benchmark file. Set minigrid.env.xland_file, or serve with --xland-file.")
    try:
        with redirect_stdout(sys.stderr):
            return Benchmark(**read_rulesets(str(file) if name == FILE else official_file(name)))
    except Exception as error:  # a download or a pickle can fail in any way
        fix = "Check the file." if name == FILE else "Put a whole copy in $XLAND_MINIGRID_DATA, or use XLand-builtin."
        raise ConfigError(f"Cannot load the XLand benchmark {name} ({one_line(error, 100)}). {fix}") from None


@cache
def _compiled(rooms: int, size: int) -> tuple[Callable[..., Any], Callable[..., Any], int]:
    """The ruleset is an argument, so that another one needs no new compilation."""
    env, params = xminigrid.make(f"XLand-MiniGrid-R{rooms}-{size}x{size}")

    def settled(timestep: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), timestep)  # a weak type would compile a second time

    def reset(ruleset: Any, seed: Any, variant: Any) -> Any:
        return settled(env.reset(params.replace(ruleset=ruleset), jax.random.fold_in(jax.random.key(seed), variant)))

    def step(ruleset: Any, timestep: Any, action: int) -> Any:
        return settled(env.step(params.replace(ruleset=ruleset), timestep, action))

    return jax.jit(reset), jax.jit(step), params.max_steps
