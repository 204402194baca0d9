"""MiniGrid as an OpenEnv environment: one instance for each connection."""

from importlib.util import find_spec
from inspect import signature
from typing import Annotated, Any

from openenv.core.env_server import Action, Environment, Observation, State
from pydantic import Field

from minigrid_agentloop.episode.actions import COMMANDS, MOVES, SKILL_PATTERN, Command
from minigrid_agentloop.episode.types import USUAL_RULES, LevelRules
from minigrid_agentloop.errors import ConfigError, EpisodeError
from minigrid_agentloop.server.display import VIEWS, Display, wording
from minigrid_agentloop.server.events import Events
from minigrid_agentloop.server.game import Game, GridGame
from minigrid_agentloop.server.levels import find_level
from minigrid_agentloop.server.rules import XLAND_RULES, rules_of
from minigrid_agentloop.server.skills.game import SkillGame, check_level
from minigrid_agentloop.server.text import describe
from minigrid_agentloop.server.user_level import UserLevel
from minigrid_agentloop.server.view import look_at_everything
from minigrid_agentloop.server.xland.names import xland_level

DEFAULT_LEVEL = "GoToRedBall"
MAX_STEPS = 100_000


class GridAction(Action):
    command: Command | Annotated[str, Field(pattern=SKILL_PATTERN)]


class GridObservation(Observation):
    text: str = Field(description="What the agent sees")
    mission: str
    level_name: str
    step_idx: int
    variant: int = Field(description="Which of the seed's layouts this is")
    max_steps: int = Field(description="The step at which the level ends by itself")
    truncated: bool = Field(description="Whether it has ended only because of max_steps")
    goal_reached: bool = Field(description="Whether it has ended in a win, whatever the reward")
    level_rules: LevelRules | None = Field(description="At step 0: the level's own rules and moves, if it has any")
    state_hash: str = Field(description="Equal for equal missions, grids, poses and carried objects")
    layout_hash: str | None = Field(description="At step 0: equal for equal missions and grids, whatever the pose")
    legal_actions: list[str] | None = Field(description="With skills: those that may be chosen now")
    moves: list[str] | None = Field(description="With skills: the ordinary moves that the last one made")
    advice: str | None = Field(description="The bot's next command, if the reset asked for advice")
    reason: str | None = Field(description="Why the bot advises it, from what the agent has seen")
    frame: dict[str, Any] | None = Field(description="The whole grid, if the reset asked for a frame")
    image: str | None = Field(description="A PNG in base64, if the reset asked for a view with one")
    info: dict[str, Any] = Field(description="The agent's position, direction and what it is carrying")
    things: list[tuple[int, int, str]] | None = Field(description="If asked for: cells ahead, cells right, and name")
    events: dict[str, Any] | None = Field(description="If asked for: the last command's discoveries and missions")


