"""A server as a source of environments that survive lost connections."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from minigrid_agentloop.client.connection import Connection
from minigrid_agentloop.client.dialect import Dialect
from minigrid_agentloop.client.environment import RemoteEnvironment
from minigrid_agentloop.client.errors import (
    NotFound,
    NothingListening,
    ServerDown,
    ServerFull,
    SpaceNotFound,
    Unauthorized,
    Unreachable,
)
from minigrid_agentloop.client.pool import Pool, backoff
from minigrid_agentloop.config.address import Address, parse_address, read_token
from minigrid_agentloop.config.masking import masked
from minigrid_agentloop.config.settings import EnvSettings
from minigrid_agentloop.errors import ConfigError, one_line

# A Space that has answered only 404 so many times, over a few seconds, is not merely waking up.
_MOST_NOT_FOUND = 8


class EnvServer:
    """One for each process and event loop. With `was_up`, the run has reached the server before."""

    def __init__(self, url: str, settings: EnvSettings, is_bundled: bool = False, was_up: bool = False) -> None:
        self.address = parse_address(url, read_token(settings.token_env))
        self.settings = settings
        self.pool = Pool(self.address, settings, is_bundled)
        self._was_up = was_up
        self._dialect: asyncio.Task[Dialect] | None = None

    async def wake(self, on_wait: Callable[[str], None] = lambda _: None) -> Dialect:
        """Wait for the server to be up, and learn its field names. All callers share one attempt."""
        if self._dialect is None:
            self._dialect = asyncio.create_task(self._learn_dialect(on_wait))
        return await asyncio.shield(self._dialect)

    @contextmanager
    def environment(self, *extras: str, plain: bool = False) -> Iterator[RemoteEnvironment]:
        async def dialect() -> Dialect:
            learned = await self.wake()
            return learned.plain() if plain else learned

        env = RemoteEnvironment(self.pool, dialect, extras)
        try:
            yield env
        finally:
            env.release()

    async def __aenter__(self) -> "EnvServer":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.pool.close()

    async def _learn_dialect(self, on_wait: Callable[[str], None]) -> Dialect:
        settings = self.settings
        give_up_at = time.monotonic() + settings.outage_timeout
        failures = 0
        may_be_missing = not self._was_up
        announced = False
        while True:
            try:
                return Dialect.from_schema(settings, await self._schema())
            except Unreachable as error:
                may_be_missing = may_be_missing and isinstance(error, SpaceNotFound)
                if may_be_missing and failures + 1 >= _MOST_NOT_FOUND:
                    raise ServerDown(f"Cannot find {self.address}: {error}.") from None
                if time.monotonic() > give_up_at:
                    raise ServerDown(
                        f"{self.address} has been unreachable for {settings.outage_timeout:g} s ({error}). "
                        "Check minigrid.env.url, or raise minigrid.env.outage_timeout."
                    ) from None
                if not may_be_missing and not announced:
                    on_wait(f"{error}; for up to {settings.outage_timeout:g} s")
                    announced = True
            await asyncio.sleep(backoff(failures))
            failures += 1

    async def _schema(self) -> dict[str, Any]:
        """It is empty where the settings name both fields, or the server has none."""
        address = self.address
        timeout = self.settings.call_timeout
        if not (self.settings.action_field and self.settings.text_field):
            with suppress(NotFound):
                return await get_json(address, "/schema", timeout)
            await get_json(address, "/health", timeout)
            with suppress(NotFound):  # it may have woken between the two
                return await get_json(address, "/schema", timeout)
        else:
            await get_json(address, "/health", timeout)
        await self._check_it_has_sessions()
        return {}

    async def _check_it_has_sessions(self) -> None:
        """A server without the route /ws answers 403, as one does that wants a token."""
        try:
            with suppress(ServerFull):
                self.pool.release(await Connection.open(self.address, self.settings.call_timeout))
        except Unauthorized:
            try:
                await get_json(self.address, "/schema", self.settings.call_timeout)
            except NotFound:
                raise ConfigError(
                    f"{self.address} has neither /schema nor /ws, so its OpenEnv is too old. "
                    "Upgrade the server to a release with WebSocket sessions, such as openenv 0.10."
                ) from None
            raise


async def get_json(address: Address, route: str, timeout: float) -> dict[str, Any]:
    """A Space that is waking up answers with errors or with a page of HTML; both count as unreachable."""
    try:
        async with asyncio.timeout(timeout), httpx.AsyncClient(**address.http_options) as client:
            response = await client.get(address.url("http", route), headers=address.headers, timeout=None)
        if response.status_code in (401, 403):
            raise Unauthorized(address)
        if response.status_code == 404 and address.is_space:
            raise SpaceNotFound(route, has_token=bool(address.token))
        if response.status_code == 404:
            raise NotFound(f"{route} gave HTTP 404")
        body = response.json() if response.is_success else None
        if isinstance(body, dict):
            return body
        raise Unreachable(f"{route} gave HTTP {response.status_code}")
    except ValueError:
        raise Unreachable(f"{route} did not give JSON") from None
    except (httpx.HTTPError, TimeoutError) as error:
        kind = NothingListening if isinstance(error, httpx.ConnectError) else Unreachable
        raise kind(one_line(masked(str(error), address.token)) or type(error).__name__) from None
