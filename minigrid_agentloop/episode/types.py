"""The vocabulary that every other part speaks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol

from minigrid_agentloop.episode.actions import COMMANDS

# Far enough apart that the ranges cannot meet, and below 2**31, which any server can take.
FIRST_SEED = {"train": 0, "val": 1_000_000_000, "test": 2_000_000_000}


@dataclass(frozen=True, slots=True)
class Task:
    """What to play. The rollouts of a group share one."""

    level: str
    seed: int
    split: str = "val"
    mission: str | None = field(default=None, repr=False)  # in place of the level's own, as in hindsight


@dataclass(frozen=True, slots=True)
class LevelRules:
    """What sets a level apart: a sentence or two, and the moves that it has."""

    text: str = ""
    commands: tuple[str, ...] = COMMANDS

    def explains(self, command: str) -> bool:
        """A move that the text names in backticks does not do what it usually does."""
        return f"`{command}`" in self.text


USUAL_RULES = LevelRules()


@dataclass(frozen=True, slots=True)
class Observation:
    """A server's answer to a reset or a step. `minigrid.prompt.observation` turns one into what the model reads.

    Without that function the model reads `text`. Either way it is also given the mission and the picture.

    Attributes:
        text: The server's wording of the view, as `minigrid.env.view` and `text_style` choose it.
        things: Each visible cell that is not empty, as `{(cells ahead, cells to the right): name}`, such as
            `{(2, -1): "red ball", (3, 0): "locked blue door", (0, 1): "wall"}`. With `minigrid.env.whole_map` it has
            all of them. The bundled server gives it when there is an observation function.
        info: The agent's `position`, `direction` and `carrying`, as in `Turn.info`. The usual text hides the position.
        legal_actions: With skills, those that may be chosen now.
        fields: The server's whole answer, with `step_idx` and `level_name`, or another game's own fields.
    """

    text: str
    mission: str = ""
    reward: float = 0.0
    done: bool = False
    # A server may leave these out.
    truncated: bool = False
    max_steps: int | None = None
    state_hash: str | None = None
    layout_hash: str | None = None
    legal_actions: tuple[str, ...] = ()  # with skills
    steps: int = 1  # that the last command took
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False)
    picture: bytes | None = None  # a PNG
    info: Mapping[str, Any] = field(default_factory=dict)
    things: Mapping[tuple[int, int], str] = field(default_factory=dict)
    events: Mapping[str, Any] = field(default_factory=dict)  # of the last command, as `Move` has them
    level_rules: LevelRules = USUAL_RULES  # in the answer to a reset
    goal_reached: bool | None = None


@dataclass(frozen=True, slots=True)
class Message:
    """What the model is shown in one turn."""

    text: str
    picture: bytes | None = None
    tool: str | None = None  # where this is a call's result, the name that was called


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call, as the model made it."""

    name: str
    arguments: str = "{}"  # JSON


@dataclass(frozen=True, slots=True)
class Prompt:
    """What a policy answers: the same conversation as chat messages and, given a tokenizer, as ids."""

    messages: list[dict[str, Any]]
    token_ids: list[int]
    observation: Observation
    task: Task
    turn: int  # replies so far, over all attempts
    rewrite_budget: int | None = None  # where a new notebook is wanted rather than an action, its limit in tokens
    draw: int = 0  # tells repeated plays of one task apart
    choices: tuple[str, ...] = ()  # under constrained choice, the replies that may be given
    text: str = ""  # of the last message
    pictures: tuple[bytes, ...] = ()  # one for each run of placeholders in `token_ids`
    level_rules: LevelRules = USUAL_RULES  # as the instructions have them
    tools: Sequence[dict[str, Any]] = ()  # that the level offers, where actions are tool calls


@dataclass(frozen=True, slots=True)
class Reply:
    """What a policy said. `token_ids` are the very ids that were sampled, where the policy has them."""

    text: str
    cut_off: bool = False
    token_ids: Sequence[int] | None = None
    logprobs: Sequence[float] | None = None
    usage: tuple[int, int] | None = None  # tokens read and written, from a policy that has no ids
    trained: bool = True  # false for a reply that is only context, such as a random move in a demonstration
    # Under constrained choice:
    allowed_ids: Sequence[Sequence[int]] | None = None  # for each token, those among which it was drawn
    probabilities: Mapping[str, float] | None = None  # by action
    calls: tuple[Call, ...] | None = None  # where the policy has read its own tool calls
    # From an endpoint:
    reasoning: str = ""  # what it gave apart from the text. It is logged, and never read for an action
    message: Mapping[str, Any] | None = None  # as it wants the reply back in the history

    def __post_init__(self) -> None:
        # Half of an emoji is a valid str, which no tokenizer, file or request takes.
        object.__setattr__(self, "text", self.text.encode(errors="replace").decode())


