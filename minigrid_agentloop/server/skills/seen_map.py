"""What the agent has seen, and the ways through it. Nothing else about the grid is known to the skills."""

from collections import Counter
from collections.abc import Callable, Iterator
from heapq import heappop, heappush

from minigrid.core.world_object import WorldObj
from minigrid.minigrid_env import MiniGridEnv

from minigrid_agentloop.server.view import HEADINGS, View, pose_of, seen_cells

Cell = tuple[int, int]
Pose = tuple[int, int, int]
Route = tuple[Pose, ...]  # the pose after each move
Tolls = dict[str, int]  # what it costs, in moves, to get through a shut door or past a thing that lies in the way

WALKING: Tolls = {"door": 2}
CLEARING: Tolls = WALKING | dict.fromkeys(("ball", "box", "key"), 30)
EXPLORING: Tolls = CLEARING | {"door": 12}  # it finishes a room before it opens the next
_NAMED = ("ball", "box", "key", "door", "goal")
_RING = ((1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1))


class SeenMap:
    # Of routes that cost the same, the one whose moves spell the earliest word is taken: left, right and forward.
    # Where all are blank, the grid's coordinates decide, which stored episodes of skills need to play again.
    _LETTERS = ("", "", "")

    def __init__(self, env: MiniGridEnv, view: View) -> None:
        self.cells: dict[Cell, WorldObj | None] = {}
        self.names: dict[WorldObj, str] = {}
        self.first_places: dict[WorldObj, Cell] = {}
        self.start = pose_of(env)
        self._twins: Counter[str] = Counter()
        self.update(env, view)

    def update(self, env: MiniGridEnv, view: View) -> None:
        self.pose = pose_of(env)
        self.carried = env.carrying
        self._name(self.carried, self.pose[:2])
        for cell in seen_cells(env, view):
            self.cells[cell] = env.grid.get(*cell)
            self._name(self.cells[cell], cell)

    def faced(self, pose: Pose) -> WorldObj | None:
        return self.cells.get(ahead_of(pose))

    def faces_unseen(self, pose: Pose) -> bool:
        return ahead_of(pose) not in self.cells

    def borders_unseen(self, cell: Cell) -> bool:
        return any(neighbour not in self.cells for neighbour in neighbours(cell))

    def is_beyond_start(self, cell: Cell, turns: int = 0) -> bool:
        """Whether it lies ahead of the first pose, after that many turns to the right."""
        x, y, direction = self.start
        dx, dy = HEADINGS[(direction + turns) % 4]
        return (cell[0] - x) * dx + (cell[1] - y) * dy > 0

    def is_free(self, cell: Cell) -> bool:
        return cell in self.cells and self.cells[cell] is None

    def beside(self, cell: Cell) -> list[WorldObj | None]:
        return [self.cells.get(neighbour) for neighbour in neighbours(cell)]

    def is_out_of_the_way(self, cell: Cell) -> bool:
        """Whether a thing could lie there without blocking a door or parting the cells around it."""
        if any(thing and thing.type == "door" for thing in self.beside(cell)):
            return False
        free = [self.is_free((cell[0] + dx, cell[1] + dy)) for dx, dy in _RING]
        return sum(free[index] and not free[index - 1] for index in range(len(free))) <= 1

    def first_room(self) -> set[Cell]:
        """The seen cells of the room in which the agent began, with its walls and doors."""
        room = {self.start[:2]}
        unvisited = [self.start[:2]]
        while unvisited:
            for cell in neighbours(unvisited.pop()):
                if cell in self.cells and cell not in room:
                    room.add(cell)
                    thing = self.cells[cell]
                    if thing is None or thing.type not in ("wall", "door"):
                        unvisited.append(cell)
        return room

    def route_to(self, has_arrived: Callable[[Pose], bool], tolls: Tolls) -> Route | None:
        return next((route for pose, route, _ in self.reachable(tolls) if has_arrived(pose)), None)

    def route_to_unseen(self) -> Route | None:
        return self.route_to(self.faces_unseen, EXPLORING)

    def reachable(self, tolls: Tolls) -> Iterator[tuple[Pose, Route, int]]:
        """Dijkstra's search, which yields each pose with its route and cost, the cheapest first."""
        left, right, forward = self._LETTERS
        frontier: list[tuple[int, str, Pose, Route]] = [(0, "", self.pose, ())]
        settled = set()
        while frontier:
            cost, word, pose, route = heappop(frontier)
            if pose in settled:
                continue
            settled.add(pose)
            yield pose, route, cost
            x, y, direction = pose
            ahead = ahead_of(pose)
            options = (
                (1, left, (x, y, (direction - 1) % 4)),
                (1, right, (x, y, (direction + 1) % 4)),
                (self._cost_to_enter(ahead, tolls), forward, (*ahead, direction)),
            )
            for price, letter, after in options:
                if price and after not in settled:
                    heappush(frontier, (cost + price, word + letter, after, (*route, after)))

    def _cost_to_enter(self, cell: Cell, tolls: Tolls) -> int:
        """It is 0 where there is no way in."""
        thing = self.cells.get(cell)
        if thing is None:
            return int(cell in self.cells)
        if thing.type == "floor" or (thing.type == "door" and thing.is_open):
            return 1
        return 0 if is_locked(thing) else tolls.get(thing.type, 0)

    def _name(self, thing: WorldObj | None, cell: Cell) -> None:
        """Twins are numbered as they come into view, so a name lasts and tells nothing of what is unseen."""
        if thing and thing.type in _NAMED and thing not in self.names:
            name = f"{thing.color} {thing.type}"
            self._twins[name] += 1
            self.names[thing] = name if self._twins[name] == 1 else f"{name} {self._twins[name]}"
            self.first_places[thing] = cell


def ahead_of(pose: Pose) -> Cell:
    x, y, direction = pose
    return x + HEADINGS[direction][0], y + HEADINGS[direction][1]


def is_locked(thing: WorldObj) -> bool:
    return thing.type == "door" and thing.is_locked


def is_shut(thing: WorldObj | None) -> bool:
    return thing is not None and thing.type == "door" and not thing.is_open


def neighbours(cell: Cell) -> list[Cell]:
    return [(cell[0] + dx, cell[1] + dy) for dx, dy in HEADINGS]