class GridEnvironment(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, xland_file: str | None = None) -> None:
        super().__init__()
        self._xland_file = xland_file
        self._variant = 0
        self._game: Game | None = None
        self._level = DEFAULT_LEVEL
        self._episode_id: str | None = None
        self._display = Display(describe)
        self._with_frames = False
        self._with_things = False

    def reset(
        self,
        seed: int | None = None,
        episode_id: str | None = None,
        level: str | None = None,
        level_name: str | None = None,
        max_steps: int | None = None,
        text_style: str | None = None,
        variant: int = 0,
        advice: bool = False,
        frame: bool = False,
        actions: str | None = None,
        level_kwargs: dict[str, Any] | None = None,
        view: str = "text",
        whole_map: bool = False,
        tile_size: int = 32,
        things: bool = False,
        events: bool = False,
        mission: str | None = None,
    ) -> GridObservation:
        self._game = None  # a refused reset must not leave the last episode playable
        _check_whole_number("seed", seed, 0, 2**63 - 1)
        _check_whole_number("max_steps", max_steps, 1, MAX_STEPS)
        _check_whole_number("variant", variant, 0, 2**31 - 1)
        _check_whole_number("tile_size", tile_size, 4, 64)
        if view not in VIEWS:
            raise ConfigError(f"view must be one of: {', '.join(VIEWS)}.")
        if actions not in (None, "primitive", "skills"):
            raise ConfigError("actions must be primitive or skills.")
        if actions == "skills" and text_style:
            raise ConfigError("Skills have a wording of their own. Leave text_style out.")
        if actions == "skills" and (whole_map or "text" not in view):
            raise ConfigError("Skills are listed in the text of what has been seen. Use view text or text+image.")
        names = {find_level(str(spelling)) for spelling in (level, level_name) if spelling is not None}
        if len(names) > 1:
            raise ConfigError("level and level_name name different levels. Send one of them.")
        self._level = names.pop() if names else DEFAULT_LEVEL
        self._episode_id = None if episode_id is None else str(episode_id)
        words = wording(text_style, self._level.startswith("BALROG"), bool(whole_map))
        self._display = Display(words, view, bool(whole_map), tile_size or 32)
        self._with_frames = bool(frame)
        self._with_things = bool(things)
        self._variant = variant or 0
        game = self._start(seed, max_steps, bool(advice), actions == "skills", level_kwargs)
        if isinstance(game, GridGame):
            self._display.check_size(game.env)
            self._check_fits(game)
            if mission is not None:
                game.set_mission(mission)
            if events:
                game.events = Events(game.env, game.view)
        elif mission is not None:
            raise ConfigError("Only a BabyAI level can be given another mission.")
        self._game = game
        return self._observe(self._game, reward=None, terminated=False, truncated=False)

    def step(self, action: GridAction, timeout_s: float | None = None) -> GridObservation:
        game = self._game
        if game is None:
            raise EpisodeError("No episode is under way. Send a reset first.")
        if action.command not in COMMANDS and not isinstance(game, SkillGame):
            raise EpisodeError(f"`{action.command}` is a skill. Reset with actions=skills to use those.")
        reward, terminated, truncated = game.step(action.command)
        if terminated or truncated:
            self._game = None
        return self._observe(game, reward, terminated, truncated)

    # OpenEnv hands the plain methods to a thread for each connection, which costs more than a step does.
    async def reset_async(self, **arguments: Any) -> GridObservation:
        if unknown := sorted(arguments.keys() - _RESET_ARGUMENTS):
            raise ConfigError(f"reset has no argument {unknown[0][:100]!r}. It takes {', '.join(_RESET_ARGUMENTS)}.")
        return self.reset(**arguments)

    async def step_async(self, action: GridAction, timeout_s: float | None = None) -> GridObservation:
        return self.step(action)

    @property
    def state(self) -> State:
        return State(episode_id=self._episode_id, step_count=self._game.steps if self._game else 0)

    def _start(
        self,
        seed: int | None,
        max_steps: int | None,
        with_advice: bool,
        with_skills: bool,
        kwargs: dict[str, Any] | None,
    ) -> Game:
        if with_skills:
            check_level(self._level)
            return SkillGame(self._level, seed, max_steps, with_advice, self._variant, kwargs)
        xland = xland_level(self._level)
        if xland is None:
            return GridGame(self._level, seed, max_steps, with_advice, self._variant, kwargs)
        if kwargs:
            raise ConfigError("XLand takes no level_kwargs. A level's name chooses its rooms and its size.")
        if not self._display.is_plain:
            raise ConfigError("XLand is shown only as the text of the agent's own view. Leave view and whole_map out.")
        if with_advice:
            raise ConfigError(f"The bot cannot play {xland}: it does not know the hidden rules.")
        if max_steps:
            raise ConfigError("XLand's step cap is fixed. To shorten its attempts, set minigrid.episode.max_turns.")
        if not find_spec("xminigrid"):
            raise ConfigError("XLand needs more packages on the server. In a checkout: pip install -e '.[xland]'")
        from minigrid_agentloop.server.xland.game import XLandGame  # imports JAX

        return XLandGame(xland, seed, self._variant, self._xland_file)

    def _check_fits(self, game: GridGame) -> None:
        level = game.level
        if not isinstance(level, UserLevel):
            return
        if level.shows_whole_map and not self._display.whole_map:
            raise ConfigError(f"A wrapper of {self._level} shows the whole map. Set minigrid.env.whole_map=true.")
        if isinstance(game, SkillGame) and not set(MOVES) <= set(level.commands):
            raise ConfigError(f"{self._level} lacks moves that skills make. Set minigrid.env.actions=primitive.")

    def _observe(self, game: Game, reward: float | None, terminated: bool, truncated: bool) -> GridObservation:
        advice, reason = game.advice() if self._game else (None, None)
        skills = game if isinstance(game, SkillGame) else None
        return GridObservation(
            text=self._text_of(game),
            mission=game.mission,
            level_name=self._level,
            step_idx=game.steps,
            variant=self._variant,
            max_steps=game.max_steps,
            truncated=truncated and not terminated,
            goal_reached=game.goal_reached,
            level_rules=None if reward is not None else _rules_of(game),
            state_hash=game.state_hash(),
            layout_hash=None if game.steps else game.layout_hash(),
            legal_actions=list(skills.legal) if skills else None,
            moves=skills.moves if skills else None,
            advice=advice,
            reason=reason,
            frame=game.frame() if self._with_frames else None,
            image=self._display.image(game.env) if isinstance(game, GridGame) else None,
            info={"position": game.position(), "direction": game.view.direction, "carrying": game.view.carried},
            things=self._things_of(game),
            events=game.events.report() if isinstance(game, GridGame) and game.events else None,
            reward=reward,
            done=terminated or truncated,
        )

    def _things_of(self, game: Game) -> list[tuple[int, int, str]] | None:
        if not self._with_things:
            return None
        view = game.view
        if self._display.whole_map and isinstance(game, GridGame):
            view = look_at_everything(game.env, view)
        return [(ahead, right, name) for (ahead, right), name in view.things.items()]

    def _text_of(self, game: Game) -> str:
        if isinstance(game, SkillGame):
            return game.text()
        if isinstance(game, GridGame):
            return self._display.text(game.env, game.view)
        return self._display.describe(game.view)


_RESET_ARGUMENTS = list(signature(GridEnvironment.reset).parameters)[1:]


def _rules_of(game: Game) -> LevelRules | None:
    if not isinstance(game, GridGame):
        return XLAND_RULES
    rules = rules_of(game.level, with_skills=isinstance(game, SkillGame))
    return None if rules == USUAL_RULES else rules


def _check_whole_number(name: str, value: object, lowest: int, highest: int) -> None:
    if value is not None and not (type(value) is int and lowest <= value <= highest):
        raise ConfigError(f"{name} must be a whole number from {lowest} to {highest}.")
