"""An episode as a line of `episodes.jsonl`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, Strict, StringConstraints, ValidationError, model_validator

from minigrid_agentloop.episode.actions import Command
from minigrid_agentloop.episode.types import (
    USUAL_RULES,
    Episode,
    LevelRules,
    Move,
    Reply,
    Rewrite,
    StopReason,
    Task,
    Turn,
)
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.files import read_numbered_jsonl

FORMAT_VERSION = 1


def to_record(episode: Episode) -> dict[str, Any]:
    record = {
        "format_version": FORMAT_VERSION,
        "level": episode.task.level,
        "seed": episode.task.seed,
        "split": episode.task.split,
        "success": episode.success,
        "reward": episode.reward,
        "reward_parts": episode.reward_parts,
        "stop_reason": episode.stop_reason.value,
        "error": episode.error,
        "mission": episode.mission,
        "layout": episode.layout,
        "turns": [_turn_fields(turn) for turn in episode.turns],
        "final_observation": episode.final_observation,
    }
    if episode.level_rules != USUAL_RULES:
        record["level_rules"] = {"text": episode.level_rules.text, "commands": list(episode.level_rules.commands)}
    return record | _memory_fields(episode)


def _turn_fields(turn: Turn) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "observation": turn.observation,
        "reply": turn.reply.text,
        "action": turn.moves[0].command if turn.readable else None,
        "cut_off": turn.reply.cut_off,
        "trained": turn.reply.trained,
        "state": turn.state,
        "notice": turn.notice,
        "reward": turn.reward,
        "moves": [_move_fields(move) for move in turn.moves],
    }
    if turn.info:
        fields["info"] = dict(turn.info)
    if turn.reply.reasoning:
        fields["reasoning"] = turn.reply.reasoning
    if turn.reply.probabilities:
        fields["probabilities"] = {action: round(share, 4) for action, share in turn.reply.probabilities.items()}
    return fields


def _move_fields(move: Move) -> dict[str, Any]:
    fields = {"command": move.command, "reward": move.reward, "wasted": move.wasted}
    if move.steps != 1:
        fields["steps"] = move.steps
    return fields


def _memory_fields(episode: Episode) -> dict[str, Any]:
    """These are left out where they say nothing."""
    fields: dict[str, Any] = {}
    if episode.notebook is not None:
        fields["notebook"] = episode.notebook
    if episode.rewrite:
        rewrite = episode.rewrite
        fields["rewrite"] = {
            "request": rewrite.request,
            "reply": rewrite.reply.text,
            "cut_off": rewrite.reply.cut_off,
            "trained": rewrite.reply.trained,
            "budget": rewrite.budget,
            "notebook": rewrite.notebook,
        }
        if rewrite.reply.reasoning:
            fields["rewrite"]["reasoning"] = rewrite.reply.reasoning
    if episode.earlier:
        fields["earlier"] = [to_record(attempt) for attempt in episode.earlier]
    if episode.variant:
        fields["variant"] = episode.variant
    if episode.continues:
        fields["continues"] = True
    return fields


class _Fields(BaseModel):
    """Others are ignored, so that a later release may add some."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Info(_Fields):
    """`Turn.info` as it comes from JSON, which has no tuples."""

    position: Annotated[tuple[int, int], Strict(False)]
    direction: int
    carrying: str | None


class _Move(_Fields):
    command: str
    reward: float
    wasted: bool
    steps: int = 1


class _Exchange(_Fields):
    reply: str
    cut_off: bool
    trained: bool = True
    probabilities: dict[str, float] | None = None
    reasoning: str = ""

    def to_reply(self) -> Reply:
        return Reply(
            self.reply, self.cut_off, trained=self.trained, probabilities=self.probabilities, reasoning=self.reasoning
        )


class _Turn(_Exchange):
    observation: str
    action: str | None
    moves: list[_Move]
    state: str | None = None
    notice: str = ""
    reward: float = 0.0
    info: Info | None = None

    def to_turn(self) -> Turn:
        return Turn(
            self.observation,
            self.to_reply(),
            readable=self.action is not None,
            moves=tuple(Move(**vars(move)) for move in self.moves),
            state=self.state,
            notice=self.notice,
            reward=self.reward,
            info=dict(self.info or {}),
        )


class _Rewrite(_Exchange):
    request: str
    budget: int
    notebook: str

    def to_rewrite(self) -> Rewrite:
        return Rewrite(self.request, self.to_reply(), self.budget, self.notebook)


class _LevelRules(_Fields):
    text: str
    commands: Annotated[list[Command], Field(min_length=1)]

    def to_rules(self) -> LevelRules:
        return LevelRules(self.text, tuple(self.commands))


class _Record(_Fields):
    format_version: int
    level: str
    seed: int
    split: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]
    mission: str
    turns: list[_Turn]
    final_observation: str
    stop_reason: Annotated[StopReason, Strict(False)]
    reward: float | None
    reward_parts: dict[str, float]
    error: str | None
    layout: str | None = None
    level_rules: _LevelRules | None = None
    notebook: str | None = None
    rewrite: _Rewrite | None = None
    earlier: "list[_Record]" = Field(default_factory=list)
    variant: int = 0
    continues: bool = False

    @model_validator(mode="after")
    def _has_a_reward_or_an_error(self) -> Self:
        if self.reward is None and self.error is None:
            raise ValueError("it has neither a reward nor an error")
        return self

    def to_episode(self) -> Episode:
        if self.turns and "reward" not in self.turns[-1].model_fields_set:  # older logs have only the episode's
            self.turns[-1].reward = self.reward or 0.0
        return Episode(
            task=Task(self.level, self.seed, self.split),
            mission=self.mission,
            turns=[turn.to_turn() for turn in self.turns],
            final_observation=self.final_observation,
            stop_reason=self.stop_reason,
            reward=self.reward,
            reward_parts=self.reward_parts,
            error=self.error,
            notebook=self.notebook,
            rewrite=self.rewrite.to_rewrite() if self.rewrite else None,
            earlier=[attempt.to_episode() for attempt in self.earlier],
            variant=self.variant,
            continues=self.continues,
            layout=self.layout,
            level_rules=self.level_rules.to_rules() if self.level_rules else USUAL_RULES,
        )


def from_record(record: dict[str, Any]) -> Episode:
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ConfigError(f"This episode has format {version}. Upgrade minigrid-agentloop to read it.")
    return _Record.model_validate(record).to_episode()


def read_records(path: Path) -> Iterator[tuple[dict[str, Any], Episode]]:
    """Yield each episode beside its record, which may also say at which step it was played."""
    for number, record in read_numbered_jsonl(path):
        try:
            yield record, from_record(record)
        except ValidationError as error:
            problem = error.errors()[0]
            field = one_line(".".join(map(str, problem["loc"])), 60) or "As a whole"
            raise ConfigError(f"{path}, line {number}, is not an episode. {field}: {problem['msg']}.") from None
