"""What a command achieved beside its reward, for methods that learn from failed episodes."""

from typing import Any

from minigrid_agentloop.server.missions import fulfilled
from minigrid_agentloop.server.view import View, seen_cells


class Events:
    def __init__(self, env: Any, view: View) -> None:
        self._env = env
        self._things = [f"{thing.color} {thing.type}" for thing in env.grid.grid if thing and thing.type != "wall"]
        self._known: set[object] = set(seen_cells(env, view))
        self._reported = len(self._known)
        self._held = env.carrying
        self._fulfilled: list[str] = []

    def note(self, command: str, view: View) -> None:
        """Call it after each move. A skill makes many."""
        env = self._env
        self._known.update(seen_cells(env, view))
        if view.carried:
            self._known.add(view.carried)
        if hasattr(env, "instrs"):
            self._fulfilled = fulfilled(env, command, self._held, self._things)
        self._held = env.carrying

    def report(self) -> dict[str, Any]:
        """The discoveries since the last report, and the missions that the last move since then fulfilled."""
        events = {"discoveries": len(self._known) - self._reported, "fulfilled": self._fulfilled}
        self._reported = len(self._known)
        self._fulfilled = []
        return events
