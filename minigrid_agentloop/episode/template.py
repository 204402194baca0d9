"""A model's chat template, taken apart: it is rendered around markers, and what lies between those is the glue."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from minigrid_agentloop.episode.types import Call
from minigrid_agentloop.errors import ConfigError, one_line

_MARKER = "@@message@@"
_CALL_ID = "call00001"
_FIX = "Give another with actor_rollout_ref.model.custom_chat_template"
_NO_TOOLS = (
    "This model's chat template does not declare tools, or does not write a call and its result as turns of their "
    f"own. {_FIX}, or set minigrid.prompt.format=action."
)


@dataclass(frozen=True)
class Glue:
    """What a template writes around one kind of message. A picture's placeholder is in what comes before the text."""

    before_system: str
    before_first_message: str
    before_earlier_reply: str
    after_reply: str
    before_reply: str
    is_json_string: bool = field(default=False, kw_only=True)  # Llama 3 writes a tool's result as one

    def escaped(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)[1:-1] if self.is_json_string else text


class Template:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        """`tokenizer` may be a vision model's processor. `options` are the template's arguments."""
        self._tokenizer = tokenizer.tokenizer if is_processor(tokenizer) else tokenizer
        self._options = {"chat_template": tokenizer.chat_template, **options}

    def user_glue(self, with_picture: bool) -> Glue:
        glue = self._render_turns(_MARKER, [_MARKER] * 3, with_picture).split(_MARKER)
        samples = ["One.", "Two.", "Three.", "Four.", "Five."]
        # A later turn must have the glue of the second.
        pieces = zip([*glue[:4], *glue[2:]], ["Zero.", *samples, ""], strict=False)
        expected = "".join(piece + text for piece, text in pieces)
        if len(glue) != 5 or self._render_turns("Zero.", samples, with_picture) != expected:
            raise ConfigError(
                "This model's chat template does not write each turn the same way, so its turns cannot be "
                f"joined exactly. {_FIX}."
            )
        return Glue(*glue)

    def tool_glue(self, with_picture: bool, end_token: str) -> Glue:
        first = _message("user", _MARKER, with_picture)
        user = self.user_glue(with_picture)
        call = Call("drop")
        result = _message("tool", _MARKER, with_picture)
        as_last = self._render(_MARKER, [first, _calling(call), result]).split(_MARKER)
        as_earlier = self._around_a_call(call, with_picture)
        _, end, after_end = as_earlier[2].removeprefix(user.before_earlier_reply).partition(end_token)
        is_declared = self._options["tools"][0]["function"]["name"] in "".join(as_last[:2])
        if len(as_last) != 4 or not end or not is_declared:
            raise ConfigError(_NO_TOOLS)
        two_lines = self._render("", [first, _calling(call), _message("tool", "@@\n@@", with_picture)])
        return replace(
            user,
            after_reply=end + after_end,
            before_earlier_reply=as_earlier[3],
            before_reply=as_last[3],
            is_json_string="@@\\n@@" in two_lines,
        )

    def write_call(self, call: Call, user: Glue, end_token: str) -> str:
        """In the model's own syntax."""
        turn = self._around_a_call(call, with_picture=False)[2]
        return turn.removeprefix(user.before_earlier_reply).partition(end_token)[0]

    def keeps_thoughts(self) -> bool:
        return _MARKER in self._render_turns("", ["One.", f"<think>{_MARKER}</think>Two.", "Three."], False)

    def _around_a_call(self, call: Call, with_picture: bool) -> list[str]:
        """The glue of a conversation that has gone on after a call. The third piece holds the call."""
        user = _message("user", _MARKER, with_picture)
        result = _message("tool", _MARKER, with_picture)
        glue = self._render(_MARKER, [user, _calling(call), result, _message("assistant", _MARKER), user])
        pieces = glue.split(_MARKER)
        if len(pieces) != 6 or call.name not in pieces[2]:
            raise ConfigError(_NO_TOOLS)
        return pieces

    def _render_turns(self, instructions: str, texts: list[str], with_picture: bool) -> str:
        turns = []
        for index, text in enumerate(texts):
            turns.append(_message("assistant", text) if index % 2 else _message("user", text, with_picture))
        return self._render(instructions, turns)

    def _render(self, instructions: str, turns: Sequence[dict[str, Any]]) -> str:
        content = turns[0]["content"]
        has_picture = isinstance(content, list)
        text = content[1]["text"] if has_picture else content
        joined = _message("user", f"{instructions}\n\n{text}", has_picture)
        for messages in ([_message("system", instructions), *turns], [joined, *turns[1:]]):
            try:
                return self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True, **self._options
                )
            except Exception as error:  # a template is a program, and raises what it likes
                cause = one_line(error)
        if any(turn["role"] == "tool" for turn in turns):
            raise ConfigError(f"{_NO_TOOLS} It said: {cause}")
        raise ConfigError(f"This model has no usable chat template ({cause}). Use a chat or instruct model.")


def is_processor(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "image_processor")


def _message(role: str, text: str, with_picture: bool = False) -> dict[str, Any]:
    content = [{"type": "image"}, {"type": "text", "text": text}] if with_picture else text
    message = {"role": role, "content": content}
    if role == "tool":
        message["tool_call_id"] = _CALL_ID
    return message


def _calling(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.loads(call.arguments)}
    return _message("assistant", "") | {"tool_calls": [{"id": _CALL_ID, "type": "function", "function": function}]}
