"""The bot's advice for single moves. It plans from what the agent has seen, and follows whatever the agent does."""

from collections import deque
from collections.abc import Callable
from typing import Any

from minigrid.core.world_object import WorldObj
from minigrid.envs.babyai.core.verifier import ObjDesc
from minigrid.minigrid_env import MiniGridEnv
from minigrid.utils.baby_ai_bot import BabyAIBot, GoNextToSubgoal

from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.server.expert import Expert
from minigrid_agentloop.server.view import View, seen_cells

_MOST_SEARCHES = 500  # for one step; on some layouts the bot would plan for ever
Cell = tuple[int, int]


def adviser_for(env: MiniGridEnv, level: str) -> "Adviser | Expert":
    """minigrid's bot where it can play. It knows only BabyAI's missions, opens no box and needs free hands at first."""
    if hasattr(env, "instrs") and level != "KeyInBox" and not env.carrying:
        return Adviser(env)
    return Expert(env, level)


class Adviser(BabyAIBot):
    """minigrid's bot, move for move. Its two slowest parts are replaced."""

    def __init__(self, env: MiniGridEnv) -> None:
        super().__init__(env)
        self._env = env
        self._seen: set[Cell] = set()
        self._searches = 0
        self._lost = False

    def advise(self, last_action: int | None, view: View) -> tuple[str, str] | tuple[None, None]:
        """Return a command and its reason; or nothing once the bot has lost its way, which it shows by raising."""
        self._searches = 0
        for cell in set(seen_cells(self._env, view)) - self._seen:
            self._seen.add(cell)
            self.vis_mask[cell] = True
        if not self._lost:
            try:
                command = COMMANDS[self.replan(last_action)]
            except Exception:
                self._lost = True
            else:
                return command, self._reason(command)
        return None, None

    def _reason(self, command: str) -> str:
        """Name only what the agent has seen, or what the mission names."""
        env = self._env
        if command in ("pickup", "toggle"):
            return f"The {_called(env.grid.get(*env.front_pos))} is in front of me."
        if command == "drop":
            return f"The {_called(env.carrying)} can go here."
        if not self.stack:
            return "There is nothing left to do."
        goal = self.stack[-1]
        if goal.is_exploratory():
            sought = next(each.datum for each in reversed(self.stack) if not each.is_exploratory())
            if isinstance(sought, ObjDesc) and _called(sought) in env.mission:
                return f"I must explore to reach the {_called(sought)}."
            return "I must explore."
        if isinstance(goal, GoNextToSubgoal) and isinstance(goal.datum, ObjDesc | WorldObj):
            return f"I know the way to the {_called(goal.datum)}."
        return "I know where to go next."

    def _process_obs(self) -> None:
        """`advise` has marked what is in view."""

    def _breadth_first_search(
        self, initial_states: list[tuple[int, ...]], accept_fn: Callable[[Cell, Any], bool], ignore_blockers: bool
    ) -> tuple[list[Cell] | None, Cell | None, dict[Cell, Cell | None]]:
        self._searches += 1
        if self._searches > _MOST_SEARCHES:
            raise RecursionError
        things = self._env.grid.grid
        width = self._env.width
        came_from: dict[Cell, Cell | None] = {}
        frontier: deque[tuple[Cell, int, int, Cell | None]] = deque(
            ((int(x), int(y)), int(dx), int(dy), None) for x, y, dx, dy in initial_states
        )
        while frontier:
            cell, dx, dy, before = frontier.popleft()
            if cell in came_from:
                continue
            came_from[cell] = before
            x, y = cell
            thing = things[y * width + x]
            if accept_fn(cell, thing):
                way_back = [cell]
                while (before := came_from[way_back[-1]]) is not None:
                    way_back.append(before)
                return way_back, cell, came_from
            if cell in self._seen and (thing is None or _passable(thing, ignore_blockers)):
                for step in ((dx, dy), (dy, dx), (-dy, -dx), (-dx, -dy)):  # straight on first, for the fewest turns
                    if (neighbour := (x + step[0], y + step[1])) not in came_from:
                        frontier.append((neighbour, *step, cell))
        return None, None, came_from


def _passable(thing: WorldObj, by_moving_it: bool) -> bool:
    if thing.type == "door":
        return thing.is_open
    return by_moving_it and thing.type != "wall"


def _called(thing: ObjDesc | WorldObj | None) -> str:
    return " ".join(filter(None, (thing.color, thing.type or "object"))) if thing else "object"
