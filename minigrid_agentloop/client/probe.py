"""Finding out whether a server does what training relies on. One that does not can look perfectly healthy."""

import asyncio
import time
from contextlib import suppress

from minigrid_agentloop.client.connection import Connection
from minigrid_agentloop.client.dialect import VARIANT
from minigrid_agentloop.client.errors import NothingListening, Refused, ServerFull, Unreachable
from minigrid_agentloop.client.remote import EnvServer, get_json
from minigrid_agentloop.config.address import parse_address, read_token
from minigrid_agentloop.config.settings import AttemptSettings, EnvSettings
from minigrid_agentloop.episode.types import Observation, Task
from minigrid_agentloop.errors import ConfigError, EpisodeError, one_line

_SEEDS = range(4)
_SECONDS_TO_LISTEN = 10
_MOVES = ["turn left", "go forward", "turn right", "turn right", "go forward"]
_UNLIKE_LEVELS = ("OpenDoor", "PutNextLocal")


async def check_listening(url: str, settings: EnvSettings) -> None:
    """Where not even a proxy takes the connection, a person who is waiting need not sit out `outage_timeout`."""
    address = parse_address(url, read_token(settings.token_env))
    give_up_at = time.monotonic() + _SECONDS_TO_LISTEN
    while True:
        try:
            await get_json(address, "/health", _SECONDS_TO_LISTEN)
        except NothingListening as error:
            if time.monotonic() > give_up_at:
                raise ConfigError(
                    f"Cannot connect to {address} ({error}). Start it, or check minigrid.env.url."
                ) from None
            await asyncio.sleep(0.5)
            continue
        except Unreachable:
            pass  # something answers, and may be waking up
        return


async def check_levels(server: EnvServer, levels: list[str]) -> str:
    for level in levels:
        try:
            (first,) = await _trace(server, Task(level, 0), [])
        except Refused as error:
            raise ConfigError(f"The server cannot start {level}. {error}") from None
        played = str(first.fields.get("level_name") or level)
        if server.settings.level_args and _letters(level) not in _letters(played):
            return _ignored(server, "level", f"was asked for {level} and says that it plays {one_line(played, 60)}")
    if not server.settings.level_args:
        if len(levels) > 1:
            raise ConfigError("minigrid.env.level_args is empty, so the server cannot be told which level to play.")
        return "not sent"
    other = next(name for name in _UNLIKE_LEVELS if not _letters(levels[0]).startswith(_letters(name)))
    with suppress(Refused):  # refusing another level shows that it was read
        if await _traces(server, levels[0], []) == await _traces(server, other, []):
            return _ignored(server, "level", f"gives the same start for {levels[0]} as for {other}")
    return "honoured"


async def check_seeds(server: EnvServer, level: str, commands: list[str]) -> str:
    """Play a few moves too: some games hide what the seed chose until then."""
    if server.settings.actions == "skills":
        commands = ["explore"]
    commands = commands[:3] or _MOVES
    first = await _traces(server, level, commands)
    again = await _traces(server, level, commands)
    if first != again:
        return _ignored(server, "seed", "plays differently twice from one seed")
    if all(trace == first[0] for trace in first):
        if server.settings.url is None or first[0][0].state_hash:
            return f"warning: {level} began alike for {len(first)} seeds, so held-out seeds may not be new tasks"
        return _ignored(server, "seed", f"plays {level} alike for every seed")
    return "honoured"


async def check_variants(server: EnvServer, attempts: AttemptSettings) -> None:
    if attempts.count > 1 and attempts.new_layout and VARIANT not in (await server.wake()).offers:
        raise ConfigError("This server cannot give a task another layout. Set minigrid.attempts.new_layout=false.")


async def count_sessions(server: EnvServer, wanted: int) -> int:
    """Return how many sessions the server grants at once, up to `wanted`."""
    await server.pool.close()
    await asyncio.sleep(0.1)  # the server frees a session a moment after its socket closes
    connections: list[Connection] = []
    try:
        while len(connections) < wanted:
            opening = [Connection.open(server.address, server.settings.call_timeout) for _ in range(min(8, wanted))]
            results = await asyncio.gather(*opening, return_exceptions=True)
            connections += [result for result in results if isinstance(result, Connection)]
            if any(isinstance(result, ServerFull) for result in results):
                break
            for result in results:
                if isinstance(result, BaseException):
                    raise result
    finally:
        await asyncio.gather(*(connection.close() for connection in connections))
    return min(len(connections), wanted)


async def _traces(server: EnvServer, level: str, commands: list[str]) -> list[list[Observation]]:
    return [await _trace(server, Task(level, seed), commands) for seed in _SEEDS]


async def _trace(server: EnvServer, task: Task, commands: list[str]) -> list[Observation]:
    with server.environment() as env:
        trace = [await env.reset(task)]
        for command in commands:
            if trace[-1].done:
                break
            try:
                trace.append(await env.step(command))
            except EpisodeError as error:
                raise ConfigError(f"The action {command!r} failed. {error} Check minigrid.env.action_field.") from None
        await env.confirm()
    return trace


def _ignored(server: EnvServer, what: str, evidence: str) -> str:
    if what in server.settings.allow_ignored:
        return f"warning: the server {evidence}, which minigrid.env.allow_ignored accepts"
    key = "seed_arg" if what == "seed" else "level_args"
    raise ConfigError(
        f"The server ignores the {what}: it {evidence}. If it calls the argument something else, set "
        f"minigrid.env.{key}. To go on regardless, add 'minigrid.env.allow_ignored=[{what}]'."
    )


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
