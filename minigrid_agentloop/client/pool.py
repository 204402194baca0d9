"""Connections that episodes share, and the line in which they wait when the server is full or away."""

import asyncio
import random
import time
from contextlib import suppress

from minigrid_agentloop.client.connection import Connection
from minigrid_agentloop.client.errors import ServerDown, ServerFull, Unreachable
from minigrid_agentloop.config.address import Address
from minigrid_agentloop.config.settings import EnvSettings

# An idle connection holds a session that another worker may be waiting for, so it is not kept for long.
LINGER_SECONDS = 1.0
_LINGER_ON_OUR_OWN = 300.0  # the bundled server has sessions to spare, so they last from step to step
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0


def backoff(failures: int) -> float:
    """Seconds to wait after so many failures in a row, with jitter so that workers do not retry in step."""
    return min(_FIRST_PAUSE * 2 ** min(failures, 16), _LONGEST_PAUSE) * random.uniform(0.5, 1.0)


class Pool:
    def __init__(self, address: Address, settings: EnvSettings, is_bundled: bool = False) -> None:
        self._linger = _LINGER_ON_OUR_OWN if is_bundled else LINGER_SECONDS
        self._address = address
        self._settings = settings
        self._idle: dict[Connection, asyncio.TimerHandle] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._line = asyncio.Lock()  # first come, first served; only the head tries to connect
        self._released = asyncio.Event()
        self._failures = 0
        self._next_try = 0.0
        self._gave_up: str | None = None

    async def acquire(self) -> Connection:
        if not self._line.locked() and not self._gave_up:
            with suppress(ServerFull, Unreachable):
                return self._take_idle() or await self._connect()
        async with self._line:
            return await self._wait_for_session()

    def release(self, connection: Connection) -> None:
        if connection.usable:
            self._idle[connection] = asyncio.get_running_loop().call_later(self._linger, self._retire, connection)
            self._released.set()

    async def close(self) -> None:
        for connection in list(self._idle):
            self._retire(connection)
        await asyncio.gather(*self._closing)

    async def _wait_for_session(self) -> Connection:
        settings = self._settings
        waiting_since = last_answer = time.monotonic()
        while not self._gave_up:
            if connection := self._take_idle():
                return connection
            if await self._pause():
                continue
            try:
                return await self._connect()
            except ServerFull:
                last_answer = time.monotonic()
                if last_answer - waiting_since > settings.queue_timeout:
                    self._gave_up = (
                        f"{self._address} has had no free session for {settings.queue_timeout:g} s. "
                        "Raise its capacity, or minigrid.env.queue_timeout."
                    )
            except Unreachable as error:
                if time.monotonic() - last_answer > settings.outage_timeout:
                    self._gave_up = (
                        f"{self._address} has been unreachable for {settings.outage_timeout:g} s ({error}). "
                        "Bring it back, or raise minigrid.env.outage_timeout."
                    )
        raise ServerDown(self._gave_up)

    async def _pause(self) -> bool:
        """Wait until the next try is due. Return whether a connection was released first."""
        self._released.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._next_try - time.monotonic()):
                await self._released.wait()
        return self._released.is_set()

    async def _connect(self) -> Connection:
        try:
            connection = await Connection.open(self._address, self._settings.call_timeout)
        except (ServerFull, Unreachable):
            if time.monotonic() >= self._next_try:  # a burst of refusals counts once
                self._next_try = time.monotonic() + backoff(self._failures)
                self._failures += 1
            raise
        self._failures = 0
        self._next_try = 0.0
        return connection

    def _take_idle(self) -> Connection | None:
        if not self._idle:
            return None
        connection, retirement = self._idle.popitem()
        retirement.cancel()
        return connection

    def _retire(self, connection: Connection) -> None:
        self._idle.pop(connection).cancel()
        task = asyncio.create_task(connection.close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
