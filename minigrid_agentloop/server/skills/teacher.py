"""The bot for skills. It follows the mission clause by clause, and chooses only among things that have been seen."""

from collections.abc import Callable
from dataclasses import dataclass

from minigrid.core.world_object import WorldObj
from minigrid.envs.babyai.core.verifier import (
    AfterInstr,
    GoToInstr,
    Instr,
    OpenInstr,
    PickupInstr,
    PutNextInstr,
    SeqInstr,
)

from minigrid_agentloop.server.skills.controller import Skill
from minigrid_agentloop.server.skills.seen_map import SeenMap, is_locked

Advice = tuple[Skill, str]  # and its reason
_VERBS = {GoToInstr: "go to", PickupInstr: "pick up", OpenInstr: "open"}


@dataclass(frozen=True)
class Clause:
    verb: str
    targets: list[WorldObj]
    loads: list[WorldObj]  # for `put next to`, what may be put


def clauses_of(mission: Instr) -> list[Clause]:
    if isinstance(mission, SeqInstr):
        first = clauses_of(mission.instr_a)
        second = clauses_of(mission.instr_b)
        return second + first if isinstance(mission, AfterInstr) else first + second
    if isinstance(mission, PutNextInstr):
        return [Clause("put next to", mission.desc_fixed.obj_set, mission.desc_move.obj_set)]
    return [Clause(_VERBS[type(mission)], mission.desc.obj_set, [])]


class Teacher:
    """It counts a clause as done by the skills that were used, as the model must. The level's verifier knows more."""

    def __init__(self, mission: Instr, seen: SeenMap) -> None:
        self._clauses = clauses_of(mission)
        self._map = seen
        self._legal: list[Skill] = []

    def note(self, skill: Skill, carried_before: WorldObj | None) -> None:
        if self._clauses:
            clause = self._clauses[0]
            has_load = not clause.loads or carried_before in clause.loads
            if skill.verb == clause.verb and skill.thing in clause.targets and has_load:
                self._clauses.pop(0)

    def advise(self, legal: list[Skill]) -> Advice | None:
        self._legal = legal
        return (self._pursue(self._clauses[0]) or self._search()) if self._clauses else None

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
        if clause.loads and carried not in clause.loads:
            loads = self._within_reach(lambda thing: thing in clause.loads and [thing] != targets)
            return self._take(loads[0], f"I must move the {self._map.names[loads[0]]}.") if loads else None
        return Skill(clause.verb, target), reason

    def _search(self) -> Advice | None:
        if Skill("explore") in self._legal:
            return Skill("explore"), "I have not found what I need."
        for door in self._within_reach(is_locked):
            advice = self._unlock(door)
            if advice:
                return advice
        boxes = self._within_reach(lambda thing: thing.type == "box")
        return (Skill("open", boxes[0]), "A key may be in it.") if boxes else None

    def _unlock(self, door: WorldObj) -> Advice | None:
        def fits(thing: WorldObj | None) -> bool:
            return thing is not None and (thing.type, thing.color) == ("key", door.color)

        if fits(self._map.carried):
            return Skill("open", door), "I have its key."
        keys = self._within_reach(fits)
        return self._take(keys[0], f"The {self._map.names[door]} is locked.") if keys else None

    def _take(self, thing: WorldObj, reason: str) -> Advice:
        if self._map.carried:
            return Skill("drop"), "I need my hands free."
        return Skill("pick up", thing), reason

    def _within_reach(self, is_wanted: Callable[[WorldObj], bool]) -> list[WorldObj]:
        return [thing for verb, thing in self._legal if verb == "go to" and thing and is_wanted(thing)]
