"""The seen map as the expert uses it: with routes that a student can copy, and a good guess of where to look next."""

from collections import defaultdict
from collections.abc import Sequence
from math import sqrt

from minigrid.core.world_object import WorldObj
from minigrid.envs import DynamicObstaclesEnv
from minigrid.minigrid_env import MiniGridEnv

from minigrid_agentloop.server.skills.missions import Whereabouts
from minigrid_agentloop.server.skills.seen_map import (
    CLEARING,
    WALKING,
    Cell,
    Pose,
    Route,
    SeenMap,
    Tolls,
    ahead_of,
    neighbours,
)
from minigrid_agentloop.server.view import HEADINGS, TERRAIN, View, spread_sight

_MARGIN = 64  # keeps a bit's place above 0 for cells beyond the grid's edge
_OVERHEAD = 3  # moves that are added to each view's cost, so that one turn for a glimpse is not always the best buy
_WALL_RUN = 7  # the cells for which a wall is expected to run on


class ExpertMap(SeenMap):
    # Straight on first. That keeps a target in view all the way, so the move follows from the view.
    _LETTERS = ("c", "b", "a")

    def __init__(self, env: MiniGridEnv, view: View) -> None:
        self.things_move = isinstance(env, DynamicObstaclesEnv)
        self.untouchable: Sequence[WorldObj] = ()
        self.whereabouts: Whereabouts = "anywhere"
        self._view_size = env.agent_view_size
        self._visited: set[Pose] = set()
        self._trodden: set[Cell] = set()
        super().__init__(env, view)

    def update(self, env: MiniGridEnv, view: View) -> None:
        if self.things_move:  # where one was says little of where it is
            self.cells.update({cell: None for cell, thing in self.cells.items() if thing and thing.can_pickup()})
        super().update(env, view)
        self._visited.add(self.pose)
        self._trodden.add(self.pose[:2])

    def within_reach(self) -> tuple[list[WorldObj], bool]:
        """The things to which a way is known, the nearest first, and whether one to an unseen cell is."""
        things = []
        can_explore = False
        queue = [self.pose[:2]]
        queued = set(queue)
        for here in queue:
            for cell in neighbours(here):
                if cell in queued:
                    continue
                queued.add(cell)
                if cell not in self.cells:
                    can_explore = True
                elif (thing := self.cells[cell]) in self.names:
                    things.append(thing)
                if self._cost_to_enter(cell, CLEARING):
                    queue.append(cell)
        return things, can_explore

    def route_to_unseen(self) -> Route | None:
        route = self._route_across() if self.whereabouts == "beyond a gap" else None
        return route or self._route_to_the_best_view() or super().route_to_unseen()

    def _route_across(self) -> Route | None:
        """Through the nearest new gap, or else straight on. A student with no memory cannot copy a look round."""
        gaps = {cell for cell in self.cells if cell not in self._trodden and self._is_a_gap(cell)}
        route = self.route_to(lambda pose: pose[:2] in gaps, WALKING) if gaps else None
        ahead = ahead_of(self.pose)
        if route is None and self.is_free(ahead) and ahead not in self._trodden:
            return ((*ahead, self.pose[2]),)
        return route

    def _is_a_gap(self, cell: Cell) -> bool:
        """Whether it is a free cell at which a line of wall or lava breaks off."""
        if not self.is_free(cell):
            return False
        x, y = cell
        for dx, dy in HEADINGS:
            if self._is_terrain((x + dx, y + dy)) and self._is_terrain((x + 2 * dx, y + 2 * dy)):
                opposite = x - dx, y - dy
                if opposite not in self.cells or self._is_terrain(opposite):
                    return True
        return False

    def _is_terrain(self, cell: Cell) -> bool:
        thing = self.cells.get(cell)
        return thing is not None and thing.type in TERRAIN

    def _route_to_the_best_view(self) -> Route | None:
        """To the pose that should show the most for its cost. The root favours finishing a room's last cells."""
        sight = _Sight(self, self._view_size)
        best = None
        best_worth = 0.0
        for pose, route, cost in self.reachable(CLEARING):
            if best_worth * (cost + _OVERHEAD) >= self._view_size:
                break  # not even a wholly new view would be worth more
            if pose not in self._visited:
                worth = sqrt(sight.count_unseen(pose)) / (cost + _OVERHEAD)
                if worth > best_worth:
                    best = route
                    best_worth = worth
        x, y, direction = self.pose
        to_the_right = x, y, (direction + 1) % 4
        if best and best[-1][:2] == (x, y) and to_the_right not in self._visited and sight.count_unseen(to_the_right):
            return (to_the_right,)  # a student that looks round both ways comes to turn to and fro
        return best

    def _cost_to_enter(self, cell: Cell, tolls: Tolls) -> int:
        cost = super()._cost_to_enter(cell, tolls)
        if cost > 1 and self.cells[cell] in self.untouchable:
            return 0
        return cost


class _Sight:
    """What a pose would show, if walls run straight on and all else that is unseen is clear.

    Each row and each column of the grid is a number with a bit for each cell, since many poses are tried for one move.
    """

    def __init__(self, seen: ExpertMap, view_size: int) -> None:
        self._size = view_size
        walls = {cell for cell, thing in seen.cells.items() if thing and thing.type == "wall"}
        likely_walls = set()
        for x, y in walls:
            for dx, dy in HEADINGS:
                if (x + dx, y + dy) not in seen.cells and (x - dx, y - dy) in walls:
                    for distance in range(1, _WALL_RUN + 1):
                        cell = x + distance * dx, y + distance * dy
                        if cell in seen.cells:
                            break
                        likely_walls.add(cell)
        opaque = [cell for cell, thing in seen.cells.items() if thing and not thing.see_behind()]
        self._opaque = _lines([*opaque, *likely_walls])
        self._known = _lines([*seen.cells, *likely_walls])
        self._seen = seen

    def count_unseen(self, pose: Pose) -> int:
        x, y, direction = pose
        if self._seen.whereabouts == "behind the start" and direction != (self._seen.start[2] + 2) % 4:
            return 0
        size = self._size
        axis = direction % 2
        line, middle = (y, x) if axis else (x, y)
        onward = HEADINGS[direction][axis]
        shift = middle + _MARGIN - size // 2
        opaque = self._opaque[axis]
        known = self._known[axis]
        whole_row = (1 << size) - 1
        lit = 1 << size // 2
        blocking = whole_row & ~lit  # a door in which the agent stands is open
        count = 0
        for _ in range(size):
            visible, lit = spread_sight(lit, opaque[line] >> shift & blocking, size)
            count += (visible & ~(known[line] >> shift)).bit_count()
            if not lit:
                break
            line += onward
            blocking = whole_row
        return count


def _lines(cells: list[Cell]) -> tuple[dict[int, int], dict[int, int]]:
    columns: dict[int, int] = defaultdict(int)
    rows: dict[int, int] = defaultdict(int)
    for x, y in cells:
        columns[x] |= 1 << y + _MARGIN
        rows[y] |= 1 << x + _MARGIN
    return columns, rows
