"""All the words that we put before the model, and how its replies are read."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.settings import EnvSettings, MemorySettings, Settings
from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.episode.chat import ChatCodec
from minigrid_agentloop.episode.parsing import parse_commands, parse_pattern, parse_skill
from minigrid_agentloop.episode.tools import call_for, command_of, declared_tools, only_call, write_call
from minigrid_agentloop.episode.types import Call, Episode, Reply
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import read_user_text

MAX_INSTRUCTION_BYTES = 64 * 1024
CHARACTERS_PER_TOKEN = 3  # the estimate where there is no tokenizer
INSTRUCTIONS = """\
You are in a grid world. Complete the mission in as few steps as you can.
{sight}

Actions:
turn left, turn right: turn on the spot
go forward: move one cell, unless a wall, an object or a shut door is in front
pickup: take the object in front; you can carry one
drop: put what you carry on the empty cell in front
toggle: open or shut the door in front, or open a box; a locked door needs the key of its color
done: do nothing, or say that you have arrived

To go to something, stand next to it and face it. Step onto a goal. Never step on lava.

{reply_format}"""
SKILL_INSTRUCTIONS = """\
You are in a grid world. Complete the mission in as few steps as you can.
Each thing that you have seen is listed, the nearest first, with the actions that it allows now. An action walks there
for you. Name the thing as it is listed, as in `pick up red ball 2`.

Actions:
explore: walk on until something new comes into view
go to THING: stand facing it, or step onto a goal
pick up THING: you can carry one
open THING: open a door or a box; for a locked door, carry the key of its color
put next to THING: put what you carry beside it
drop: put what you carry out of the way

"On your left" and the like tell where a thing was from where you began.

{reply_format}"""


class PromptFormat:
    """How a conversation is worded, bounded, tokenized and read. One serves any number of episodes."""

    def __init__(self, settings: Settings, tokenizer: Any = None, end_ids: Sequence[int] = ()) -> None:
        self.settings = prompt = settings.prompt
        self.context = settings.context
        self._has_skills = settings.env.actions == "skills"
        self.instructions = load_instructions(settings).replace("{reply_format}", self._reply_format()).strip()
        self.tools = declared_tools(settings)
        options = {"enable_thinking": prompt.thinking, **prompt.template_kwargs}
        if self.tools:
            options["tools"] = self.tools
        self.codec = None if tokenizer is None else ChatCodec(tokenizer, options, end_ids, settings.env.has_pictures)

    def require_codec(self) -> ChatCodec:
        if self.codec is None:
            raise ValueError("token ids need a prompt format that was given a tokenizer")
        return self.codec

    def count_tokens(self, text: str) -> float:
        return len(self.codec.written_ids(text)) if self.codec else len(text) / CHARACTERS_PER_TOKEN

    def call_in(self, reply: Reply) -> Call | None:
        return only_call(reply) if self.tools else None

    def parse(self, reply: Reply, legal_actions: Sequence[str] = ()) -> list[str]:
        if self.tools:
            call = only_call(reply)
            command = command_of(call) if call else None
            return [command] if command and command in (legal_actions if self._has_skills else COMMANDS) else []
        if self._has_skills:
            skill = parse_skill(reply.text, reply.cut_off)
            return [skill] if skill and skill in legal_actions else []
        if self.settings.action_pattern:
            return parse_pattern(reply.text, self.settings.action_pattern)
        return parse_commands(reply.text, self.settings.max_actions, reply.cut_off)

    def choices(self, legal_actions: tuple[str, ...]) -> tuple[str, ...]:
        """The replies to which sampling is limited, if it is."""
        return (legal_actions if self._has_skills else COMMANDS) if self.settings.constrained else ()

    def write_reply(self, commands: list[str], thought: str = "") -> str:
        """Word a reply the way that the instructions ask for it."""
        answer = ", ".join(commands)
        if self.tools:
            return write_call(call_for(answer))
        return f"Thought: {thought}\nAction: {answer}" if self.settings.format == "thought" else answer

    def invalid_action_notice(self, reply: Reply, fallback: str | None) -> str:
        """The reply is not quoted back: it is already in the conversation."""
        if self._has_skills and not reply.cut_off:
            return "Your reply was not one of the listed actions, so nothing happened."
        cause = "was too long" if reply.cut_off else "held no single clear action"
        outcome = f"you did: {fallback}" if fallback else "nothing happened"
        choices = "" if self.settings.action_pattern or self._has_skills else f" Choose from: {', '.join(COMMANDS)}."
        return f"Your reply {cause}, so {outcome}.{' Call one of the tools.' if self.tools else choices}"

    def surplus_notice(self) -> str:
        return f"Only your first {self.settings.max_actions} actions were taken."

    def _reply_format(self) -> str:
        if self.settings.format == "tool":
            return "Each action is a tool. Call exactly one in each reply."
        limit = self.settings.max_actions
        wanted = "one action" if limit == 1 else f"up to {limit} actions, separated by commas"
        if self.settings.format == "thought":
            return f"Reply in two lines:\nThought: a short reason\nAction: {wanted}"
        return f"Reply with {wanted} and nothing else."


def heading(attempt: Episode) -> str:
    """What a sequence's first message begins with."""
    notebook = "" if attempt.notebook is None else f"Your notebook:\n{attempt.notebook or '(empty)'}\n\n"
    return notebook + (f"Mission: {attempt.mission}\n" if attempt.mission else "")


def attempt_notice(attempt: Episode) -> str:
    """What is said before a later attempt's first view. Of the last one, only where the transcript goes on."""
    if not attempt.earlier:
        return ""
    last, lines = attempt.earlier[-1], [f"Attempt {len(attempt.attempts)} begins."]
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
    prompt, env = settings.prompt, settings.env
    built_in = SKILL_INSTRUCTIONS if env.actions == "skills" else INSTRUCTIONS.replace("{sight}", _sight(env))
    if prompt.instructions_file is None:
        return built_in if prompt.instructions is None else prompt.instructions
    text = read_user_text(Path(prompt.instructions_file).expanduser(), MAX_INSTRUCTION_BYTES).strip()
    if not text:
        raise ConfigError(f"{prompt.instructions_file} is empty. Write instructions there, or unset the key.")
    return text


def _sight(env: EnvSettings) -> str:
    """How to read the view."""
    sentences = ["You see the whole map." if env.whole_map else "You see only what is ahead and to the sides."]
    if "text" in env.view:
        sentences.append("Places are counted in cells from where you stand.")
    if env.view == "grid":
        sentences.append("On the map you are the arrow, and you face where it points.")
    if env.has_pictures:
        sentences.append("In the picture you are the red triangle, and you face where it points.")
    if env.has_pictures and not env.whole_map:
        sentences.append("What you carry is drawn under you.")
    return " ".join(sentences)


def unfilled_placeholders(settings: Settings) -> Iterator[str]:
    """Yield a warning for each word in braces that looks as if it were meant to be filled in."""
    for name in sorted(set(re.findall(r"\{ ?([A-Za-z_]+) ?\}", load_instructions(settings))) - {"reply_format"}):
        yield (
            f"Warning: {{{name}}} in the instructions reaches the model as it is written. Only {{reply_format}} is "
            "filled in. The mission and the view come in the first user message."
        )
