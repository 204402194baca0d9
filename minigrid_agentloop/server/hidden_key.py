"""A level that only memory can solve. One of two boxes holds a key, and opening either ends the attempt."""

import random
from typing import Any

import gymnasium
from minigrid.core.constants import COLOR_NAMES
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Box, Key
from minigrid.minigrid_env import MiniGridEnv

_SIZE = 8
_MAX_STEPS = 6


class HiddenKey(MiniGridEnv):
    """The boxes stand to the agent's left and right. The task fixes the key's side; no layout gives it away."""

    def __init__(self) -> None:
        super().__init__(MissionSpace(lambda: "open the box with the key"), grid_size=_SIZE, max_steps=_MAX_STEPS)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._side = random.Random((options or {}).get("task", seed)).choice([-1, 1])
        return super().reset(seed=seed)

    def step(self, action: int) -> Any:
        faces_a_box = isinstance(self.grid.get(*self.front_pos), Box)
        view, reward, terminated, truncated, info = super().step(action)
        if faces_a_box and action in (self.actions.toggle, self.actions.pickup):
            terminated = True
            if isinstance(self.grid.get(*self.front_pos), Key):
                reward = self._reward()
        return view, reward, terminated, truncated, info

    def _gen_grid(self, width: int, height: int) -> None:
        self.grid = Grid(width, height)
        self.grid.wall_rect(0, 0, width, height)
        self.place_agent(top=(2, 2), size=(width - 4, height - 4))
        for side in (-1, 1):
            box = Box(self._rand_elem(COLOR_NAMES), contains=Key("yellow") if side == self._side else None)
            self.put_obj(box, *(self.agent_pos + side * self.right_vec))


def register() -> None:
    gymnasium.register("MiniGrid-HiddenKey-v0", entry_point=f"{__name__}:HiddenKey")
