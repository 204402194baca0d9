"""The observation for skills: what has been done, and a line for each seen thing with the skills that it allows."""

from collections import defaultdict
from collections.abc import Iterable

from minigrid.core.world_object import WorldObj

from minigrid_agentloop.server.skills.controller import Skill
from minigrid_agentloop.server.skills.seen_map import Cell, SeenMap
from minigrid_agentloop.server.view import door_state

RECALLED_SKILLS = 10
_SIDES = ("in front of you", "on your right", "behind you", "on your left")  # clockwise, as HEADINGS are


def describe(seen: SeenMap, legal: Iterable[Skill], mission: str, done: list[str]) -> str:
    verbs: dict[WorldObj | None, list[str]] = defaultdict(list)
    for skill in legal:
        verbs[skill.thing].append(skill.verb)
    others = verbs.pop(None, [])
    on_the_floor = set(seen.cells.values())
    things = [thing for thing in (verbs | seen.names) if thing and thing in on_the_floor]
    first_room = seen.first_room() if any(side in mission for side in _SIDES) else set()

    lines = [f"Done so far: {', '.join(done[-RECALLED_SKILLS:])}"] if done else []
    if seen.carried:
        lines.append(f"You carry: {_label(seen.carried, seen, mission, first_room)}")
    for thing in things:
        lines.append(f"- {_label(thing, seen, mission, first_room)}: {', '.join(verbs[thing]) or 'no known way'}")
    if others:
        lines.append(f"Other skills: {', '.join(others)}")
    return "\n".join(lines)


def _label(thing: WorldObj, seen: SeenMap, mission: str, first_room: set[Cell]) -> str:
    """A mission's "on your left" means in the first room, as seen from the first pose, so that is what is recalled."""
    notes = []
    if thing.type == "door":
        notes.append(door_state(thing))
    place = seen.first_places[thing]
    for turns, side in enumerate(_SIDES):
        if side in mission and place in first_room and seen.is_beyond_start(place, turns):
            notes.append(side)
    return f"{seen.names[thing]} ({', '.join(notes)})" if notes else seen.names[thing]
