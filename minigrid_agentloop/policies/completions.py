"""An endpoint's chat completion, as a reply."""

import json
from typing import Annotated, Any

import httpx
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from minigrid_agentloop.episode.answers import without_thoughts
from minigrid_agentloop.episode.messages import BLANK
from minigrid_agentloop.episode.tools import call_with, only_call, write_call
from minigrid_agentloop.episode.types import Reply

_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")


class _Echoed(BaseModel):
    """An endpoint may want back the fields that it adds, such as Gemini's signatures and DeepSeek's reasoning."""

    model_config = ConfigDict(extra="allow")

    @property
    def added(self) -> dict[str, Any]:
        return {name: value for name, value in (self.model_extra or {}).items() if value not in (None, [])}


class _Function(_Echoed):
    name: str
    arguments: Any = None


class _ToolCall(_Echoed):
    id: str | None = None
    function: _Function


class _Part(BaseModel):
    text: str = ""
    thinking: "str | list[_Part]" = ""


class _Message(_Echoed):
    content: str | list[_Part] | None = None
    tool_calls: list[_ToolCall] | None = None
    refusal: str | None = None

    @property
    def reasoning(self) -> str:
        for name in ("reasoning_content", "reasoning"):
            if self.added.get(name):
                return str(self.added[name])
        parts = self.content if isinstance(self.content, list) else []
        return "".join(_text_of(part.thinking) for part in parts)


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None
    error: Any = None


class _Usage(BaseModel):
    prompt_tokens: NonNegativeInt
    completion_tokens: NonNegativeInt


class _Completion(BaseModel):
    choices: Annotated[list[_Choice], Field(min_length=1)]
    error: Any = None
    usage: Annotated[_Usage | Any, Field(union_mode="left_to_right")] = None  # a bad count does not spoil the reply


def read_completion(answer: bytes, with_calls: bool = False, turn: int = 0) -> Reply:
    """An empty text is the model's doing, and costs it a turn. Anything else that holds no text is the endpoint's."""
    try:
        without_half_emoji = json.dumps(json.loads(answer), ensure_ascii=False).encode(errors="replace")
        completion = _Completion.model_validate(json.loads(without_half_emoji))
    except (ValueError, RecursionError):
        raise httpx.DecodingError("the answer held no completion") from None
    choice = completion.choices[0]
    message = choice.message
    cut_off = choice.finish_reason == "length"
    if choice.finish_reason == "content_filter" or message.refusal:
        raise httpx.DecodingError("the endpoint withheld the completion")
    if completion.error or choice.error or choice.finish_reason in _BROKEN_OFF:
        raise httpx.DecodingError("the completion was broken off")
    content = _text_of(message.content or "")
    is_missing = message.content is None or (choice.finish_reason == "tool_calls" and not content)
    if is_missing and not (cut_off or message.tool_calls):
        raise httpx.DecodingError("the answer's message had no content")

    given = message.tool_calls if with_calls and message.tool_calls else []
    calls = tuple(call_with(each.function.name, each.function.arguments) for each in given)
    text = "\n".join(filter(None, [content, *map(write_call, calls)]))
    history = None
    if with_calls:
        history = message.added | {"role": "assistant", "content": without_thoughts(text) or BLANK}
        if only_call(Reply(text, calls=calls)):
            function = given[0].function.added | {"name": calls[0].name, "arguments": calls[0].arguments}
            call = {"id": given[0].id or f"call{turn:05d}", "type": "function", "function": function}
            history |= {"content": without_thoughts(content), "tool_calls": [given[0].added | call]}
    usage = completion.usage
    counts = (usage.prompt_tokens, usage.completion_tokens) if isinstance(usage, _Usage) else None
    return Reply(text, cut_off, usage=counts, calls=calls or None, reasoning=message.reasoning, message=history)


def _text_of(content: str | list[_Part]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)
