"""What a mission asks for next. BabyAI's is read from its clauses, and a classic level's from its words."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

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
from minigrid.minigrid_env import MiniGridEnv

from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.server.skills.controller import Skill
from minigrid_agentloop.server.skills.seen_map import SeenMap, is_locked, is_shut

Whereabouts = Literal["anywhere", "behind the start", "beyond a gap"]
_VERBS = {GoToInstr: "go to", PickupInstr: "pick up", OpenInstr: "open"}


@dataclass(frozen=True)
class Clause:
    verb: str
    targets: Sequence[WorldObj]
    loads: Sequence[WorldObj] = ()  # for `put next to`, what may be put
    leads: Sequence[WorldObj] = ()  # keys to take and doors to open before exploring, while no target is within reach
    untouchable: Sequence[WorldObj] = ()  # what must not be opened or moved on the way
    whereabouts: Whereabouts = "anywhere"  # of what is sought


class Mission(Protocol):
    def next_clause(self, seen: SeenMap) -> Clause | None: ...

    def note(self, skill: Skill, carried_before: WorldObj | None) -> None:
        """Learn of a skill that was used to its end."""


def read_mission(env: MiniGridEnv, level: str) -> Mission:
    if hasattr(env, "instrs"):
        return BabyAIMission(env.instrs)
    for pattern, reading in _READINGS.items():
        if match := re.fullmatch(pattern, env.mission):
            return ClassicMission(reading, match.groups())
    if not env.mission:
        raise ConfigError(f"The bot cannot play {level}: it has no mission.")
    raise ConfigError(
        f"The bot cannot play {level}: it knows the missions of BabyAI and MiniGrid, and "
        f"{one_line(env.mission, 100)!r} is none of them."
    )


class BabyAIMission:
    """It counts a clause as done by the skills that were used, as the model must. The level's verifier knows more."""

    def __init__(self, instructions: Instr) -> None:
        self._clauses = _clauses_of(instructions)

    def next_clause(self, seen: SeenMap) -> Clause | None:
        return self._clauses[0] if self._clauses else None

    def note(self, skill: Skill, carried_before: WorldObj | None) -> None:
        if self._clauses:
            clause = self._clauses[0]
            has_load = not clause.loads or carried_before in clause.loads
            if skill.verb == clause.verb and skill.thing in clause.targets and has_load:
                self._clauses.pop(0)


def _clauses_of(mission: Instr) -> list[Clause]:
    if isinstance(mission, SeqInstr):
        first = _clauses_of(mission.instr_a)
        second = _clauses_of(mission.instr_b)
        return second + first if isinstance(mission, AfterInstr) else first + second
    if isinstance(mission, PutNextInstr):
        return [Clause("put next to", mission.desc_fixed.obj_set, mission.desc_move.obj_set)]
    return [Clause(_VERBS[type(mission)], mission.desc.obj_set)]


@dataclass(frozen=True)
class ClassicMission:
    """Its next clause follows from the map alone, so it holds whatever was done before."""

    reading: Callable[..., Clause]
    words: tuple[str, ...]

    def next_clause(self, seen: SeenMap) -> Clause:
        return self.reading(seen, *self.words)

    def note(self, skill: Skill, carried_before: WorldObj | None) -> None:
        pass


def _reach_the_goal(seen: SeenMap) -> Clause:
    return Clause("go to", _called(seen, "goal"), leads=_doors_to_try(seen))


def _cross(seen: SeenMap) -> Clause:
    return Clause("go to", _called(seen, "goal"), whereabouts="beyond a gap")


def _use_the_key(seen: SeenMap, key_room: str = "") -> Clause:
    """The key is taken on sight. Where the mission names its room, the other rooms stay shut."""
    doors = _called(seen, "door")
    keys = _called(seen, "key")
    is_unlocked = any(door.color == key.color and not is_locked(door) for door in doors for key in keys)
    leads = _doors_to_try(seen)
    if not seen.carried and not is_unlocked:
        leads = keys + leads
    named = [key_room, *(key.color for key in keys)]
    others = [door for door in doors if key_room and door.color not in named]
    return Clause("go to", _called(seen, "goal"), leads=leads, untouchable=others)


def _pick_up(seen: SeenMap, name: str) -> Clause:
    return Clause("pick up", _called(seen, name), leads=_doors_to_try(seen))


def _fetch(seen: SeenMap, name: str) -> Clause:
    return Clause("pick up", _called(seen, name), untouchable=list(seen.names))


def _go_to(seen: SeenMap, name: str) -> Clause:
    return Clause("go to", _called(seen, name), untouchable=list(seen.names))


def _put_near(seen: SeenMap, load: str, target: str) -> Clause:
    return Clause("put next to", _called(seen, target), _called(seen, load), untouchable=list(seen.names))


def _open(seen: SeenMap, name: str) -> Clause:
    return Clause("open", _called(seen, name))


def _open_in_order(seen: SeenMap, first: str, second: str) -> Clause:
    if all(map(is_shut, _called(seen, first))):
        return Clause("open", _called(seen, first), untouchable=_called(seen, second))
    return Clause("open", _called(seen, second))


def _match_the_cue(seen: SeenMap) -> Clause:
    """The cue is in the first room, and the two things to choose from lie beyond the start."""
    cues = [thing for thing, cell in seen.first_places.items() if not seen.is_beyond_start(cell)]
    if not cues:
        return Clause("go to", [], untouchable=list(seen.names), whereabouts="behind the start")
    matches = [thing for thing in _called(seen, cues[0].type) if thing not in cues]
    return Clause("go to", matches, untouchable=list(seen.names))


def _called(seen: SeenMap, name: str) -> list[WorldObj]:
    return [thing for thing in seen.names if name in (thing.type, f"{thing.color} {thing.type}")]


def _doors_to_try(seen: SeenMap) -> list[WorldObj]:
    """Locked doors, and shut ones with something unseen beside them."""
    doors = [door for door in _called(seen, "door") if is_shut(door)]
    return [door for door in doors if is_locked(door) or seen.borders_unseen(seen.first_places[door])]


_READINGS: dict[str, Callable[..., Clause]] = {
    r"get the \w+ key from the (\w+) room, unlock the \w+ door and go to the goal": _use_the_key,
    r"use the key to open the door and then get to the goal": _use_the_key,
    r"(?:avoid the lava|find the opening) and get to the green goal square": _cross,
    r"(?:.* )?(?:get to|go to|reach) the (?:green )?goal(?: square)?": _reach_the_goal,
    r"pick up the (\w+ \w+)": _pick_up,
    r"(?:go |you must )?(?:get|fetch) a (\w+ \w+)": _fetch,
    r"go to the (\w+ \w+)": _go_to,
    r"put the (\w+ \w+) near the (\w+ \w+)": _put_near,
    r"open the (door|box)(?: with the key)?": _open,
    r"open the (\w+ door) then the (\w+ door)": _open_in_order,
    r"go to the matching object at the end of the hallway": _match_the_cue,
}
