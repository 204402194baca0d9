"""One episode of a MiniGrid level, as the server plays it."""

import hashlib
from typing import Any, Protocol

from minigrid.minigrid_env import MiniGridEnv

from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.server.bot import adviser_for
from minigrid_agentloop.server.events import Events
from minigrid_agentloop.server.frames import Frame, frame_of
from minigrid_agentloop.server.levels import start_level
from minigrid_agentloop.server.missions import set_mission
from minigrid_agentloop.server.user_level import UserLevel
from minigrid_agentloop.server.view import View, look, pose_of


class Game(Protocol):
    mission: str
    max_steps: int
    steps: int
    view: View
    goal_reached: bool

    def step(self, command: str) -> tuple[float, bool, bool]:
        """Return the reward, whether the game has ended, and whether its steps have run out."""

    def position(self) -> tuple[int, int]: ...

    def state_hash(self) -> str: ...

    def layout_hash(self) -> str:
        """Of the mission and the grid, wherever the agent stands."""

    def advice(self) -> tuple[str, str] | tuple[None, None]: ...

    def frame(self) -> Frame | None: ...


class GridGame:
    def __init__(
        self,
        level: str,
        seed: int | None,
        max_steps: int | None,
        with_advice: bool,
        variant: int = 0,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.level = start_level(level, seed, variant, kwargs)
        env: MiniGridEnv = self.level.unwrapped
        self.env = env
        self.max_steps = env.max_steps = max_steps or env.max_steps
        if isinstance(self.level, UserLevel):
            self.max_steps = self.level.cap(max_steps)
        elif hasattr(env, "update_objs_poss"):
            _search_only_after_a_change(env)
        self.goal_reached = False
        self.mission: str = self.level.mission
        self.steps = 0
        self.view = look(env)
        self.events: Events | None = None
        self._adviser = adviser_for(env, level) if with_advice else None
        self._action: int | None = None
        self._hashed_cells: list[Any] = []
        self._grid_hash = hashlib.blake2b()

    def step(self, command: str) -> tuple[float, bool, bool]:
        self._action = COMMANDS.index(command)
        toggles_a_thing = command == "toggle" and self.view.things.get((1, 0), "wall") != "wall"
        _, reward, terminated, truncated, _ = self.level.step(self._action)
        self.steps += 1
        self.view = look(self.env)
        if self.events:
            self.events.note(command, self.view)
        is_users = isinstance(self.level, UserLevel)
        self.goal_reached = self.level.goal_reached if is_users else bool(reward > 0)
        if toggles_a_thing or is_users:  # in a stock level, only a toggle changes a thing in its place
            self._hashed_cells = []
        return float(reward), bool(terminated), bool(truncated)

    def set_mission(self, mission: str) -> None:
        set_mission(self.env, mission)
        self.mission = self.env.mission
        self._hashed_cells = []

    def position(self) -> tuple[int, int]:
        return pose_of(self.env)[:2]

    def layout_hash(self) -> str:
        return self._hashed_grid().hexdigest()

    def state_hash(self) -> str:
        state = self._hashed_grid().copy()
        state.update(repr(pose_of(self.env)).encode())
        return state.hexdigest()

    def _hashed_grid(self) -> hashlib.blake2b:
        cells = [*self.env.grid.grid, self.env.carrying]
        if cells != self._hashed_cells:
            self._hashed_cells = cells
            grid = repr((self.mission, [thing and thing.encode() for thing in cells]))
            self._grid_hash = hashlib.blake2b(grid.encode(), digest_size=8)
        return self._grid_hash

    def advice(self) -> tuple[str, str] | tuple[None, None]:
        """Ask once after each step: the bot keeps track of the game by being asked."""
        return self._adviser.advise(self._action, self.view) if self._adviser else (None, None)

    def frame(self) -> Frame:
        return frame_of(self.env, self.view)


def _search_only_after_a_change(env: Any) -> None:
    """BabyAI searches the whole grid for the mission's things after each `drop`, even one that dropped nothing."""
    search = env.update_objs_poss
    searched = list(env.grid.grid)

    def search_if_changed(part: Any = None) -> None:
        if part or searched != env.grid.grid:  # it calls itself for each part of a mission
            searched[:] = env.grid.grid
            search(part)

    env.update_objs_poss = search_if_changed
