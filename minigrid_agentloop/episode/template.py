"""A model's chat template, taken apart: it is rendered around markers, and what lies between those is the glue."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Self

from minigrid_agentloop.config.settings import PromptSettings
from minigrid_agentloop.episode.answers import has_thought_marker, open_thought
from minigrid_agentloop.episode.reply_marks import ReplyMarks
from minigrid_agentloop.episode.tools import ANY_TOOL
from minigrid_agentloop.episode.types import Call
from minigrid_agentloop.errors import ConfigError, one_line

FIX = "Give another with actor_rollout_ref.model.custom_chat_template"
_SWITCHES = ("enable_thinking", "thinking")
_MARKER = "@@message@@"
_THOUGHT = "@@thought@@"
_CALL_ID = "call00001"


def template_arguments(prompt: PromptSettings) -> dict[str, Any]:
    """The switch for thinking goes by each of its usual names, since a template ignores those that it does not read."""
    given = prompt.template_kwargs
    thinking = next((given[name] for name in _SWITCHES if name in given), prompt.thinking)
    return dict.fromkeys(_SWITCHES, thinking) | given


@dataclass(frozen=True)
class Glue:
    """What a template writes around one kind of message. A picture's placeholder is in what comes before the text."""

    before_system: str
    before_first_message: str
    before_earlier_reply: str
    after_reply: str  # before a tool's result, `ANY_TOOL` in it stands for the name that was called
    before_reply: str
    end_token: str = ""  # the one in `after_reply` with which the model stops
    is_json_string: bool = field(default=False, kw_only=True)  # Llama 3 writes a tool's result as one

    def escaped(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)[1:-1] if self.is_json_string else text

    def filled(self, blank: str, text: str) -> Self:
        pieces: dict[str, Any] = {name: piece for name, piece in vars(self).items() if isinstance(piece, str)}
        return replace(self, **{name: piece.replace(blank, text) for name, piece in pieces.items()})


