"""One WebSocket to an OpenEnv server, which is one environment."""

import asyncio
import json
from contextlib import suppress
from typing import Any, Self

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from minigrid_agentloop.client.errors import Refused, ServerFull, Unauthorized, Unreachable
from minigrid_agentloop.config.address import Address
from minigrid_agentloop.config.masking import masked, masked_content
from minigrid_agentloop.errors import one_line

MAX_REPLY_BYTES = 16 * 2**20


class Connection:
    def __init__(self, socket: ClientConnection, address: Address, timeout: float) -> None:
        self._socket = socket
        self._address = address
        self._timeout = timeout
        self.usable = True

    @classmethod
    async def open(cls, address: Address, timeout: float) -> Self:
        try:
            socket = await connect(
                address.url("ws", "/ws"),
                additional_headers=address.headers,
                proxy=None if address.is_loopback else True,
                compression=None,
                max_size=MAX_REPLY_BYTES,
                open_timeout=timeout,
                close_timeout=1,
                # Pings keep proxies from dropping the socket during a long generation. Deadlines find a dead one.
                ping_timeout=None,
            )
        except (OSError, EOFError, WebSocketException) as error:
            if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403):
                raise Unauthorized(address) from None
            raise Unreachable(one_line(masked(str(error), address.token)) or type(error).__name__) from None
        connection = cls(socket, address, timeout)
        # A full server accepts the socket too. Only its first answer tells whether there is a session.
        await connection.check_in_step()
        return connection

    async def check_in_step(self) -> None:
        """Answers carry no request id. After one frame too many, this gets an observation in place of the state."""
        refusal = await self._refusal_of_state()
        # A server need not have a state to show, but then it refuses each time alike. A stray refusal does not repeat.
        if refusal and refusal != await self._refusal_of_state():
            self.drop()
            raise Unreachable("the server sent an error that nobody had asked for")

    async def _refusal_of_state(self) -> str | None:
        try:
            await self.call("state")
        except Refused as error:
            return str(error)
        return None

    async def call(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        request: dict[str, Any] = {"type": kind}
        if data is not None:
            request["data"] = data
        try:
            return self._unwrap(await self._exchange(request), "state" if kind == "state" else "observation")
        except Refused:
            raise
        except BaseException:
            # Replies carry no request id, so after a timeout or a cancellation the next one could be the late one.
            self.drop()
            raise

    def drop(self) -> None:
        self.usable = False
        self._socket.transport.abort()

    async def close(self) -> None:
        self.usable = False
        await self._socket.close()

    async def _exchange(self, request: dict[str, Any]) -> str | bytes:
        try:
            async with asyncio.timeout(self._timeout):
                with suppress(ConnectionClosed):  # what the server said before closing can still be read
                    await self._socket.send(json.dumps(request))
                return await self._socket.recv()
        except TimeoutError:
            raise Unreachable(f"no answer within {self._timeout:g} s (minigrid.env.call_timeout)") from None
        except (OSError, WebSocketException) as error:
            raise Unreachable(f"the connection broke: {one_line(masked(str(error), self._address.token))}") from None

    def _unwrap(self, answer: str | bytes, expected: str) -> dict[str, Any]:
        try:
            text = answer if isinstance(answer, str) else answer.decode()
            message = json.loads(masked_content(text, self._address.token))
            kind = message["type"]
            data = dict(message["data"])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise Unreachable("the answer is not an OpenEnv message") from None
        if kind == expected:
            return data
        if kind != "error":
            raise Unreachable("the server sent a frame that nobody had asked for")
        errors = data["errors"] if isinstance(data.get("errors"), list) else []
        details = [item.get("msg") for item in errors if isinstance(item, dict)]
        said = "; ".join(map(str, [data.get("message"), *details]))
        said = one_line(masked(said, self._address.token))
        if data.get("code") == "CAPACITY_REACHED":
            raise ServerFull(said)
        if data.get("code") in ("SESSION_ERROR", "FACTORY_ERROR"):  # the server closes the socket after these
            raise Unreachable(said)
        raise Refused(said)
