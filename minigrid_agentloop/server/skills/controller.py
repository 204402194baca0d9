"""Each skill is a generator of ordinary moves. Whoever makes a move updates the map before asking for the next."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from minigrid.core.world_object import WorldObj

from minigrid_agentloop.episode.actions import FORWARD
from minigrid_agentloop.server.skills.seen_map import (
    CLEARING,
    WALKING,
    Cell,
    Pose,
    Route,
    SeenMap,
    Tolls,
    ahead_of,
    is_locked,
    is_shut,
)

Moves = Iterator[str]


class Skill(NamedTuple):
    verb: str
    thing: WorldObj | None = None


class SkillFailed(Exception):
    """Its message tells the model why."""


class Controller:
    def __init__(self, seen: SeenMap) -> None:
        self._map = seen

    def legal_skills(self) -> dict[str, Skill]:
        """By name, with the nearest thing's first. A thing to which no way is known has none."""
        seen = self._map
        skills = {}
        can_explore = False
        for pose, _, _ in seen.reachable(CLEARING):
            can_explore = can_explore or seen.faces_unseen(pose)
            thing = seen.faced(pose)
            if thing in seen.names:
                for verb in self._verbs_for(thing):
                    skills[f"{verb} {seen.names[thing]}"] = Skill(verb, thing)
        if seen.carried:
            skills["drop"] = Skill("drop")
        if can_explore or not skills:
            skills["explore"] = Skill("explore")
        return skills

    def moves_of(self, skill: Skill) -> Moves:
        if skill.thing is None:
            return self._explore() if skill.verb == "explore" else self._drop()
        by_verb = {"go to": self._go_to, "pick up": self._pick_up, "open": self._open, "put next to": self._put_next_to}
        return by_verb[skill.verb](skill.thing)

    def _verbs_for(self, thing: WorldObj) -> Iterator[str]:
        yield "go to"
        if thing.can_pickup() and not self._map.carried:
            yield "pick up"
        if thing.type in ("door", "box"):
            yield "open"
        if self._map.carried:
            yield "put next to"

    def _explore(self) -> Moves:
        """Walk towards the nearest unseen cell, until a new thing comes into view or no such cell is left."""
        seen = self._map
        start = self._map.pose
        known_things = len(self._map.names)
        while len(seen.names) == known_things:
            route = seen.route_to_unseen()
            if not route:
                if seen.pose == start:
                    raise SkillFailed("you have seen all that you can reach")
                return
            yield from self._follow(route)

    def _go_to(self, thing: WorldObj) -> Moves:
        was_there = self._map.faced(self._map.pose) is thing
        yield from self._face(thing)
        if thing.type == "goal":
            yield FORWARD
        elif was_there:
            yield "done"  # a level judges only after a move

    def _pick_up(self, thing: WorldObj, tolls: Tolls = CLEARING) -> Moves:
        yield from self._face(thing, tolls)
        yield "pickup"

    def _open(self, thing: WorldObj) -> Moves:
        carried = self._map.carried
        if is_locked(thing) and not (carried and carried.type == "key" and carried.color == thing.color):
            raise SkillFailed(f"it is locked, and you carry no {thing.color} key")
        yield from self._face(thing)
        if thing.type == "door" and thing.is_open:
            yield "toggle"  # a mission counts the act of opening
        yield "toggle"

    def _put_next_to(self, thing: WorldObj) -> Moves:
        def faces_a_place(pose: Pose) -> bool:
            return self._map.is_free(ahead_of(pose)) and thing in self._map.beside(ahead_of(pose))

        yield from self._walk(faces_a_place, CLEARING, "you can reach no free cell next to it")
        yield "drop"

    def _drop(self, keep_free: Collection[Cell] = ()) -> Moves:
        def faces_a_place(pose: Pose) -> bool:
            return self._map.is_free(ahead_of(pose)) and ahead_of(pose) not in keep_free

        def faces_a_good_place(pose: Pose) -> bool:
            return faces_a_place(pose) and self._map.is_out_of_the_way(ahead_of(pose))

        try:
            yield from self._walk(faces_a_good_place, WALKING, "there is no good place")
        except SkillFailed:  # perhaps only on the way there, where a door beside it comes into view
            yield from self._walk(faces_a_place, WALKING, "there is no free cell")
        yield "drop"

    def _face(self, thing: WorldObj, tolls: Tolls = CLEARING) -> Moves:
        yield from self._walk(lambda pose: self._map.faced(pose) is thing, tolls, "you know no way there")

    def _walk(self, has_arrived: Callable[[Pose], bool], tolls: Tolls, why_not: str) -> Moves:
        while not has_arrived(self._map.pose):
            route = self._map.route_to(has_arrived, tolls)
            if route is None:
                raise SkillFailed(why_not)
            yield from self._follow(route)

    def _follow(self, route: Route) -> Moves:
        """Stop when more has been seen or something has been moved, since another route may then be better."""
        seen = self._map
        known_cells = len(self._map.cells)
        for pose in route:
            turn = (pose[2] - seen.pose[2]) % 4
            obstacle = seen.faced(seen.pose)
            if turn:
                yield "turn right" if turn == 1 else "turn left"
            elif obstacle and obstacle.can_pickup():
                yield from self._move_aside(obstacle, keep_free={each[:2] for each in route})
                return
            else:
                if is_shut(obstacle):
                    yield "toggle"
                yield FORWARD
            if len(seen.cells) > known_cells:
                return

    def _move_aside(self, obstacle: WorldObj, keep_free: set[Cell]) -> Moves:
        carried = self._map.carried
        if carried:
            yield from self._drop(keep_free)
        yield from self._pick_up(obstacle, WALKING)
        yield from self._drop(keep_free)
        if carried:
            yield from self._pick_up(carried, WALKING)
