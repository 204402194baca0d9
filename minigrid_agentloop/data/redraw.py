"""Logs hold no pictures. Where a model is to see a logged episode, the server draws them again."""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import replace

from minigrid_agentloop.client.bundled import server_url
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.settings import EnvSettings
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.errors import ConfigError


def with_pictures(episodes: Iterable[Episode], settings: EnvSettings) -> Iterator[Episode]:
    """For episodes of one attempt, as demonstrations are."""
    if not settings.has_pictures:
        yield from episodes
        return
    with server_url(settings) as url, asyncio.Runner() as runner:
        server = EnvServer(url(), settings)
        try:
            for episode in episodes:
                yield runner.run(_redraw(server, episode))
        finally:
            runner.run(server.pool.close())


async def _redraw(server: EnvServer, episode: Episode) -> Episode:
    turns = []
    with server.environment() as env:
        seen = await env.reset(episode.task)
        for turn in episode.turns:
            if seen.done or (seen.state_hash, seen.mission) != (turn.state, episode.mission):
                raise ConfigError(
                    f"Seed {episode.task.seed} of {episode.task.level} plays otherwise than it was logged, so its "
                    "pictures cannot be drawn again. Use the server and the minigrid.env settings that made the log."
                )
            turns.append(replace(turn, picture=seen.picture))
            for move in turn.moves:
                seen = await env.step(move.command)
        await env.confirm()
    return replace(episode, turns=turns)
