"""The grid as a map of two characters for each cell, under a legend of those that are on it."""

from minigrid.minigrid_env import MiniGridEnv

from minigrid_agentloop.server.view import View, name_of, pose_of

_UNSEEN = "unseen"
_EMPTY = "empty"
_YOU = "you"
_FIXED = {_UNSEEN: "??", _EMPTY: "..", "wall": "##", "lava": "~~"}
_ARROWS = (">>", "vv", "<<", "^^")  # by minigrid's direction
_KINDS = {"ball": "O", "box": "B", "key": "K", "goal": "G", "floor": "F", "closed": "D", "locked": "L", "open": "U"}


def draw_map(env: MiniGridEnv, view: View, whole_map: bool) -> str:
    """The whole map has north at the top. In the agent's own view, it stands at the bottom and faces up."""
    rows = _whole_map(env) if whole_map else _own_view(view, env.agent_view_size)
    symbols = {_YOU: _ARROWS[view.direction if whole_map else 3]}
    for name in sorted({name for row in rows for name in row} - {_YOU}):
        symbols[name] = _FIXED.get(name) or _symbol(name)
    legend = ", ".join(f"{symbol} {name}" for name, symbol in symbols.items())
    lines = [" ".join(symbols[name] for name in row) for row in rows]
    return "\n".join([f"Carrying {view.carried or 'nothing'}. Legend: {legend}", *lines])


def _own_view(view: View, size: int) -> list[list[str]]:
    rows = [[_UNSEEN] * size for _ in range(size)]
    for ahead, visible in enumerate(view.seen):
        for column in range(size):
            if visible >> column & 1:
                rows[-1 - ahead][column] = view.things.get((ahead, column - size // 2), _EMPTY)
    rows[-1][size // 2] = _YOU
    return rows


def _whole_map(env: MiniGridEnv) -> list[list[str]]:
    names = [name_of(thing) if thing else _EMPTY for thing in env.grid.grid]
    x, y, _ = pose_of(env)
    names[y * env.width + x] = _YOU
    return [names[start : start + env.width] for start in range(0, len(names), env.width)]


def _symbol(name: str) -> str:
    """A capital for the kind of thing, or for a door's state, and a small letter for its color."""
    *state, color, kind = name.split()
    return _KINDS.get(state[0] if state else kind, "X") + ("e" if color == "grey" else color[0])
