"""The bot for skills. It follows the mission clause by clause, and chooses only among things that have been seen."""

from collections.abc import Callable

from minigrid.core.world_object import WorldObj

from minigrid_agentloop.server.skills.controller import Skill
from minigrid_agentloop.server.skills.missions import Clause
from minigrid_agentloop.server.skills.seen_map import SeenMap, is_locked

Advice = tuple[Skill, str]  # and its reason


class Teacher:
    """It advises in one state. `things` are those to which a way is known, the nearest first."""

    def __init__(self, seen: SeenMap, things: list[WorldObj], can_explore: bool) -> None:
        self._map = seen
        self._things = things
        self._can_explore = can_explore

    def advise(self, clause: Clause) -> Advice | None:
        return self._pursue(clause) or self._follow_a_lead(clause) or self._search(clause)

    def _pursue(self, clause: Clause) -> Advice | None:
        targets = self._within_reach(lambda thing: thing in clause.targets)
        carried = self._map.carried
        if not targets and carried in clause.targets:
            return Skill("drop"), "I must put it down first."
        if not targets:
            return None
        target = next((thing for thing in targets if not is_locked(thing)), targets[0])
        reason = f"The mission asks for the {self._map.names[target]}."
        if clause.verb == "pick up":
            return self._take(target, reason)
        if clause.verb == "open" and is_locked(target):
            return self._unlock(target)
        if clause.verb == "put next to" and carried not in clause.loads:
            loads = self._within_reach(lambda thing: thing in clause.loads and [thing] != targets)
            return self._take(loads[0], f"I must move the {self._map.names[loads[0]]}.") if loads else None
        return Skill(clause.verb, target), reason

    def _follow_a_lead(self, clause: Clause) -> Advice | None:
        leads = self._within_reach(lambda thing: thing in clause.leads and thing not in clause.untouchable)
        # The key in hand comes first. Else two keys could be swapped for ever, as each door in turn is the nearer.
        leads.sort(key=lambda thing: not (is_locked(thing) and _fits(self._map.carried, thing)))
        for thing in leads:
            if thing.can_pickup():
                return self._take(thing, f"I will need the {self._map.names[thing]}.")
            if not is_locked(thing):
                return Skill("open", thing), f"I have not looked behind the {self._map.names[thing]}."
            if advice := self._unlock(thing):
                return advice
        return None

    def _search(self, clause: Clause) -> Advice | None:
        if self._can_explore:
            return Skill("explore"), "I have not found what I need."
        for door in self._within_reach(is_locked):
            advice = self._unlock(door)
            if advice:
                return advice
        boxes = self._within_reach(lambda thing: thing.type == "box" and thing not in clause.untouchable)
        if boxes:
            return Skill("open", boxes[0]), "A key may be in it."
        if self._map.carried and self._map.carried.type == "box" and self._map.carried not in clause.loads:
            return Skill("drop"), "A key may be in it."
        return None

    def _unlock(self, door: WorldObj) -> Advice | None:
        if _fits(self._map.carried, door):
            return Skill("open", door), "I have its key."
        keys = self._within_reach(lambda thing: _fits(thing, door))
        return self._take(keys[0], f"The {self._map.names[door]} is locked.") if keys else None

    def _take(self, thing: WorldObj, reason: str) -> Advice:
        if self._map.carried:
            return Skill("drop"), "I need my hands free."
        return Skill("pick up", thing), reason

    def _within_reach(self, is_wanted: Callable[[WorldObj], bool]) -> list[WorldObj]:
        return [thing for thing in self._things if is_wanted(thing)]


def _fits(thing: WorldObj | None, door: WorldObj) -> bool:
    return thing is not None and thing.type == "key" and thing.color == door.color
