"""BabyAI's missions of one clause, which name things by colour and type: those that a move fulfils, and setting one."""

import re
from typing import Any

from minigrid.core.world_object import WorldObj
from minigrid.envs.babyai.core.roomgrid_level import RejectSampling
from minigrid.envs.babyai.core.verifier import GoToInstr, ObjDesc, OpenInstr, PickupInstr, PutNextInstr

from minigrid_agentloop.errors import ConfigError, EpisodeError, one_line
from minigrid_agentloop.server.view import HEADINGS

_PORTABLE = ("ball", "box", "key")
_THING = "(?:the|a) (red|green|blue|purple|yellow|grey) "
_CLAUSES = {
    GoToInstr: f"go to {_THING}(ball|box|key|door)",
    PickupInstr: f"pick up {_THING}(ball|box|key)",
    OpenInstr: f"open {_THING}(door)",
    PutNextInstr: f"put {_THING}(ball|box|key) next to {_THING}(ball|box|key|door)",
}


def set_mission(env: Any, mission: str) -> None:
    """Replace the mission of a level that has just been reset. Its step cap stays."""
    if not hasattr(env, "instrs"):
        raise ConfigError("Only a BabyAI level can be given another mission.")
    instruction = _parse(mission)
    try:
        env.validate_instrs(instruction)
        env.mission = env.surface = instruction.surface(env)
    except (RejectSampling, AssertionError):
        raise EpisodeError(f"The level would not give the mission `{mission}` on this layout.") from None
    env.instrs = instruction
    instruction.reset_verifier(env)


def _parse(mission: str) -> Any:
    for kind, pattern in _CLAUSES.items():
        if match := re.fullmatch(pattern, str(mission)):
            words = match.groups()
            return kind(*(ObjDesc(type, color) for color, type in zip(words[::2], words[1::2], strict=True)))
    raise ConfigError(f"{one_line(mission, 100)!r} is no mission of one clause, such as `go to the red ball`.")


def fulfilled(env: Any, command: str, held_before: WorldObj | None, things: list[str]) -> list[str]:
    """`things` names each that the level began with, which decides between `the` and `a`."""

    def phrase(thing: WorldObj) -> str:
        name = f"{thing.color} {thing.type}"
        return f"{'the' if things.count(name) == 1 else 'a'} {name}"

    if env.carrying and not held_before:
        return [f"pick up {phrase(env.carrying)}"]
    x, y = env.front_pos
    front = env.grid.get(x, y)
    if not _can_be_named(front):
        return []
    if front is held_before:
        neighbours = [env.grid.get(x + dx, y + dy) for dx, dy in HEADINGS if _is_inside(env, x + dx, y + dy)]
        return [f"put {phrase(front)} next to {phrase(other)}" for other in neighbours if _can_be_named(other)]
    if command == "toggle" and front.type == "door" and front.is_open:
        return [f"open {phrase(front)}"]
    return [f"go to {phrase(front)}"]


def _can_be_named(thing: WorldObj | None) -> bool:
    return thing is not None and thing.type in (*_PORTABLE, "door")


def _is_inside(env: Any, x: int, y: int) -> bool:
    return 0 <= x < env.width and 0 <= y < env.height
