"""The five BabyAI tasks of the BALROG benchmark, and its wording of a view. Seeds give BALROG's own layouts."""

from typing import Any

import gymnasium
from minigrid.core.roomgrid import RoomGrid
from minigrid.core.world_object import WorldObj
from minigrid.envs.babyai.core.levelgen import LevelGen
from minigrid.envs.babyai.core.roomgrid_level import RejectSampling
from minigrid.envs.babyai.core.verifier import (
    AfterInstr,
    BeforeInstr,
    GoToInstr,
    Instr,
    ObjDesc,
    OpenInstr,
    PickupInstr,
    PutNextInstr,
)

from minigrid_agentloop.server.view import Place, View

TASKS = ("goto", "pickup", "open", "putnext", "pick_up_seq_go_to")
_DOOR_COLORS = ("yellow", "green", "blue", "purple")
_NEVER_IN_A_MISSION = ("yellow box", "red key", "red door", "green ball", "grey door")
_RAYS = [[(far * ahead, far * right) for far in range(1, 7)] for ahead, right in ((1, 0), (0, -1), (0, 1))]


class BalrogLevel(LevelGen):
    """Every random draw is made in BALROG's order."""

    def __init__(self, task: str, **options: Any) -> None:
        self._task = task
        columns = 2 if task == "open" else 1
        off = {"locations": False, "unblocking": False, "implicit_unlock": False}
        super().__init__(num_rows=1, num_cols=columns, num_dists=0, **off, **options)

    def _gen_grid(self, width: int, height: int) -> None:
        RoomGrid._gen_grid(self, width, height)  # BALROG builds the rooms once more than it has tries
        super()._gen_grid(width, height)

    def gen_mission(self) -> None:
        self.instrs = self._locked_door() if self._task == "open" else self._loose_objects()
        self.check_objs_reachable()
        if any(name in self.instrs.surface(self) for name in _NEVER_IN_A_MISSION):
            raise RejectSampling("the mission names an object that BALROG leaves out")

    def _locked_door(self) -> Instr:
        color = self._rand_elem(_DOOR_COLORS)
        while True:
            column = self._rand_int(0, self.num_cols)
            row = self._rand_int(0, 1)
            side = self._rand_int(0, 4)
            locked_room = self.get_room(column, row)
            if locked_room.neighbors[side] is not None:
                break
        self.add_door(column, row, side, color, locked=True)
        while (key_room := (self._rand_int(0, self.num_cols), self._rand_int(0, 1))) == (column, row):
            pass
        self.add_object(*key_room, "key", color)
        self.connect_all()
        while self.room_from_pos(*self.place_agent()) is locked_room:
            pass
        return OpenInstr(ObjDesc("door", self._rand_elem([None, color])))

    def _loose_objects(self) -> Instr:
        self.place_agent()
        objects = self.add_distractors(num_distractors=1 if self._task in ("goto", "pickup") else 2, all_unique=False)
        first = self._rand_elem(objects)
        if len(objects) == 1:
            return (GoToInstr if self._task == "goto" else PickupInstr)(_described(first))
        twins = objects[0].encode() == objects[1].encode()
        while (second := self._rand_elem(objects)) is first and not twins:
            pass
        if self._task == "putnext":
            return PutNextInstr(_described(first), _described(second))
        pick_up = PickupInstr(_described(first))
        go_to = GoToInstr(_described(second))
        return AfterInstr(go_to, pick_up) if self._rand_int(0, 2) else BeforeInstr(pick_up, go_to)


def register() -> None:
    for task in TASKS:
        gymnasium.register(f"BALROG-{task}-v0", entry_point=f"{__name__}:BalrogLevel", kwargs={"task": task})


def describe(view: View) -> str:
    things = view.things
    lines = [f"You carry a {view.carried}"] if view.carried else []
    for ray in _RAYS:
        first = next((place for place in ray if place in things), None)
        if first and things[first] == "wall":
            lines.append(f"a wall {_way_to(first)}")
    objects = (place for place, name in things.items() if name != "wall")
    for place in sorted(objects, key=lambda place: (place[1], -place[0])):
        lines.append(f"a {things[place]} {_way_to(place)}")  # BALROG writes "a open door" too
    return "\n".join(lines)


def _described(thing: WorldObj) -> ObjDesc:
    return ObjDesc(thing.type, thing.color)


def _way_to(place: Place) -> str:
    ahead, right = place
    legs = ((abs(right), "right" if right > 0 else "left"), (ahead, "forward"))
    return " and ".join(f"{_steps(count)} {direction}" for count, direction in legs if count)


def _steps(count: int) -> str:
    return f"{count} steps" if count > 1 else f"{count} step"
