"""The episodes that the report can step through: as many of every kind as a small file has room for."""

import json
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.types import Episode, Turn
from minigrid_agentloop.evaluation.replay import exchanges, frames_of, likeliest
from minigrid_agentloop.evaluation.report.sources import Entry

MAX_BYTES = 12_000_000
MAX_MOVES = 8_000  # each move is played again, so this is a limit of time
MAX_TURNS = 300
MAX_CHARACTERS = 2_000


@dataclass
class Replays:
    episodes: list[dict[str, Any]]
    shortened: int


async def gather_replays(entries: list[Entry], url: str) -> Replays:
    """Frames always come from the bundled server: a report asks nothing of an address that it found in a file."""
    games = {entry.name: Settings().with_values(entry.settings.values(Role.PAIRED)).env for entry in entries}
    async with AsyncExitStack() as stack:
        opened: dict[str, EnvServer] = {}
        for game in games.values():
            if repr(game) not in opened:
                opened[repr(game)] = await stack.enter_async_context(EnvServer(url, game))
        return await _gather(entries, {name: opened[repr(game)] for name, game in games.items()})


async def _gather(entries: list[Entry], servers: dict[str, EnvServer]) -> Replays:
    """Take one of each entry, level and outcome in turn, so that a rare outcome is not crowded out."""
    kinds = [[(entry, episode) for episode in samples] for entry in entries for samples in entry.samples.values()]
    replays = Replays([], 0)
    size = 0
    moves = 0
    for entry, episode in (pair for one_of_each in zip_longest(*kinds) for pair in one_of_each if pair):
        turns = exchanges(episode)
        own_moves = sum(move.steps for turn in turns[:MAX_TURNS] for move in turn.moves)
        if moves + own_moves > MAX_MOVES:
            continue
        moves += own_moves
        shown = _shown(entry, episode, turns, await _frames(servers[entry.name], episode))
        size += len(embed(shown))
        if size > MAX_BYTES:
            break
        replays.episodes.append(shown)
        texts = (text for turn in turns for text in (turn.observation, turn.reply.text))
        replays.shortened += len(turns) > MAX_TURNS or any(len(text) > MAX_CHARACTERS for text in texts)
    return replays


def embed(data: Any) -> str:
    """JSON for a script element, which any `<` in it could end early."""
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


async def _frames(server: EnvServer, episode: Episode) -> list[dict[str, Any]] | None:
    if episode.task.level.startswith("XLand"):  # it has no pictures, and to find that out could start a download
        return None
    return await frames_of(server, episode, MAX_TURNS)


def _shown(entry: Entry, episode: Episode, turns: list[Turn], frames: list[dict[str, Any]] | None) -> dict[str, Any]:
    left_out = max(0, len(turns) - MAX_TURNS)
    return {
        "policy": entry.name,
        "level": episode.task.level,
        "seed": str(episode.task.seed),
        "outcome": episode.stop_reason.value,
        "reward": episode.reward,
        "parts": episode.reward_parts,
        "error": episode.error,
        "mission": _clip(episode.mission),
        "notebook": _clip(episode.attempts[0].notebook or ""),
        "ending": f"[{left_out} more turns are left out]" if left_out else _clip(episode.final_observation),
        "frames": frames,
        "turns": [
            {
                "observation": _clip(turn.observation),
                "reply": _clip(turn.reply.text),
                "readable": turn.readable,
                "probabilities": likeliest(turn.reply),
                "commands": [move.command for move in turn.moves],
                "reward": sum(move.reward for move in turn.moves),
            }
            for turn in turns[:MAX_TURNS]
        ],
    }


def _clip(text: str) -> str:
    """Keep both ends: a reply's answer is at its end."""
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters are left out]\n{text[-half:]}"
