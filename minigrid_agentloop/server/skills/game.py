"""One episode whose actions are skills. The level sees only ordinary moves, so its rules, cap and reward hold."""

from typing import Any

from minigrid.envs import DynamicObstaclesEnv, GoToDoorEnv, GoToObjectEnv, MemoryEnv
from minigrid.minigrid_env import MiniGridEnv

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.server.game import GridGame
from minigrid_agentloop.server.skills.controller import Controller, SkillFailed
from minigrid_agentloop.server.skills.missions import read_mission
from minigrid_agentloop.server.skills.seen_map import SeenMap
from minigrid_agentloop.server.skills.teacher import Teacher
from minigrid_agentloop.server.skills.text import describe

_UNSUITED = {
    DynamicObstaclesEnv: "its obstacles move",
    GoToDoorEnv: "it is won by saying `done`",
    GoToObjectEnv: "it is won by saying `done`",
    MemoryEnv: "it is won by standing on a certain cell",
}
_REFUSAL = "{} has no skills, since {}. Set minigrid.env.actions=primitive."


def check_level(level: str) -> None:
    if level.startswith("XLand"):
        raise ConfigError(_REFUSAL.format(level, "its rules are unknown to the controller"))


def why_no_skills(env: MiniGridEnv) -> str | None:
    return next((reason for family, reason in _UNSUITED.items() if isinstance(env, family)), None)


class SkillGame(GridGame):
    def __init__(
        self,
        level: str,
        seed: int | None,
        max_steps: int | None,
        with_advice: bool,
        variant: int,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(level, seed, max_steps, with_advice=False, variant=variant, kwargs=kwargs)
        if reason := why_no_skills(self.env):
            raise ConfigError(_REFUSAL.format(level, reason))
        self._map = SeenMap(self.env, self.view)
        self._controller = Controller(self._map)
        self._mission = read_mission(self.env, level) if with_advice else None
        self.legal = self._controller.legal_skills()
        self.moves: list[str] = []  # of the last skill
        self._done: list[str] = []
        self._failure: tuple[str, str] | None = None  # the last skill and why, if it failed

    def step(self, command: str) -> tuple[float, bool, bool]:
        self.moves = []
        self._failure = None
        skill = self.legal.get(command)
        carried = self._map.carried
        total = 0.0
        terminated = False
        truncated = False
        try:
            if skill is None:
                raise SkillFailed("it is not among the listed skills")
            for move in self._controller.moves_of(skill):
                reward, terminated, truncated = super().step(move)
                total += reward
                self.moves.append(move)
                self._map.update(self.env, self.view)
                if terminated or truncated:
                    break
            else:
                if skill.thing:
                    self._done.append(command)
                if self._mission:
                    self._mission.note(skill, carried)
        except SkillFailed as failure:
            self._failure = command, str(failure)
        self.legal = self._controller.legal_skills()
        return total, terminated, truncated

    def text(self) -> str:
        outcome = "`{}` failed: {}.\n".format(*self._failure) if self._failure else ""
        return outcome + describe(self._map, self.legal.values(), self.mission, self._done)

    def advice(self) -> tuple[str, str] | tuple[None, None]:
        """Nothing where the teacher is lost, or would repeat what has just failed."""
        clause = self._mission.next_clause(self._map) if self._mission else None
        if clause is None:
            return None, None
        things = [thing for verb, thing in self.legal.values() if verb == "go to" and thing]
        advice = Teacher(self._map, things, "explore" in self.legal).advise(clause)
        if advice is None:
            return None, None
        command = next(name for name, skill in self.legal.items() if skill == advice[0])
        if self._failure and self._failure[0] == command:
            return None, None
        return command, advice[1]
