"""The expert for classic levels, move by move: the skills' teacher chooses a skill, and their controller makes it.

It keeps to a skill while the agent follows and sees nothing new. Otherwise it chooses again, from the map alone, so it
advises from any state.
"""

from minigrid.minigrid_env import MiniGridEnv

from minigrid_agentloop.episode.actions import COMMANDS, FORWARD
from minigrid_agentloop.server.expert_map import ExpertMap
from minigrid_agentloop.server.skills.controller import Controller, Moves, SkillFailed
from minigrid_agentloop.server.skills.missions import read_mission
from minigrid_agentloop.server.skills.seen_map import Pose, ahead_of
from minigrid_agentloop.server.skills.teacher import Teacher
from minigrid_agentloop.server.view import View, look

_TURNS = {"turn left": -1, "turn right": 1}


class Expert:
    def __init__(self, env: MiniGridEnv, level: str) -> None:
        self._env = env
        self._mission = read_mission(env, level)
        self._map = ExpertMap(env, look(env))
        self._controller = Controller(self._map)
        self._moves: Moves = iter(())
        self._reason = ""
        self._expected: tuple[int, Pose, int] | None = None  # the action, the pose after it, and the cells known

    def advise(self, last_action: int | None, view: View) -> tuple[str, str] | tuple[None, None]:
        """Return a command and its reason, or nothing where no way to win is known."""
        seen = self._map
        seen.update(self._env, view)
        is_on_plan = self._expected == (last_action, seen.pose, len(seen.cells)) and not seen.things_move
        self._expected = None
        move = self._next_move() if is_on_plan else None
        if move is None:
            self._choose_a_skill()
            move = self._next_move()
        if move is None:
            return None, None
        self._expected = COMMANDS.index(move), _pose_after(seen.pose, move), len(seen.cells)
        return move, self._reason

    def _next_move(self) -> str | None:
        try:
            move = next(self._moves, None)
        except SkillFailed:
            return None
        if move == "pickup" and self._map.things_move:
            self._reason = "I must wait for the way to clear."
            return "turn right"
        return move

    def _choose_a_skill(self) -> None:
        seen = self._map
        self._moves = iter(())
        clause = self._mission.next_clause(seen)
        if clause is None:
            return
        seen.untouchable = clause.untouchable
        seen.whereabouts = clause.whereabouts
        advice = Teacher(seen, *seen.within_reach()).advise(clause)
        if advice:
            skill, self._reason = advice
            self._moves = self._controller.moves_of(skill)


def _pose_after(pose: Pose, move: str) -> Pose:
    x, y, direction = pose
    if move == FORWARD:
        x, y = ahead_of(pose)
    return x, y, (direction + _TURNS.get(move, 0)) % 4
