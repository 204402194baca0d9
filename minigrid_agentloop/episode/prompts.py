"""The words that we put around the actions and the observations."""

import re
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.hooks import Hook
from minigrid_agentloop.config.settings import MemorySettings, PromptSettings, Settings
from minigrid_agentloop.episode.action_spaces import action_space
from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.episode.chat import ChatCodec
from minigrid_agentloop.episode.template import template_arguments
from minigrid_agentloop.episode.tools import only_call
from minigrid_agentloop.episode.types import USUAL_RULES, Call, Episode, LevelRules, Observation, Reply, Task
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.files import read_user_text

MAX_INSTRUCTION_BYTES = 64 * 1024
CHARACTERS_PER_TOKEN = 3  # the estimate where there is no tokenizer
_PLACEHOLDERS = ("actions", "rules", "reply_format")
_MOST_LEVELS_KEPT = 256


class PromptFormat:
    """How a conversation is worded, bounded, tokenized and read. One serves any number of episodes."""

    def __init__(self, settings: Settings, tokenizer: Any = None, end_ids: Sequence[int] = ()) -> None:
        self.settings = settings.prompt
        self.context = settings.context
        self._all_settings = settings
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._template = load_instructions(settings)
        self._by_level = {USUAL_RULES: self}
        self._word_for(USUAL_RULES)
        self.codec = self._make_codec()
        if self.codec and self.codec.may_think:
            self.settings = _with_room_to_think(settings)

    def for_level(self, level: LevelRules) -> "PromptFormat":
        """The format that tells this level's rules and offers its moves. Levels with like rules share their words."""
        if not self.settings.level_rules:
            return self
        worded = self._by_level.get(level)
        if worded is None:
            worded = copy(self)
            worded._word_for(level)
            if worded.tools != self.tools:  # the chat template writes them out
                worded.codec = worded._make_codec()
            if len(self._by_level) < _MOST_LEVELS_KEPT:
                self._by_level[level] = worded
        return worded

    def require_codec(self) -> ChatCodec:
        if self.codec is None:
            raise ValueError("token ids need a prompt format that was given a tokenizer")
        return self.codec

    def count_tokens(self, text: str) -> float:
        return len(self.codec.written_ids(text)) if self.codec else len(text) / CHARACTERS_PER_TOKEN

    def call_in(self, reply: Reply) -> Call | None:
        return only_call(reply) if self.tools else None

    def describe(self, observation: Observation, task: Task) -> str:
        """The text that the model reads."""
        hook = self._observation_hook
        if hook is None:
            return observation.text
        text = hook(observation, task)
        if not isinstance(text, str):
            raise hook.error(f"gave {one_line(repr(text), 60)}. It must give a str.", task)
        return text

    def parse(self, reply: Reply, legal_actions: Sequence[str] = (), task: Task | None = None) -> list[str]:
        """An empty list is an invalid action, as is a move that the level lacks."""
        commands = self.actions.read(reply, legal_actions, task)
        if any(command in COMMANDS and command not in self.level.commands for command in commands):
            return []
        return commands

    def choices(self, legal_actions: tuple[str, ...]) -> tuple[str, ...]:
        """The replies to which sampling is limited, if it is."""
        return self.actions.choices(legal_actions) if self.settings.constrained else ()

    def write_reply(self, commands: list[str], thought: str = "") -> str:
        """Word a reply the way that the instructions ask for it."""
        return self.actions.write(commands, thought)

    def invalid_action_notice(self, reply: Reply, fallback: str | None) -> str:
        """The reply is not quoted back: it is already in the conversation."""
        return self.actions.invalid_action_notice(reply, fallback, self.actions.hint)

    def surplus_notice(self) -> str:
        return f"Only your first {self.actions.max_actions} actions were taken."

    def _word_for(self, level: LevelRules) -> None:
        self.level = level
        self.actions = action_space(self._all_settings, level)
        self.tools = self.actions.tools
        text = self._template.replace("{actions}", self.actions.listing())
        text = text.replace("{reply_format}", self.actions.reply_format())
        if level.text:  # last, since a server's words are no template
            text = text.replace("{rules}", f"This level's rules: {level.text}")
        else:
            text = re.sub(r"\{rules\}\s*", "", text)
        self.instructions = text.strip()

    def _make_codec(self) -> ChatCodec | None:
        if self._tokenizer is None:
            return None
        options = template_arguments(self._all_settings.prompt)
        if self.tools:
            options["tools"] = self.tools
        return ChatCodec(self._tokenizer, options, self._end_ids, self._all_settings.env.has_pictures)

    @cached_property
    def _observation_hook(self) -> Hook | None:
        """Loaded on first use, so that what only needs a stored run's words runs none of its code."""
        path = self.settings.observation
        return Hook("prompt.observation", path) if path else None


def _with_room_to_think(settings: Settings) -> PromptSettings:
    """For a model that thinks, asked or not. Unasked, it leaves half of a sequence to the prompt."""
    prompt = settings.prompt
    if prompt.thinking or prompt.constrained:
        return prompt
    thinking = prompt.model_copy(update={"thinking": True})
    context = settings.context
    room = min(thinking.reply_budget, context.max_tokens // 2, context.max_response_tokens or context.max_tokens)
    return thinking.model_copy(update={"max_reply_tokens": max(room, prompt.reply_budget)})


def heading(attempt: Episode) -> str:
    """What a sequence's first message begins with."""
    text = ""
    if attempt.notebook is not None:
        text += f"Your notebook:\n{attempt.notebook or '(empty)'}\n\n"
    if attempt.mission:
        text += f"Mission: {attempt.mission}\n"
    return text


def attempt_notice(attempt: Episode) -> str:
    """What is said before a later attempt's first view. Of the last one, only where the transcript goes on."""
    if not attempt.earlier:
        return ""
    last = attempt.earlier[-1]
    lines = [f"Attempt {len(attempt.attempts)} begins."]
    if attempt.continues and not last.rewrite:
        lines.insert(0, _ending(last))
    if attempt.continues and attempt.mission != last.mission:
        lines.append(f"Mission: {attempt.mission}")
    return "\n".join(lines)


def rewrite_request(attempt: Episode, limits: MemorySettings) -> str:
    return f"{_ending(attempt)}\n{limits.request.replace('{max_lines}', str(limits.max_lines))}"


def _ending(attempt: Episode) -> str:
    return f"{attempt.final_observation}\nYou {'succeeded' if attempt.success else 'failed'}.".strip()


def load_instructions(settings: Settings) -> str:
    prompt = settings.prompt
    if prompt.instructions_file is None:
        return action_space(settings).instructions if prompt.instructions is None else prompt.instructions
    text = read_user_text(Path(prompt.instructions_file).expanduser(), MAX_INSTRUCTION_BYTES).strip()
    if not text:
        raise ConfigError(f"{prompt.instructions_file} is empty. Write instructions there, or unset the key.")
    return text


def unfilled_placeholders(settings: Settings) -> Iterator[str]:
    """Yield a warning for each word in braces that looks as if it were meant to be filled in."""
    for name in sorted(set(re.findall(r"\{ ?([A-Za-z_]+) ?\}", load_instructions(settings))) - {*_PLACEHOLDERS}):
        yield (
            f"Warning: {{{name}}} in the instructions reaches the model as it is written. Only {{actions}}, {{rules}} "
            "and {reply_format} are filled in. The mission and the view come in the first user message."
        )
