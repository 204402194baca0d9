"""One episode on a server. A fault of the connection ends in a replay or an error, and never in another's answer."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeVar

from minigrid_agentloop.client.connection import Connection
from minigrid_agentloop.client.dialect import Dialect
from minigrid_agentloop.client.errors import Refused, ServerFull, Unreachable
from minigrid_agentloop.client.pool import Pool, backoff
from minigrid_agentloop.episode.types import Observation, Task
from minigrid_agentloop.errors import EpisodeError

# Tries at one call on connections that opened and then failed. A server that is away is the pool's to wait for.
MAX_TRIES = 8
Result = TypeVar("Result")


class RemoteEnvironment:
    """On a new connection it replays its requests, and goes on only if the answers are the same."""

    def __init__(self, pool: Pool, wake: Callable[[], Awaitable[Dialect]], extras: tuple[str, ...]) -> None:
        self._pool = pool
        self._wake = wake
        self._extras = extras
        self._connection: Connection | None = None
        self._history: list[tuple[str, dict[str, Any], Observation]] = []
        self.seconds_queueing = self.seconds_answering = 0.0

    @property
    def last_seen(self) -> Observation:
        return self._history[-1][2]

    async def reset(self, task: Task, variant: int = 0, *extras: str) -> Observation:
        self._history.clear()
        self._dialect = await self._wake()
        return await self._call("reset", self._dialect.reset(task, variant, self._extras + extras))

    async def step(self, command: str) -> Observation:
        earlier_text = self.last_seen.text
        seen = await self._call("step", self._dialect.step(command))
        if self._dialect.settings.cumulative_text:
            return replace(seen, text=seen.text.removeprefix(earlier_text).strip())
        return seen

    async def confirm(self) -> None:
        await self._on_a_connection("last check", Connection.check_in_step)

    def release(self) -> None:
        if self._connection:
            self._pool.release(self._connection)
        self._connection = None

    async def _call(self, kind: str, request: dict[str, Any]) -> Observation:
        before = self.last_seen if self._history else None
        seen = await self._on_a_connection(kind, lambda connection: self._ask(connection, kind, request, before))
        self._history.append((kind, request, seen))
        return seen

    async def _on_a_connection(self, what: str, use: Callable[[Connection], Awaitable[Result]]) -> Result:
        for failures in range(MAX_TRIES):
            began = time.perf_counter()
            try:
                if self._connection is None:
                    self._connection = await self._pool.acquire()
                    await self._replay(self._connection)
                asked = time.perf_counter()
                result = await use(self._connection)
            except (Unreachable, ServerFull) as error:
                cause = error
                self._connection = None
                await asyncio.sleep(backoff(failures))
                self.seconds_queueing += time.perf_counter() - began
            else:
                self.seconds_queueing += asked - began
                self.seconds_answering += time.perf_counter() - asked
                return result
        raise EpisodeError(f"A {what} failed on {MAX_TRIES} connections in a row; the last time, {cause}.")

    async def _ask(
        self, connection: Connection, kind: str, request: dict[str, Any], before: Observation | None
    ) -> Observation:
        try:
            answer = await connection.call(kind, request)
        except Refused:
            await connection.check_in_step()  # the refusal may be a stray one, with our answer still to come
            raise
        if kind == "reset":  # an earlier episode may have left a frame on this connection
            await connection.check_in_step()
        seen = self._dialect.read(answer)
        if not self._dialect.follows(seen, before, request):
            connection.drop()
            raise Unreachable("the server's answer was to another step")
        return seen

    async def _replay(self, connection: Connection) -> None:
        before = None
        for kind, request, seen in self._history:
            if await self._ask(connection, kind, request, before) != seen:
                raise EpisodeError("On a new connection, the same seed and actions led to something else.")
            before = seen