class Template:
    """Whatever cannot be learnt of it is a `ConfigError` that says why."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], control_tokens: Iterable[str]) -> None:
        """`tokenizer` may be a vision model's processor. `options` are the template's arguments."""
        self._tokenizer = tokenizer.tokenizer if is_processor(tokenizer) else tokenizer
        self._source = tokenizer.chat_template
        self._options = dict(options)
        if isinstance(self._source, str):  # among several, transformers chooses
            self._options.setdefault("chat_template", self._source)
        self._control = re.compile("|".join(map(re.escape, sorted(control_tokens, key=len, reverse=True))) or "(?!)")
        self._has_system = True
        self._has_parts = False
        plain = self._choose_layout()
        marks = self._learn_marks(plain)
        # A reply of several messages has tokens that end one of them, and the model goes on after those.
        within = marks.before_thought + marks.after_thought + marks.header
        end = next((token for token in self._control.finditer(plain.after_reply) if token[0] not in within), None)
        if not end:
            raise ConfigError("This model's chat template ends a reply with no special token. Use a chat model.")
        self._end_token = end[0]
        self.marks = replace(marks, footer=plain.after_reply[: end.start()])
        self.may_think = self._may_think(plain.before_reply)

    def user_glue(self, with_picture: bool) -> Glue:
        glue = self._between_turns(with_picture)
        before_header = glue.before_earlier_reply.removesuffix(self.marks.header)
        return replace(glue, before_earlier_reply=before_header, end_token=self._end_token)

    def tool_glue(self, with_picture: bool) -> Glue:
        user = self.user_glue(with_picture)
        if self._options["tools"][0]["function"]["name"] not in user.before_system + user.before_first_message:
            raise no_tools("does not declare tools before the first message")
        calling, as_earlier = self._around_a_call(Call(ANY_TOOL), with_picture)
        first = ("user", _MARKER, with_picture)
        as_last = self._render(_MARKER, [first, calling, ("tool", _MARKER, with_picture)]).split(_MARKER)
        if len(as_last) != 4:
            raise no_tools("does not write a call's result")
        if open_thought(as_last[3]) != open_thought(user.before_reply):
            raise no_tools("opens a thought after only one of a tool's result and a user's message")
        call, end_token, after_end = self._split_at_end(as_earlier[2], calling, with_picture)
        footer = self.marks.footer if call.endswith(self.marks.footer) else ""
        two_lines = self._render("", [first, calling, ("tool", "@@\n@@", with_picture)])
        return replace(
            user,
            after_reply=footer + end_token + after_end,
            end_token=end_token,
            before_earlier_reply=as_earlier[3].removesuffix(self.marks.header),
            before_reply=as_last[3],
            is_json_string="@@\\n@@" in two_lines,
        )

    def write_call(self, call: Call) -> str:
        """In the model's own syntax."""
        calling, pieces = self._around_a_call(call, with_picture=False)
        turn, _, _ = self._split_at_end(pieces[2], calling, with_picture=False)
        lead = _shared_length(turn, self.user_glue(with_picture=False).before_earlier_reply)
        return turn[self._start_of_token(turn, lead) :].removesuffix(self.marks.footer)

    def write_reply(self, answer: str, thought: str = "") -> str | None:
        """What a model would write after the prompt, to its end. None if the template's text does not begin so."""
        question = ("user", "One.", False)
        prompt = self._render("Zero.", [question])
        whole = self._render("Zero.", [question, self._reply(answer, thought)], add_generation_prompt=False)
        return whole.removeprefix(prompt) if whole.startswith(prompt) else None

    def keeps_thoughts(self) -> bool:
        """Whether an earlier reply is written with its thought."""
        reply = self._reply("Two.", _THOUGHT)
        if not self.marks.after_thought:
            reply = self._reply(f"<think>{_THOUGHT}</think>Two.")
        return _THOUGHT in self._render("", [("user", "One.", False), reply, ("user", "Three.", False)])

    def keeps_calls_as_sampled(self) -> bool:
        """Some templates trim a reply only once a user's message follows it, and a tool's result is none."""
        question = ("user", "One.", False)
        calling, _ = self._around_a_call(Call(ANY_TOOL), with_picture=False)
        thought = _THOUGHT if self.may_think else ""
        calling = self._reply("", thought) | calling
        whole = self._render("", [question, calling, ("tool", "Two.", False)])
        return whole.startswith(self._render("", [question])) and thought in whole

    def _choose_layout(self) -> Glue:
        """Some templates refuse, drop or move a system message, and some read a message only as a list of parts."""
        errors = []
        for has_parts, has_system in product((False, True), (True, False)):
            self._has_parts = has_parts
            self._has_system = has_system
            try:
                return self._between_turns(with_picture=False)
            except ConfigError as error:
                errors.append(error)
        raise errors[1]  # of the layout that asks least of a template

    def _between_turns(self, with_picture: bool) -> Glue:
        glue = self._render_turns(_MARKER, [_MARKER] * 3, with_picture).split(_MARKER)
        samples = ["One.", "Two.", "Three.", "Four.", "Five."]
        # A later turn must have the glue of the second.
        pieces = zip([*glue[:4], *glue[2:]], ["Zero.", *samples, ""], strict=False)
        expected = "".join(piece + text for piece, text in pieces)
        if len(glue) != 5 or self._render_turns("Zero.", samples, with_picture) != expected:
            raise ConfigError(
                "This model's chat template does not write each turn the same way, so its turns cannot be "
                f"joined exactly. {FIX}."
            )
        return Glue(*glue)

    def _learn_marks(self, plain: Glue) -> ReplyMarks:
        opened = open_thought(plain.before_reply)
        header = ""
        if plain.before_earlier_reply.startswith(plain.before_reply):
            header = plain.before_earlier_reply.removeprefix(plain.before_reply)
        no_thought = ""
        if has_thought_marker(header):  # an empty thought, in whose place the model may write another
            no_thought = header
            header = ""
        with_thought = (self.write_reply(_MARKER, _THOUGHT) or "").partition(_MARKER)[0]
        before, is_written, after = with_thought.partition(_THOUGHT)
        if not is_written:
            return ReplyMarks(opened, header, "</think>\n\n" if opened else no_thought)
        after = after.removesuffix(header)
        if not before.strip():  # the prompt has opened the thought, whatever its mark
            opened = opened or "<think>"
        if opened:
            no_thought = (self.write_reply(_MARKER) or after).partition(_MARKER)[0].removesuffix(header)
        return ReplyMarks(opened, header, no_thought, before, after)

    def _may_think(self, before_reply: str) -> bool:
        """Where nothing turns thinking off, a template that knows of thoughts may belong to a model that thinks."""
        if self.marks.opened:
            return True
        turns = [("user", "One.", False)]
        plain = {name: self._options[name] for name in ("chat_template", "tools") if name in self._options}
        off = self._render("", turns, plain | dict.fromkeys(_SWITCHES, False))
        on = self._render("", turns, plain | dict.fromkeys(_SWITCHES, True))
        is_closed = has_thought_marker(before_reply)
        is_as_off = self._render("", turns) == off
        if self._options.get("enable_thinking"):
            if is_closed or is_as_off:
                raise ConfigError(
                    "minigrid.prompt.thinking=true does not turn thinking on in this model's chat template. Give the "
                    "template's own switch in minigrid.prompt.template_kwargs, or set thinking=false: a model that "
                    "thinks unasked needs no switch."
                )
            return True
        if is_closed or (is_as_off and on != off):
            return False
        return bool(self.marks.after_thought) or has_thought_marker(str(self._source))

    def _around_a_call(self, call: Call, with_picture: bool) -> tuple[dict[str, Any], list[str]]:
        """A message that makes the call, and the glue of a conversation that goes on. Its third piece has the call."""
        user = ("user", _MARKER, with_picture)
        rest = [("tool", _MARKER, with_picture), ("assistant", _MARKER, False), user]
        said = ""
        for arguments, content in product((json.loads(call.arguments), call.arguments), (None, self._content(""))):
            function = {"name": call.name, "arguments": arguments}
            tool_call = {"id": _CALL_ID, "type": "function", "function": function}
            calling = {"role": "assistant", "content": content, "tool_calls": [tool_call]}
            try:
                pieces = self._render(_MARKER, [user, calling, *rest]).split(_MARKER)
            except ConfigError as error:
                if content is not None:
                    said = f" ({one_line(error.__context__ or error, 100)})"
                continue
            if len(pieces) == 6 and call.name in pieces[2] and "None" not in pieces[2].partition(call.name)[0]:
                return calling, pieces
        raise no_tools(f"does not write a call and its result{said}")

    def _split_at_end(self, turn: str, calling: dict[str, Any], with_picture: bool) -> tuple[str, str, str]:
        """Split what lies between a message and a tool's result at the token with which the model stops."""
        name = calling["tool_calls"][0]["function"]["name"]
        after_name = turn.index(name) + len(name)
        start = turn.find(self._end_token, after_name)
        if start < 0:  # GLM and Gemma 4 stop with a token that asks for the result, where a last call's text ends
            last = self._render(_MARKER, [("user", _MARKER, with_picture), calling], add_generation_prompt=False)
            call_end = after_name + _shared_length(turn[after_name:], last.split(_MARKER)[2].partition(name)[2])
            starts = [token.start() for token in self._control.finditer(turn, after_name)]
            start = max((each for each in starts if each <= call_end), default=len(turn))
        token = self._control.match(turn, start)
        if not token:
            raise no_tools("ends a call with no special token")
        return turn[:start], token[0], turn[token.end() :]

    def _start_of_token(self, text: str, place: int) -> int:
        """`place`, or the start of the special token that it would cut."""
        return min([place, *(token.start() for token in self._control.finditer(text) if token.end() > place)])

    def _reply(self, answer: str, thought: str = "") -> dict[str, Any]:
        message = {"role": "assistant", "content": self._content(answer)}
        if thought:
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
        return message

    def _content(self, text: str, with_picture: bool = False) -> str | list[dict[str, str]]:
        if with_picture:
            return [{"type": "image"}, {"type": "text", "text": text}]
        return [{"type": "text", "text": text}] if self._has_parts else text

    def _render_turns(self, instructions: str, texts: list[str], with_picture: bool) -> str:
        turns = []
        for index, text in enumerate(texts):
            turns.append(("assistant", text, False) if index % 2 else ("user", text, with_picture))
        return self._render(instructions, turns)

    def _render(
        self,
        instructions: str,
        turns: Sequence[Any],
        options: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """Each turn is a whole message, or a role, a text and whether it has a picture."""
        if self._has_system:
            turns = [("system", instructions, False), *turns]
        else:
            role, text, with_picture = turns[0]
            turns = [(role, f"{instructions}\n\n{text}", with_picture), *turns[1:]]
        messages = [turn if isinstance(turn, dict) else self._message(*turn) for turn in turns]
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **(options or self._options)
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise ConfigError(f"This model has no usable chat template ({one_line(error)}). {FIX}.") from None

    def _message(self, role: str, text: str, with_picture: bool) -> dict[str, Any]:
        message = {"role": role, "content": self._content(text, with_picture)}
        if role == "tool":
            message["tool_call_id"] = _CALL_ID
        return message


def is_processor(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "image_processor")


def _shared_length(one: str, other: str) -> int:
    """Of the beginning that both have."""
    for place, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        if ours != theirs:
            return place
    return min(len(one), len(other))


def no_tools(reason: str) -> ConfigError:
    return ConfigError(f"This model's chat template {reason}. {FIX}, or set minigrid.prompt.format=action.")
