"""What a reply may ask for. An action space has its words, its reader and its choices.

Moves, skills and another game's pattern say which commands there are. Tool calls and a user's parser wrap one of
those, and change only how a reply is written.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from random import Random
from typing import Any

from minigrid_agentloop.config.hooks import Hook
from minigrid_agentloop.config.settings import MAX_ACTIONS, EnvSettings, Settings
from minigrid_agentloop.episode import tools
from minigrid_agentloop.episode.actions import COMMANDS, SKILL_PATTERN
from minigrid_agentloop.episode.parsing import parse_commands, parse_pattern, parse_skill
from minigrid_agentloop.episode.types import USUAL_RULES, LevelRules, Reply
from minigrid_agentloop.errors import ConfigError, one_line

INSTRUCTIONS = """\
You are in a grid world. Complete the mission in as few steps as you can.
{sight}

Actions:
{actions}

To go to something, stand next to it and face it. Step onto a goal. Never step on lava.

{rules}

{reply_format}"""
_MEANINGS = {
    "turn left": "turn on the spot",
    "turn right": "turn on the spot",
    "go forward": "move one cell, unless a wall, an object or a shut door is in front",
    "pickup": "take the object in front; you can carry one",
    "drop": "put what you carry on the empty cell in front",
    "toggle": "open or shut the door in front, or open a box; a locked door needs the key of its color",
    "done": "do nothing, or say that you have arrived",
}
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

{rules}

{reply_format}"""
_RANDOM_THOUGHT = "I will try this."


class ActionSpace:
    """MiniGrid's moves, in plain words. The other spaces say how they differ from this one."""

    def __init__(self, settings: Settings, level: LevelRules) -> None:
        self.prompt = settings.prompt
        self.level = level
        self.hint = f"Choose from: {', '.join(level.commands)}."  # follows the notice of an invalid action
        self.instructions = INSTRUCTIONS.replace("{sight}", _sight(settings.env))
        self.max_actions = settings.prompt.max_actions  # that are played of one reply
        self.tools: list[dict[str, Any]] = []

    def listing(self) -> str:
        """The level's moves, with a line for each meaning."""
        by_meaning: dict[str, list[str]] = {}
        for command in self.level.commands:
            meaning = "see this level's rules" if self.level.explains(command) else _MEANINGS[command]
            by_meaning.setdefault(meaning, []).append(command)
        return "\n".join(f"{', '.join(commands)}: {meaning}" for meaning, commands in by_meaning.items())

    def tool_descriptions(self) -> dict[str, str]:
        descriptions = {}
        for command in self.level.commands:
            name = tools.call_for(command).name
            descriptions[name] = self.level.text if self.level.explains(command) else tools.MOVES[name]
        return descriptions

    def reply_format(self) -> str:
        if self.prompt.format == "thought":
            return f"Reply in two lines:\nThought: a short reason\nAction: {self.wanted()}"
        return f"Reply with {self.wanted()} and nothing else."

    def wanted(self) -> str:
        if self.prompt.max_actions == 1:
            return "one action"
        return f"up to {self.prompt.max_actions} actions, separated by commas"

    def invalid_action_notice(self, reply: Reply, fallback: str | None, hint: str) -> str:
        cause = "was too long" if reply.cut_off else "held no single clear action"
        outcome = f"you did: {fallback}" if fallback else "nothing happened"
        return f"Your reply {cause}, so {outcome}. {hint}".strip()

    def exists(self, command: str) -> bool:
        return command in COMMANDS

    def choices(self, legal_actions: Sequence[str]) -> tuple[str, ...]:
        """The commands that may be given now, where they can be listed."""
        return self.level.commands

    def read(self, reply: Reply, legal_actions: Sequence[str], about: object) -> list[str]:
        """An empty list is an invalid action. `about` names the episode in an error."""
        return parse_commands(reply.text, self.max_actions, reply.cut_off)

    def write(self, commands: Sequence[str], thought: str) -> str:
        return self.with_thought(", ".join(commands), thought)

    def rewrite(self, reply: Reply, commands: list[str], thought: str) -> str:
        """Word a logged reply, which led to `commands`, as the instructions ask."""
        return self.write(commands, thought)

    def write_random(self, chance: Random, legal_actions: Sequence[str], moves: Sequence[str]) -> str:
        options = legal_actions or self.prompt.example_actions or moves
        commands = chance.choices(options, k=chance.randint(1, self.prompt.max_actions))
        return self.write(commands, _RANDOM_THOUGHT)

    def with_thought(self, answer: str, thought: str) -> str:
        if self.prompt.format == "thought":
            return f"Thought: {thought}\nAction: {answer}"
        return answer


class Skills(ActionSpace):
    def __init__(self, settings: Settings, level: LevelRules) -> None:
        super().__init__(settings, level)
        self.instructions = SKILL_INSTRUCTIONS
        self.hint = ""

    def tool_descriptions(self) -> dict[str, str]:
        return tools.SKILLS

    def invalid_action_notice(self, reply: Reply, fallback: str | None, hint: str) -> str:
        if reply.cut_off:
            return super().invalid_action_notice(reply, fallback, hint)
        return "Your reply was not one of the listed actions, so nothing happened."

    def exists(self, command: str) -> bool:
        return bool(re.fullmatch(SKILL_PATTERN, command))

    def choices(self, legal_actions: Sequence[str]) -> tuple[str, ...]:
        return tuple(legal_actions)

    def read(self, reply: Reply, legal_actions: Sequence[str], about: object) -> list[str]:
        skill = parse_skill(reply.text, reply.cut_off)
        return [skill] if skill and skill in legal_actions else []


