"""Any endpoint that speaks OpenAI's chat completions. The `openai` package does the retrying."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Self

import httpx
import openai
from pydantic import BaseModel, Field, NonNegativeInt

from minigrid_agentloop.config.address import Address, parse_address
from minigrid_agentloop.config.masking import masked, masked_content
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.action_spaces import action_space
from minigrid_agentloop.episode.tools import write_call
from minigrid_agentloop.episode.types import Call, Prompt, Reply
from minigrid_agentloop.errors import EpisodeError, MinigridError, RunError, one_line

# Reasoning counts against an endpoint's limit, so a limit made for one action would cut every reply off.
_DEFAULT_REPLY_TOKENS = 2048


def reply_limit(settings: Settings) -> int:
    """The tokens that each request asks for, and that the context must keep free."""
    for name in ("max_completion_tokens", "max_tokens"):
        if isinstance(settings.eval.request_args.get(name), int):
            return settings.eval.request_args[name]
    by_default = max(settings.prompt.reply_budget, min(_DEFAULT_REPLY_TOKENS, settings.context.max_tokens // 2))
    return settings.prompt.max_reply_tokens or by_default


class OpenAiPolicy:
    def __init__(self, model: str, key: str | None, settings: Settings, warn: Callable[[str], None]) -> None:
        address = parse_address(settings.eval.base_url or "", key="minigrid.eval.base_url")
        self._key = key
        self._warn = warn
        self._settings = options = settings.eval
        self._client = openai.AsyncOpenAI(
            api_key="unused",  # or the package would read $OPENAI_API_KEY; ours goes in the headers
            base_url=str(address).removesuffix("/chat/completions"),
            max_retries=options.retries,
            timeout=None,
            http_client=_Http(options.request_timeout, address),  # type: ignore[arg-type]  # typed for httpx2 alone
        )
        # The package's own headers hold $OPENAI_ORG_ID, $OPENAI_CUSTOM_HEADERS and the like, whoever the endpoint is.
        self._headers: dict[str, str | openai.Omit] = {
            name.lower(): openai.omit for name in self._client.default_headers
        }
        self._headers["content-type"] = "application/json"
        self._headers["authorization"] = f"Bearer {key}" if key else openai.omit
        # max_tokens comes first: an endpoint that does not want it says so, but its successor may be silently ignored.
        body = {"model": model, "max_tokens": reply_limit(settings), "temperature": options.temperature}
        body["tools"] = action_space(settings).tools or None
        self._body = {name: value for name, value in (body | options.request_args).items() if value is not None}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def reply(self, prompt: Prompt) -> Reply:
        while True:
            body: dict[str, Any] = self._body | {"messages": prompt.messages}
            for name in ("max_tokens", "max_completion_tokens"):
                if prompt.rewrite_budget and name in body:
                    body[name] = max(body[name], prompt.rewrite_budget)
            if prompt.rewrite_budget and "tools" in body:
                body["tool_choice"] = "none"
            try:
                answer = await self._client.post(
                    "/chat/completions", cast_to=bytes, body=body, options={"headers": self._headers}
                )
                reply = _read(answer, with_calls="tools" in body)
                return replace(reply, text=masked_content(reply.text, self._key))
            except openai.APIStatusError as error:
                if not self._adapt(error, body):
                    raise self._explain(error.response.status_code, error.response.text) from None
            except openai.APIConnectionError as error:
                cause = self._quote(str(error.__cause__ or "") or str(error))
                tries = self._settings.retries + 1
                raise EpisodeError(f"The endpoint failed {tries} times; the last time: {cause}") from None

    def _adapt(self, error: openai.APIStatusError, sent: dict[str, Any]) -> bool:
        """Stop sending what a reasoning model refuses. A request that was refused earlier may have done so already."""
        if error.status_code != 400 or error.code not in ("unsupported_parameter", "unsupported_value"):
            return False
        if error.param == "max_tokens" and "max_tokens" in sent:
            if "max_tokens" in self._body:
                self._body.setdefault("max_completion_tokens", self._body.pop("max_tokens"))
            return True
        if error.param == "temperature" and "temperature" in sent:
            if "temperature" in self._body:
                self._warn(
                    f"Warning: the endpoint refuses temperature {self._body.pop('temperature')}, so it is left out. "
                    "The model samples at its own default, and the result is not greedy."
                )
            return True
        return False

    def _explain(self, status: int, text: str) -> MinigridError:
        if status in (401, 403):
            return RunError(f"The endpoint refused the key. Put it in ${self._settings.api_key_env}.")
        said = f"gave HTTP {status}: {self._quote(text)}"
        if status == 404 or 300 <= status < 400:
            return RunError(f"{self._client.base_url}chat/completions {said} Check the base_url and the model.")
        return EpisodeError(f"The endpoint {said}")

    def _quote(self, text: str) -> str:
        return one_line(masked(text, self._key))


class _Http(httpx.AsyncClient):
    """Turns two more faults into errors of transport, which the package retries."""

    def __init__(self, seconds: float, address: Address) -> None:
        super().__init__(**address.http_options, limits=httpx.Limits(max_connections=None))
        self._seconds = seconds

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        try:
            # The package's timeout is for each read, so an endpoint that trickles blank lines would never meet it.
            async with asyncio.timeout(self._seconds):
                response = await super().send(request, **options)
        except TimeoutError:
            raise httpx.ReadTimeout(f"no answer within {self._seconds:g} s") from None
        if response.is_success:
            _read(response.content)
        return response


class _Part(BaseModel):
    text: str = ""


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None  # a string by the standard, and an object from some servers

    def to_call(self) -> Call:
        given = self.arguments or {}
        return Call(self.name, given if isinstance(given, str) else json.dumps(given))


class _ToolCall(BaseModel):
    function: _Function


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    tool_calls: list[_ToolCall] | None = None
    refusal: str | None = None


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


def _read(answer: bytes, with_calls: bool = False) -> Reply:
    """An empty text is the model's doing, and costs it a turn. Anything else that holds no text is the endpoint's."""
    try:
        completion = _Completion.model_validate(json.loads(answer))
    except (ValueError, RecursionError):
        raise httpx.DecodingError("the answer held no completion") from None
    choice = completion.choices[0]
    usage = completion.usage
    message = choice.message
    cut_off = choice.finish_reason == "length"
    if choice.finish_reason == "content_filter" or message.refusal:
        raise httpx.DecodingError("the endpoint withheld the completion")
    if completion.error or choice.error or choice.finish_reason in ("error", "abort"):
        raise httpx.DecodingError("the completion was broken off")
    if "content" not in message.model_fields_set and not (cut_off or message.tool_calls):
        raise httpx.DecodingError("the answer's message had no content")
    text = message.content
    if isinstance(text, list):
        text = "".join(part.text for part in text)
    counts = (usage.prompt_tokens, usage.completion_tokens) if isinstance(usage, _Usage) else None
    calls = tuple(each.function.to_call() for each in message.tool_calls or ()) if with_calls else ()
    text = "\n".join(filter(None, [text, *map(write_call, calls)]))
    return Reply(text.encode(errors="replace").decode(), cut_off, usage=counts, calls=calls or None)
