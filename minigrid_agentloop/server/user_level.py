"""A level that is not stock, played through all that `gymnasium.make` puts around it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from statistics import median
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit
from minigrid.minigrid_env import MiniGridEnv
from minigrid.wrappers import FullyObsWrapper, RGBImgObsWrapper, SymbolicObsWrapper

from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.errors import ConfigError, EpisodeError

_LEAST_FOR_A_WIN = 0.1  # that minigrid pays


class UserLevel(gymnasium.Wrapper):
    """It takes minigrid's action ids, and says in `goal_reached` whether the last step won."""

    def __init__(self, env: gymnasium.Env, name: str) -> None:
        super().__init__(env)
        bare: Any = env.unwrapped
        if not isinstance(bare, MiniGridEnv):
            raise ConfigError(f"{name} is no MiniGridEnv. Another game needs an OpenEnv server of its own.")
        bare.__class__ = _watched(bare.__class__)
        self._name = name
        self._bare = bare
        self._steps = bare.watched_steps = list[_Step]()
        self._rewards: list[float] = []
        self._ids = self._find_ids()
        self.commands = tuple(COMMANDS[move] for move in sorted(self._ids))
        self.shows_whole_map = bool(self._layers_of(FullyObsWrapper | RGBImgObsWrapper | SymbolicObsWrapper))
        self.goal_reached = False

    def reset(self, **arguments: Any) -> Any:
        seen, info = self.env.reset(**arguments)
        self._steps.clear()
        self._rewards.clear()
        self._bare.agent_view_size = self.get_wrapper_attr("agent_view_size")  # a ViewSizeWrapper has its own
        mission = seen.get("mission") if isinstance(seen, dict) else None
        self.mission: str = mission if isinstance(mission, str) else self._bare.mission
        return seen, info

    def step(self, action: int) -> Any:
        if action not in self._ids and action in self._ids.values():  # that id means another move
            raise EpisodeError(f"{self._name} has no `{COMMANDS[action]}`. It has: {', '.join(self.commands)}.")
        seen, reward, terminated, truncated, info = self.env.step(self._ids.get(action, action))
        self._rewards.append(float(reward))
        if "is_success" in info:
            self.goal_reached = bool(info["is_success"] and (terminated or truncated))
        else:
            self.goal_reached = bool(terminated) and self._seems_won()
        return seen, reward, terminated, truncated, info

    def cap(self, max_steps: int | None) -> int:
        """Return the step at which the level ends by itself, once `max_steps` has replaced each of its limits."""
        limits = [self._bare.max_steps]
        for layer in self._layers_of(TimeLimit):
            layer._max_episode_steps = max_steps or layer._max_episode_steps
            limits.append(layer._max_episode_steps)
        return min(limits)

    def _seems_won(self) -> bool:
        """A bonus or a cost may come with any step. So ask who ended the game, and what that step paid over others."""
        last = self._steps[-1] if self._steps else _Step()
        own_rewards = [step.reward for step in self._steps]
        *earlier, reward = own_rewards if last.ended else self._rewards
        usual = median(earlier) if earlier else None
        if last.asked_for_the_prize and not any(step.asked_for_the_prize for step in self._steps[:-1]):
            if usual is None:
                return reward != 0
            return reward > usual or reward == usual < 0  # else the level took the prize back, as at a wrong goal
        if last.ended_by_minigrid and last.ended:
            return False
        if usual is None:
            return reward >= _LEAST_FOR_A_WIN
        return reward > max(usual, 0)

    def _find_ids(self) -> dict[int, int]:
        """The level's id for each of minigrid's that it has. A wrapper that leaves actions out may renumber them."""
        space = self.action_space
        if not isinstance(space, gymnasium.spaces.Discrete) or space.start or space.n > len(COMMANDS):
            raise ConfigError(
                f"{self._name} has the actions {space}. A level may have only minigrid's seven, or fewer."
            )
        ids = {}
        for own in range(space.n):
            move = own
            for layer in self._layers_of(gymnasium.ActionWrapper):
                if layer.action_space != layer.env.action_space:
                    move = int(layer.action(move))
            ids[move] = own
        return ids

    def _layers_of(self, kind: Any) -> list[Any]:
        return [layer for layer in _wrappers(self.env) if isinstance(layer, kind)]


def _wrappers(env: Any) -> Iterator[Any]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


@dataclass
class _Step:
    """What a step did, inside all wrappers."""

    reward: float = 0.0
    ended: bool = False
    ended_by_minigrid: bool = False  # by the stock class that the level extends
    asked_for_the_prize: bool = False  # minigrid calls `_reward` on a win, and only then


@lru_cache(maxsize=256)
def _watched(level_class: Any) -> Any:
    """The class with two more: one between it and the stock class that it extends, and one around it."""
    stock: Any = next(each for each in level_class.__mro__ if each.__module__.startswith("minigrid."))

    class Inner(stock):
        def step(self, action: int) -> Any:
            outcome = super().step(action)
            self.this_step.ended_by_minigrid = bool(outcome[2])
            return outcome

    bases: Any = (Inner,) if level_class is stock else (level_class, Inner)

    class Outer(*bases):  # type: ignore[misc]
        this_step = _Step()  # for a `_reward` before any step

        def step(self, action: int) -> Any:
            self.this_step = step = _Step()
            outcome = super().step(action)
            step.reward = float(outcome[1])
            step.ended = bool(outcome[2])
            self.watched_steps.append(step)
            return outcome

        def _reward(self, *args: Any, **kwargs: Any) -> Any:
            self.this_step.asked_for_the_prize = True
            return super()._reward(*args, **kwargs)

    return Outer