class Pattern(ActionSpace):
    """Another game's actions."""

    def __init__(self, settings: Settings, level: LevelRules, pattern: re.Pattern[str]) -> None:
        super().__init__(settings, level)
        self.hint = ""
        self._pattern = pattern

    def exists(self, command: str) -> bool:
        return bool(self._pattern.fullmatch(command))

    def read(self, reply: Reply, legal_actions: Sequence[str], about: object) -> list[str]:
        return parse_pattern(reply.text, self._pattern)


class _Wrapper(ActionSpace):
    def __init__(self, settings: Settings, inner: ActionSpace) -> None:
        super().__init__(settings, inner.level)
        self.inner = inner
        self.instructions = inner.instructions

    def invalid_action_notice(self, reply: Reply, fallback: str | None, hint: str) -> str:
        return self.inner.invalid_action_notice(reply, fallback, hint)

    def choices(self, legal_actions: Sequence[str]) -> tuple[str, ...]:
        return self.inner.choices(legal_actions)


class ToolCalls(_Wrapper):
    def __init__(self, settings: Settings, inner: ActionSpace) -> None:
        super().__init__(settings, inner)
        self.tools = tools.declare(inner.tool_descriptions())
        self.hint = "Call one of the tools."

    def reply_format(self) -> str:
        return "Each action is a tool. Call exactly one in each reply."

    def read(self, reply: Reply, legal_actions: Sequence[str], about: object) -> list[str]:
        call = tools.only_call(reply)
        command = tools.command_of(call) if call else None
        return [command] if command and command in self.choices(legal_actions) else []

    def write(self, commands: Sequence[str], thought: str) -> str:
        return tools.write_call(tools.call_for(commands[0]))


class UserParser(_Wrapper):
    """A parser only reads. To write for it, we try `example_actions` and our own words, and keep what it reads back."""

    def __init__(self, settings: Settings, inner: ActionSpace) -> None:
        super().__init__(settings, inner)
        self.hint = ""
        # Nobody who writes a parser for `LFF` wants the default to cut it to `L`. The legal skills change with each.
        if self.max_actions == 1 and not isinstance(inner, Skills):
            self.max_actions = MAX_ACTIONS

    def wanted(self) -> str:
        if self.prompt.example_actions:
            return f"actions in the form of these examples ({'; '.join(self.prompt.example_actions)})"
        return super().wanted()

    def read(self, reply: Reply, legal_actions: Sequence[str], about: object) -> list[str]:
        commands = self._parse(reply.text, about)
        if legal_actions and commands and commands[0] not in legal_actions:
            return []
        return commands

    def write(self, commands: Sequence[str], thought: str) -> str:
        answers = [self._examples.get(tuple(commands), "")]
        words = [self._examples.get((command,), command) for command in commands]
        answers += [separator.join(words) for separator in (", ", " ", "", "\n")]
        for answer in filter(None, answers):
            text = self.with_thought(answer, thought)
            if self._parse(text, f"our own reply {text!r}") == list(commands):
                return text
        raise ConfigError(
            f"No reply is known that {self.prompt.parser} reads as {list(commands)}, and the bot, random play and "
            "demonstrations need one. Add one to minigrid.prompt.example_actions."
        )

    def rewrite(self, reply: Reply, commands: list[str], thought: str) -> str:
        asked = self._parse(reply.text, "a demonstration")
        if asked[: len(commands)] == commands:  # the level may have ended before the last of them
            return reply.text
        return self.write(commands, thought)

    def write_random(self, chance: Random, legal_actions: Sequence[str], moves: Sequence[str]) -> str:
        if legal_actions or not self._examples:
            return self.write([chance.choice(legal_actions or moves)], _RANDOM_THOUGHT)
        return self.with_thought(chance.choice(self.prompt.example_actions), _RANDOM_THOUGHT)

    @cached_property
    def _hook(self) -> Hook:
        """Loaded on first use, so that what only needs a stored run's words runs none of its code."""
        return Hook("prompt.parser", str(self.prompt.parser))

    @cached_property
    def _examples(self) -> dict[tuple[str, ...], str]:
        """By the commands that each stands for."""
        examples: dict[tuple[str, ...], str] = {}
        for example in self.prompt.example_actions:
            text = self.with_thought(example, _RANDOM_THOUGHT)
            commands = self._parse(text, f"the example {text!r}")
            if not commands:
                raise ConfigError(
                    f"{self.prompt.parser} finds no command in {text!r}. "
                    "Correct the parser, or minigrid.prompt.example_actions."
                )
            examples.setdefault(tuple(commands), example)
        return examples

    def _parse(self, text: str, about: object) -> list[str]:
        commands = self._hook(text, about)
        if not isinstance(commands, list | tuple):
            problem = f"gave {one_line(repr(commands), 60)}. It must give a list of commands, or [] if there is none."
            raise self._hook.error(problem, about)
        for command in commands:
            if not isinstance(command, str) or not self.inner.exists(command):
                problem = f"gave {one_line(repr(command), 60)}, which is no command. {self.inner.hint}"
                raise self._hook.error(problem.strip(), about)
        return list(commands)


def action_space(settings: Settings, level: LevelRules = USUAL_RULES) -> ActionSpace:
    space = ActionSpace(settings, level)
    if settings.env.actions == "skills":
        space = Skills(settings, level)
    elif settings.prompt.action_pattern:
        space = Pattern(settings, level, settings.prompt.action_pattern)
    if settings.prompt.format == "tool":
        return ToolCalls(settings, space)
    if settings.prompt.parser:
        return UserParser(settings, space)
    return space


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