@dataclass(frozen=True, slots=True)
class Move:
    """One command to the environment. It is wasted when it changed nothing.

    Where a run imitates, the bundled server also tells a training move's `discoveries`, which are the cells seen and
    the things picked up for the first time, and the BabyAI missions of one clause that it `fulfilled`.
    """

    command: str
    reward: float
    wasted: bool
    steps: int = 1  # a skill takes any number
    discoveries: int = field(default=0, compare=False)
    fulfilled: Sequence[str] = field(default=(), compare=False)


@dataclass(frozen=True, slots=True)
class Turn:
    """What the policy read, what it said, and the moves that came of it.

    `info` is what the server knows of the state in which the turn began, and the model is not shown it: `position`
    as `(x, y)` from the top left, `direction` from 0 for east clockwise to 3 for north, and `carrying` as a name such
    as `"red key"`, or None. It is empty where the server or an older log has none.
    """

    observation: str
    reply: Reply
    readable: bool  # false for an invalid action
    moves: tuple[Move, ...]
    state: str | None = None  # the server's hash of the state in which the turn began
    notice: str = ""  # our own words, with which `observation` begins
    picture: bytes | None = field(default=None, repr=False, compare=False)  # a PNG, which is not logged
    reward: float = 0.0  # its share of the attempt's reward
    info: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def view(self) -> str:
        """The observation without our notice."""
        return self.observation.removeprefix(self.notice.lstrip()).strip()


@dataclass(frozen=True, slots=True)
class Rewrite:
    """The exchange about the notebook that followed an attempt."""

    request: str
    reply: Reply
    budget: int
    notebook: str  # as it stood afterwards


class StopReason(StrEnum):
    """Why an episode ended."""

    SUCCESS = "success"
    FAILURE = "failure"  # the level ended without a win: lava, the wrong object
    STEP_LIMIT = "step_limit"  # the level's own cap
    TURN_LIMIT = "turn_limit"  # minigrid.episode.max_turns
    ERROR = "error"  # not the policy's doing, so there is no reward


@dataclass(slots=True)
class Episode:
    """One attempt at a task. Where there are several, the last stands for the whole and holds the others."""

    task: Task
    mission: str = ""
    turns: list[Turn] = field(default_factory=list)
    final_observation: str = ""
    stop_reason: StopReason = StopReason.ERROR
    reward: float | None = None
    reward_parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    notebook: str | None = None  # what the policy read; None where it has no notebook
    rewrite: Rewrite | None = None
    earlier: "list[Episode]" = field(default_factory=list)
    variant: int = 0  # which of the task's layouts this is
    continues: bool = False  # whether the transcript of the earlier attempts was in sight
    layout: str | None = None  # the server's hash of the mission and the first grid, without the agent's place
    level_rules: LevelRules = USUAL_RULES

    @property
    def attempts(self) -> "list[Episode]":
        """All attempts in order, with this one last."""
        return [*self.earlier, self]

    @property
    def trains_its_rewrite(self) -> bool:
        """Whether a rewrite of the notebook followed this attempt, and is trained on."""
        return self.rewrite is not None and self.rewrite.reply.trained

    @property
    def all_turns(self) -> list[Turn]:
        """The turns of all attempts in order. A rewrite of the notebook that is trained on is a turn with no move."""
        turns = []
        for attempt in self.attempts:
            turns += attempt.turns
            if attempt.rewrite and attempt.rewrite.reply.trained:
                turns.append(Turn(attempt.rewrite.request, attempt.rewrite.reply, readable=True, moves=()))
        return turns

    def success_at(self, attempt: int) -> bool:
        """Count from 1. A success that ended the episode early stands for the attempts that were not needed."""
        return not self.error and self.attempts[:attempt][-1].success

    @property
    def success(self) -> bool:
        """Whether this attempt won the level."""
        return self.stop_reason is StopReason.SUCCESS

    @property
    def moves(self) -> list[Move]:
        """The commands that this attempt sent to the environment. A turn may hold none, or several."""
        return [move for turn in self.turns for move in turn.moves]

    @property
    def steps(self) -> int:
        """The steps that counted against the level's cap."""
        return sum(move.steps for move in self.moves)


class Environment(Protocol):
    """One episode's game. A fault is raised as an `EpisodeError`."""

    async def reset(self, task: Task, variant: int, *extras: str) -> Observation:
        """`extras` name optional fields that each observation should have, if the game has them."""

    async def step(self, command: str) -> Observation: ...

    async def confirm(self) -> None:
        """Make sure that each answer since the reset was to its own request. Nothing is scored before this."""


class Policy(Protocol):
    """Whatever replies: a sampler, an endpoint, the bot or a person."""

    async def reply(self, prompt: Prompt) -> Reply: ...
