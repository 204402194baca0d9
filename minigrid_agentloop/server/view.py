"""What the agent sees, as minigrid's `gen_obs` has it. That builds up to five grids a step; this builds none."""

from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from minigrid.core.world_object import Wall, WorldObj
from minigrid.minigrid_env import MiniGridEnv

Place = tuple[int, int]  # cells ahead, cells to the right
HEADINGS = ((1, 0), (0, 1), (-1, 0), (0, -1))
TERRAIN = ("lava", "wall")
_OUTSIDE = Wall()


class View(NamedTuple):
    direction: int
    carried: str | None
    things: dict[Place, str]  # every visible cell that is not empty
    seen: tuple[int, ...] = ()  # for each distance ahead, a bit for each visible cell, counted from the left


def look(env: MiniGridEnv) -> View:
    size = env.agent_view_size
    cells = [*env.grid.grid, _OUTSIDE]
    things = {}
    seen = []
    lit = 1 << size // 2
    for places, pick in _rows(env.width, env.height, *pose_of(env), size):
        row = [(column, thing) for column, thing in enumerate(pick(cells)) if thing is not None]
        if env.see_through_walls:
            visible = lit = (1 << size) - 1
        else:
            visible, lit = spread_sight(lit, sum(1 << column for column, thing in row if not thing.see_behind()), size)
        for column, thing in row:
            if visible >> column & 1:
                things[places[column]] = name_of(thing)
        seen.append(visible)
        if not lit:
            break
    things.pop((0, 0), None)
    return View(int(env.agent_dir), env.carrying and name_of(env.carrying), things, tuple(seen))


def look_at_everything(env: MiniGridEnv, view: View) -> View:
    """The view, with the things that are hidden or behind."""
    x, y, direction = pose_of(env)
    things = {}
    dx, dy = HEADINGS[direction]
    for index, thing in enumerate(env.grid.grid):
        east = index % env.width - x
        south = index // env.width - y
        if thing is not None and (east or south):
            things[east * dx + south * dy, south * dx - east * dy] = name_of(thing)
    return view._replace(things=things)


def seen_cells(env: MiniGridEnv, view: View) -> list[tuple[int, int]]:
    """The grid's coordinates of all that the view takes in."""
    size = env.agent_view_size
    x, y, direction = pose_of(env)
    cells = (
        _cell_at(x, y, direction, ahead, column - size // 2)
        for ahead, visible in enumerate(view.seen)
        for column in range(size)
        if visible >> column & 1
    )
    return [(x, y) for x, y in cells if 0 <= x < env.width and 0 <= y < env.height]


def pose_of(env: MiniGridEnv) -> tuple[int, int, int]:
    return int(env.agent_pos[0]), int(env.agent_pos[1]), int(env.agent_dir)


def name_of(thing: WorldObj) -> str:
    if thing.type in TERRAIN:
        return thing.type
    if thing.type == "door":
        return f"{door_state(thing)} {thing.color} door"
    return f"{thing.color} {thing.type}"


def door_state(door: WorldObj) -> str:
    if door.is_open:
        return "open"
    return "locked" if door.is_locked else "closed"


def _cell_at(x: int, y: int, direction: int, ahead: int, right: int) -> tuple[int, int]:
    dx, dy = HEADINGS[direction]
    return x + ahead * dx - right * dy, y + ahead * dy + right * dx


@lru_cache(maxsize=4096)
def _rows(width: int, height: int, x: int, y: int, direction: int, size: int) -> list[tuple[list[Place], Any]]:
    """For each distance ahead, its places and a function that picks their cells from the grid's flat list."""
    rows = []
    for ahead in range(size):
        places = [(ahead, column - size // 2) for column in range(size)]
        cells = (_cell_at(x, y, direction, *place) for place in places)
        indices = (y * width + x if 0 <= x < width and 0 <= y < height else -1 for x, y in cells)
        rows.append((places, itemgetter(*indices)))
    return rows


@lru_cache(maxsize=2**14)
def spread_sight(lit: int, opaque: int, size: int) -> tuple[int, int]:
    """Sight spreads from a lit, clear cell to both sides and the three cells beyond. Return this row, and the next."""
    whole_row = (1 << size) - 1
    beyond = -1
    while True:
        clear = lit & ~opaque
        reach = (clear | clear << 1 | clear >> 1) & whole_row
        if reach == beyond:
            break
        lit |= reach
        beyond = reach
    return lit, beyond
