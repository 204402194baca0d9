"""The words that we put around the actions and the observations."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.hooks import Hook
from minigrid_agentloop.config.settings import MemorySettings, Settings
from minigrid_agentloop.episode.action_spaces import action_space
from minigrid_agentloop.episode.chat import ChatCodec
from minigrid_agentloop.episode.tools import only_call
from minigrid_agentloop.episode.types import Call, Episode, Observation, Reply, Task
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.files import read_user_text

MAX_INSTRUCTION_BYTES = 64 * 1024
CHARACTERS_PER_TOKEN = 3  # the estimate where there is no tokenizer


class PromptFormat:
    """How a conversation is worded, bounded, tokenized and read. One serves any number of episodes."""

    def __init__(self, settings: Settings, tokenizer: Any = None, end_ids: Sequence[int] = ()) -> None:
        self.settings = settings.prompt
        self.context = settings.context
        self.actions = action_space(settings)
        self.instructions = load_instructions(settings).replace("{reply_format}", self.actions.reply_format()).strip()
        self.tools = self.actions.tools
        options = {"enable_thinking": self.settings.thinking, **self.settings.template_kwargs}
        if self.tools:
            options["tools"] = self.tools
        self.codec: ChatCodec | None = None
        if tokenizer is not None:
            self.codec = ChatCodec(tokenizer, options, end_ids, settings.env.has_pictures)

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
        return self.actions.read(reply, legal_actions, task)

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

    @cached_property
    def _observation_hook(self) -> Hook | None:
        """Loaded on first use, so that what only needs a stored run's words runs none of its code."""
        path = self.settings.observation
        return Hook("prompt.observation", path) if path else None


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
    for name in sorted(set(re.findall(r"\{ ?([A-Za-z_]+) ?\}", load_instructions(settings))) - {"reply_format"}):
        yield (
            f"Warning: {{{name}}} in the instructions reaches the model as it is written. Only {{reply_format}} is "
            "filled in. The mission and the view come in the first user message."
        )
