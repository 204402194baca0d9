"""The agent's view as text. Every visible cell that is not empty is named once, and nothing else is."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product

from minigrid_agentloop.server.view import TERRAIN, Place, View

_COMPASS = ("east", "south", "west", "north")


def describe(view: View) -> str:
    things = view.things
    carried = view.carried or "nothing"
    in_front = things.get((1, 0), "nothing")
    lines = [f"Facing {_COMPASS[view.direction]}. Carrying {carried}. In front: {in_front}."]
    objects = (place for place, name in things.items() if name not in TERRAIN)
    lines += [f"{things[place]} {_span(place, place)}" for place in sorted(objects, key=_nearness)]
    for terrain in TERRAIN:
        lines += _stretches(terrain, tuple([place for place, name in things.items() if name == terrain]))
    return "\n".join(lines)


def _nearness(place: Place) -> tuple[int, Place]:
    return abs(place[0]) + abs(place[1]), place


@lru_cache(maxsize=2**14)
def _stretches(terrain: str, cells: tuple[Place, ...]) -> list[str]:
    return [f"{terrain} {_span(start, end)}" for start, end in _rectangles(cells)]


def _rectangles(cells: Iterable[Place]) -> Iterator[tuple[Place, Place]]:
    """Cover the cells with rectangles, from the far left: a room's walls take two or three."""
    remaining = set(cells)
    for far, left in sorted(remaining, key=lambda place: (-place[0], place[1])):
        if (far, left) not in remaining:
            continue
        near = far
        right = left
        while (far, right + 1) in remaining:
            right += 1
        while all((near - 1, side) in remaining for side in range(left, right + 1)):
            near -= 1
        remaining.difference_update(product(range(near, far + 1), range(left, right + 1)))
        yield (near, left), (far, right)


@lru_cache(maxsize=4096)
def _span(start: Place, end: Place) -> str:
    """Word a cell ("2 ahead, 1 left") or a stretch ("0 to 4 ahead, 2 right"; "3 ahead, 2 left to 3 right")."""
    ahead = _depth(end[0])
    if start[0] != end[0]:
        ahead = f"{_depth(start[0]) if start[0] < 0 else start[0]} to {ahead}"
    if start[1] != end[1]:
        return f"{ahead}, {_side(start[1])} to {_side(end[1])}"
    return f"{ahead}, {_side(start[1])}" if start[1] else ahead


def _depth(ahead: int) -> str:
    return f"{ahead} ahead" if ahead >= 0 else f"{-ahead} behind"


def _side(right: int) -> str:
    return f"{abs(right)} {'right' if right > 0 else 'left'}" if right else "center"
