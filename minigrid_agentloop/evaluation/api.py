"""`evaluate`, for a policy that is a Python function."""

import asyncio
import inspect
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any

from anyio.from_thread import start_blocking_portal

from minigrid_agentloop.client.bundled import server_url
from minigrid_agentloop.config.compose import load_config
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.levels import level_names, notes_on_shared_names
from minigrid_agentloop.episode.play import Rules
from minigrid_agentloop.episode.prompts import unfilled_placeholders
from minigrid_agentloop.episode.types import Policy, Prompt, Reply
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.evaluation.run import evaluate_player
from minigrid_agentloop.evaluation.setup import Player
from minigrid_agentloop.storage import digests
from minigrid_agentloop.storage.run_folder import EPISODES

ReplyFunction = Callable[[list[dict[str, Any]]], str | Awaitable[str]]


def evaluate(
    policy: ReplyFunction,
    levels: str | Sequence[str],
    episodes: int = 100,
    *,
    overrides: Sequence[str] = (),
    out_dir: str | PathLike[str] | None = None,
    concurrency: int = 1,
) -> dict[str, Any]:
    """Play `policy` on held-out seeds, and return what `summary.json` holds. It works inside a running event loop.

    >>> summary = evaluate(lambda messages: "go forward", "GoToObj", episodes=20)
    >>> summary["levels"]["GoToObj"]["episodes"]
    20

    Args:
        policy: Takes the conversation as a list of `{"role": ..., "content": ...}`, and returns the reply's text.
            It may be `async`. An exception that it raises ends the evaluation and reaches you.
        levels: A level, a suite, or a list of either.
        episodes: The number of episodes for each level.
        overrides: Settings as on the command line, such as `["minigrid.prompt.format=thought"]`.
        out_dir: A new folder that keeps the episodes, for `load_episodes` and `minigrid-agentloop report`.
        concurrency: The episodes that are played at once. Above 1, a plain function is called from several threads.

    Raises:
        MinigridError: A setting cannot be used, or the server is down. An episode that fails by itself is counted
            under `errors` in the summary.
    """
    if not callable(policy):
        raise ConfigError("The policy must be a function from chat messages to a reply. For a model, use `eval`.")
    if out_dir and Path(out_dir, EPISODES).expanduser().exists():
        # A function may depend on what no digest sees, such as a model or a server, so resuming could mix two.
        raise ConfigError(f"{out_dir} already holds episodes. Choose another out_dir, or delete that folder.")
    settings = _settings(levels, episodes, overrides, concurrency)
    name = settings.eval.name or getattr(policy, "__name__", "function")
    player = Player(name, settings.eval.kind or "function", function=digests.of_function(policy, name))
    with tempfile.TemporaryDirectory() as scratch, server_url(settings.env) as url, start_blocking_portal() as portal:
        folder = Path(out_dir or scratch).expanduser().resolve()
        try:  # the portal's event loop is in a thread of its own, since the caller's may be running
            _, summary = portal.call(evaluate_player, url(), settings, player, _opened(policy, settings), folder, _say)
        except _PolicyRaised as raised:
            raise raised.args[0] from None
    return summary


def _settings(levels: str | Sequence[str], episodes: int, overrides: Sequence[str], concurrency: int) -> Settings:
    config = load_config(["~recipe", *([overrides] if isinstance(overrides, str) else overrides)])
    for key in ("levels", "out_dir", "eval.episodes", "eval.concurrency", "eval.policy", "eval.model"):
        if config.was_typed(f"minigrid.{key}"):
            raise ConfigError(f"minigrid.{key} cannot be an override of `evaluate`. Use the function's arguments.")
    for warning in unfilled_placeholders(config.settings):
        _say(warning)
    chosen = config.settings.with_values({"levels": levels, "eval.episodes": episodes, "eval.concurrency": concurrency})
    names = level_names(chosen)
    for note in notes_on_shared_names(names):
        print(note)
    return chosen.with_values({"levels": names})


def _say(text: str) -> None:
    """A notebook is spared the command's progress lines."""
    if text.startswith(("Warning", "Waiting")):
        print(text)


class _PolicyRaised(Exception):
    """Carries the function's exception past `play`, which would take a TimeoutError for the episode's own."""


@contextmanager
def _carrying_exceptions() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _PolicyRaised(error) from None


class _FunctionPolicy:
    def __init__(self, function: ReplyFunction) -> None:
        self._function = function

    async def reply(self, prompt: Prompt) -> Reply:
        messages = deepcopy(prompt.messages)  # the function may change what it is given
        answer = await asyncio.to_thread(self._call, messages)
        with _carrying_exceptions():
            text = await answer if inspect.isawaitable(answer) else answer
        if not isinstance(text, str):
            raise ConfigError(f"The policy returned a {type(text).__name__}. Return the reply's text, as a str.")
        return Reply(text)

    def _call(self, messages: list[dict[str, Any]]) -> str | Awaitable[str]:
        with _carrying_exceptions():
            return self._function(messages)


@asynccontextmanager
async def _opened(function: ReplyFunction, settings: Settings) -> AsyncIterator[tuple[Policy, Rules]]:
    yield _FunctionPolicy(function), Rules.from_settings(settings)
