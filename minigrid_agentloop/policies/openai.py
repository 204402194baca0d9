"""Any endpoint that speaks OpenAI's chat completions. The `openai` package does the retrying."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import httpx
import openai

from minigrid_agentloop.config.address import Address, parse_address
from minigrid_agentloop.config.masking import masked, masked_content
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.answers import without_thoughts
from minigrid_agentloop.episode.template import template_arguments
from minigrid_agentloop.episode.types import Prompt, Reply
from minigrid_agentloop.errors import EpisodeError, MinigridError, RunError, one_line
from minigrid_agentloop.policies.completions import read_completion

# Reasoning counts against an endpoint's limit, so a limit made for one action would cut every reply off.
_DEFAULT_REPLY_TOKENS = 2048
_MOST_REPLY_TOKENS = 16384  # to which that grows for a reply that is all thought
_LIMITS = ("max_completion_tokens", "max_tokens")
_BAD_REQUEST = (400, 413, 422)
# Fields that an endpoint may not take, and the settings that then have no effect.
_DISPENSABLE = {
    "chat_template_kwargs": ("prompt.thinking", "prompt.template_kwargs"),
    "temperature": ("eval.temperature",),
}


def reply_limit(settings: Settings) -> int:
    """The tokens that each request asks for, and that the context must keep free."""
    for name in _LIMITS:
        if isinstance(settings.eval.request_args.get(name), int):
            return settings.eval.request_args[name]
    by_default = max(settings.prompt.reply_budget, min(_DEFAULT_REPLY_TOKENS, settings.context.max_tokens // 2))
    return settings.prompt.max_reply_tokens or by_default


class _BadRequest(EpisodeError):
    """The endpoint is well, and will not take this request."""


class OpenAiPolicy:
    """`refused` names the settings that the endpoint would not take, and that replies were sampled without."""

    def __init__(self, model: str, key: str | None, settings: Settings, warn: Callable[[str], None]) -> None:
        address = parse_address(settings.eval.base_url or "", key="minigrid.eval.base_url")
        self.refused: set[str] = set()
        self._refused_fields: set[str] = set()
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
        self._body = {"model": model, "max_tokens": reply_limit(settings), "temperature": options.temperature}
        self._body |= options.request_args
        given = options.request_args.get("chat_template_kwargs", {})
        has_say = settings.prompt.thinking or settings.prompt.template_kwargs or "chat_template_kwargs" in self._body
        if has_say and isinstance(given, dict):
            prompt = settings.prompt.model_copy(update={"template_kwargs": settings.prompt.template_kwargs | given})
            self._body["chat_template_kwargs"] = template_arguments(prompt)
        self._limit = reply_limit(settings)
        self._limit_is_ours = not (settings.prompt.max_reply_tokens or options.request_args.keys() & _LIMITS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def reply(self, prompt: Prompt) -> Reply:
        limit = max(self._limit, prompt.rewrite_budget or 0)
        reply = await self._ask(prompt, limit)
        while self._limit_is_ours and limit < _MOST_REPLY_TOKENS and _was_still_thinking(reply, limit):
            limit = min(2 * limit, _MOST_REPLY_TOKENS)
            try:
                reply = await self._ask(prompt, limit)
            except _BadRequest:  # the endpoint has no more room
                break
        text = masked_content(reply.text, self._key)
        return replace(reply, text=text, reasoning=masked_content(reply.reasoning, self._key))

    async def _ask(self, prompt: Prompt, limit: int) -> Reply:
        """A field is given up for good only once a request has gone through without it."""
        left_out = set(self._refused_fields)
        while True:
            body = self._request(prompt, limit, left_out)
            try:
                answer = await self._client.post(
                    "/chat/completions", cast_to=bytes, body=body, options={"headers": self._headers}
                )
            except openai.APIStatusError as error:
                field = _refused_field(error, body)
                if not field:
                    raise self._explain(error.response.status_code, error.response.text) from None
                left_out.add(field)
            except openai.APIConnectionError as error:
                cause = self._quote(str(error.__cause__ or "") or str(error))
                tries = self._settings.retries + 1
                raise EpisodeError(f"The endpoint failed {tries} times; the last time: {cause}") from None
            else:
                self._give_up(left_out - self._refused_fields)
                return read_completion(answer, with_calls="tools" in body, turn=prompt.turn)

    def _request(self, prompt: Prompt, limit: int, left_out: set[str]) -> dict[str, Any]:
        body: dict[str, Any] = {"tools": prompt.tools or None} | self._body | {"messages": prompt.messages}
        if "max_tokens" in left_out:
            body.setdefault("max_completion_tokens", limit)
        body = {name: value for name, value in body.items() if value is not None and name not in left_out}
        for name in body.keys() & _LIMITS:
            body[name] = limit
        if prompt.rewrite_budget and "tools" in body:
            body["tool_choice"] = "none"
        return body

    def _give_up(self, fields: set[str]) -> None:
        self._refused_fields |= fields
        for field in fields & _DISPENSABLE.keys():
            self.refused.update(_DISPENSABLE[field])
            self._warn(
                f"Warning: the endpoint refuses {field} {self._body[field]}, so the model plays with its own default. "
                "The result records that."
            )

    def _explain(self, status: int, text: str) -> MinigridError:
        if status in (401, 403):
            return RunError(f"The endpoint refused the key. Put it in ${self._settings.api_key_env}.")
        said = f"gave HTTP {status}: {self._quote(text)}"
        if status == 404 or 300 <= status < 400:
            return RunError(f"{self._client.base_url}chat/completions {said} Check the base_url and the model.")
        if status in _BAD_REQUEST:
            return _BadRequest(f"The endpoint {said}")
        return EpisodeError(f"The endpoint {said}")

    def _quote(self, text: str) -> str:
        return one_line(masked(text, self._key))


def _was_still_thinking(reply: Reply, limit: int) -> bool:
    """When it met our limit, that is, and not the end of the endpoint's window."""
    met_limit = reply.cut_off and (not reply.usage or reply.usage[1] >= 0.9 * limit)
    return met_limit and not without_thoughts(reply.text)


def _refused_field(error: openai.APIStatusError, body: dict[str, Any]) -> str | None:
    """Endpoints agree on no code for this, but each names the field. A value out of range is the user's to mend."""
    if error.status_code not in _BAD_REQUEST or str(error.code).startswith(("invalid_value", "decimal_")):
        return None
    if "max_tokens" in body and error.param == "max_tokens" and str(error.code).startswith("unsupported"):
        return "max_tokens"
    said = error.param or error.response.text
    return next((field for field in _DISPENSABLE if field in body and field in said), None)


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
            read_completion(response.content)
        return response
