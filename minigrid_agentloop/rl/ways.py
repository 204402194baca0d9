"""Shortest ways through the states that a group has visited. The server's state hashes make the graph."""

from collections import defaultdict, deque
from collections.abc import Callable
from itertools import pairwise

from minigrid_agentloop.episode.types import Episode, Turn

# Plays each draft's replies on the server, and returns what really happened.
Replay = Callable[[list[Episode]], list[Episode]]


class Ways:
    """A way may join turns of several episodes. It is only a claim, since a hash may omit what decides the future."""

    def __init__(self, group: list[Episode]) -> None:
        exits = defaultdict(list)
        for episode in group:
            for turn, following in pairwise(episode.turns):
                exits[turn.state].append((turn, following.state))

        start = group[0].turns[0].state
        self._arrivals: dict[str | None, Turn | None] = {start: None}
        queue = deque([start])
        while queue:
            for turn, state in exits[queue.popleft()]:
                if state not in self._arrivals:
                    self._arrivals[state] = turn
                    queue.append(state)

    def ending_with(self, last: Turn) -> list[Turn]:
        """The fewest turns from the start to the state in which `last` began, and then `last`."""
        way = [last]
        while arrival := self._arrivals.get(way[-1].state):
            way.append(arrival)
        return way[::-1]
