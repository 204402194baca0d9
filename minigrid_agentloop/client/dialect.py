"""One server's field names: what to send for a reset and a step, and how to read what comes back."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, StrictBool, TypeAdapter, ValidationError

from minigrid_agentloop.config.settings import EnvSettings
from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.episode.pictures import blanked, from_base64
from minigrid_agentloop.episode.record import Info
from minigrid_agentloop.episode.types import USUAL_RULES, LevelRules, Observation, Task
from minigrid_agentloop.errors import ConfigError, EpisodeError, one_line, suggest

VARIANT = "variant"  # both the reset argument for another layout and the observation field that confirms it
LEGAL_ACTIONS = "legal_actions"
IMAGE = "image"
EVENTS = "events"
MAX_REWARD = 1e6
_USUAL_NAMES = {
    "action": ("command", "message", "action", "text"),
    "observation": ("text", "messages", "observation", "message", "prompt"),
}


class _Answer(BaseModel):
    observation: dict[str, Any]
    reward: Annotated[float, Field(strict=True, ge=-MAX_REWARD, le=MAX_REWARD)] | StrictBool | None = None
    done: StrictBool
    metadata: Any = None


_THINGS = TypeAdapter(list[tuple[int, int, str]])
_RULES = TypeAdapter(LevelRules)


class _Events(BaseModel):
    discoveries: int
    fulfilled: list[str]


class _Skills(BaseModel):
    legal_actions: list[str]
    moves: list[str]


@dataclass
class Dialect:
    settings: EnvSettings
    action_field: str
    text_fields: list[str]
    offers: frozenset[str]  # the observation's fields
    gives_rewards: bool = False  # whether any answer so far had one

    @classmethod
    def from_schema(cls, settings: EnvSettings, schema: dict[str, Any]) -> Self:
        offers = frozenset(_properties(schema, "observation"))
        fix = "Upgrade it, or unset minigrid.env.url to use the bundled one."
        if settings.actions == "skills" and schema and LEGAL_ACTIONS not in offers:
            raise ConfigError(f"This server has no skills. {fix}")
        if (settings.view != "text" or settings.whole_map) and IMAGE not in offers:
            raise ConfigError(f"This server offers no other view. {fix}")
        if settings.blank_pictures and not settings.has_pictures:
            raise ConfigError(f"The view {settings.view} has no picture. Set minigrid.env.blank_pictures=false.")
        if settings.level_kwargs and "state_hash" not in offers:
            raise ConfigError("This server may ignore level_kwargs. Give its own arguments as minigrid.env.reset_args.")
        named = settings.text_field if isinstance(settings.text_field, list) else [settings.text_field]
        return cls(
            settings,
            _choose_field(schema, "action", "action_field", settings.action_field),
            [_choose_field(schema, "observation", "text_field", name) for name in named],
            offers,
        )

    def plain(self) -> Self:
        """With single moves and no picture."""
        return replace(self, settings=self.settings.model_copy(update={"actions": "primitive", "view": "text"}))

    def reset(self, task: Task, variant: int, extras: Iterable[str] = ()) -> dict[str, Any]:
        """`extras` name optional observation fields. Each is asked for by a reset argument of the same name."""
        settings = self.settings
        level = settings.level_template.replace("{level}", task.level)
        request: dict[str, Any] = dict.fromkeys(settings.level_args, level)
        if settings.seed_arg:
            request[settings.seed_arg] = task.seed
        if task.mission:
            request["mission"] = task.mission
        if variant:
            request[VARIANT] = variant
        if settings.max_steps:
            request["max_steps"] = settings.max_steps
        if settings.actions == "skills":
            request["actions"] = "skills"
        if settings.level_kwargs:
            request["level_kwargs"] = settings.level_kwargs
        if settings.text_style:
            request["text_style"] = settings.text_style
        if settings.view != "text":
            request["view"] = settings.view
        if settings.whole_map:
            request["whole_map"] = True
        if settings.has_pictures:
            request["tile_size"] = settings.tile_size
        return settings.reset_args | request | {name: True for name in extras if name in self.offers}

    def step(self, command: str) -> dict[str, Any]:
        return {self.action_field: command}

    def read(self, data: dict[str, Any]) -> Observation:
        try:
            answer = _Answer.model_validate(data)
        except ValidationError as error:
            field = error.errors()[0]["loc"][0]
            wanted = f"a number within {MAX_REWARD:,.0f} of 0" if field == "reward" else "as OpenEnv has it"
            given = one_line(data.get(str(field)), 40)
            raise EpisodeError(f"The server's `{field}` is not {wanted}: {given}") from None
        self.gives_rewards |= answer.reward is not None
        if answer.done:
            self._check_ending(answer)
        fields = answer.observation
        max_steps = fields.get("max_steps")
        goal_reached = fields.get("goal_reached")
        seen = Observation(
            text=self._text_of(answer),
            mission=_as_text(fields.get(self.settings.mission_field or "") or ""),
            reward=float(answer.reward or 0),
            done=answer.done,
            truncated=fields.get("truncated") is True,
            max_steps=max_steps if isinstance(max_steps, int) and max_steps > 0 else None,
            state_hash=_string(fields, "state_hash"),
            layout_hash=_string(fields, "layout_hash"),
            fields=fields,
            picture=self._picture_of(answer),
            info=_info_of(fields),
            things=_things_of(fields),
            events=_events_of(fields),
            level_rules=_rules_of(fields),
            goal_reached=goal_reached if isinstance(goal_reached, bool) else None,
        )
        return _with_skills(seen) if self.settings.actions == "skills" else seen

    def follows(self, seen: Observation, before: Observation | None, request: dict[str, Any]) -> bool:
        """Whether `seen` can be the answer that comes after `before`. Only our own protocol numbers its steps."""
        number = seen.fields.get("step_idx")
        if number is None or seen.state_hash is None:
            return True
        if before is None:
            return number == 0
        is_xland = str(seen.fields.get("level_name")).startswith("XLand")
        expected = before.fields.get("step_idx", 0)
        if not (is_xland and request[self.action_field] == "done"):  # there it takes no step
            expected += seen.steps
        return number == expected

    def _check_ending(self, answer: _Answer) -> None:
        """A game that broke down also says `done`."""
        for metadata in (answer.metadata, answer.observation.get("metadata")):
            if isinstance(metadata, dict) and metadata.get("error"):
                raise EpisodeError(f"The server ended the episode with an error: {one_line(metadata['error'])}")
        if answer.reward is None and self.gives_rewards:
            raise EpisodeError("The server ended the episode without a reward, though it gives them otherwise.")

    def _picture_of(self, answer: _Answer) -> bytes | None:
        if not self.settings.has_pictures or answer.done:  # the last one is never shown
            return None
        picture = from_base64(answer.observation.get(IMAGE))
        return blanked(picture) if self.settings.blank_pictures else picture

    def _text_of(self, answer: _Answer) -> str:
        fields = answer.observation
        texts = {name: _as_text(fields[name]) for name in self.text_fields if fields.get(name) is not None}
        if not texts and not answer.done:
            raise EpisodeError(f"The server's answer lacks the observation field {self.text_fields[0]!r}.")
        if len(self.text_fields) > 1:
            return "\n".join(f"{name}: {text}".strip() for name, text in texts.items())
        if texts == {"messages": ""}:  # TextArena's opening is in `prompt`, before there is any message
            return _as_text(fields.get("prompt") or "")
        return "".join(texts.values())


def _with_skills(seen: Observation) -> Observation:
    try:
        skills = _Skills.model_validate(seen.fields)
    except ValidationError:
        raise EpisodeError("The server's answer lacks the lists `legal_actions` and `moves` of skills.") from None
    return replace(seen, legal_actions=tuple(skills.legal_actions), steps=len(skills.moves))


def _info_of(fields: dict[str, Any]) -> dict[str, Any]:
    try:
        return vars(Info.model_validate(fields.get("info")))
    except ValidationError:
        return {}  # another game may mean anything by that name


def _events_of(fields: dict[str, Any]) -> dict[str, Any]:
    try:
        return vars(_Events.model_validate(fields[EVENTS])) if fields.get(EVENTS) else {}
    except ValidationError:
        return {}


def _things_of(fields: dict[str, Any]) -> dict[tuple[int, int], str]:
    try:
        return {(ahead, right): name for ahead, right, name in _THINGS.validate_python(fields.get("things") or [])}
    except ValidationError:
        return {}


def _rules_of(fields: dict[str, Any]) -> LevelRules:
    if not fields.get("level_rules"):
        return USUAL_RULES
    try:
        rules = _RULES.validate_python(fields["level_rules"])
    except ValidationError:
        return USUAL_RULES  # another game may mean anything by that name
    commands = tuple(command for command in COMMANDS if command in rules.commands)
    return LevelRules(_as_text(rules.text), commands or COMMANDS)


def _string(fields: dict[str, Any], name: str) -> str | None:
    return fields[name] if isinstance(fields.get(name), str) else None


def _as_text(value: Any) -> str:
    """Flatten a string, a chat message or a list of either."""
    if isinstance(value, list):
        return "\n".join(map(_as_text, value))
    text = str(value.get("content", value) if isinstance(value, dict) else value)
    return text.encode(errors="replace").decode()  # JSON can carry half a surrogate pair, which no tokenizer takes


def _properties(schema: dict[str, Any], part: str) -> dict[str, Any]:
    return (schema.get(part) or {}).get("properties") or {}


def _choose_field(schema: dict[str, Any], part: str, key: str, chosen: str | None) -> str:
    properties = _properties(schema, part)
    fields = [name for name in properties if name not in ("metadata", "reward", "done")]
    listed = one_line(", ".join(fields)) or "none that /schema gives"
    if chosen:
        if fields and chosen not in fields:
            raise ConfigError(f"minigrid.env.{key}: the server's {part} fields are {listed}.{suggest(chosen, fields)}")
        return chosen
    strings = [name for name in fields if properties[name].get("type") == "string"]
    usual = [name for name in _USUAL_NAMES[part] if name in fields and properties[name].get("type") != "integer"]
    if usual or len(strings) == 1:
        return (usual or strings)[0]
    raise ConfigError(f"Cannot tell which {part} field holds the text; there are: {listed}. Set minigrid.env.{key}.")
