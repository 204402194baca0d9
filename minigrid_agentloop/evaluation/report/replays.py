"""The episodes that the report can step through: as many of every kind as a small file has room for."""

import json
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.pictures import to_base64
from minigrid_agentloop.episode.types import Episode, Observation, Turn
from minigrid_agentloop.evaluation.replay import FRAME, exchanges, frames_of, likeliest
from minigrid_agentloop.evaluation.report.entries import Entry
from minigrid_agentloop.rl.scores import counted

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
    games = {entry.name: Settings().with_values(entry.settings.values(Role.EXPORTED)).env for entry in entries}
    async with AsyncExitStack() as stack:
        opened: dict[str, EnvServer] = {}
        for game in games.values():
            if repr(game) not in opened:
                opened[repr(game)] = await stack.enter_async_context(EnvServer(url, game))
        return await _gather(entries, {name: opened[repr(game)] for name, game in games.items()})


async def _gather(entries: list[Entry], servers: dict[str, EnvServer]) -> Replays:
    """Take one of each entry, level and outcome in turn, so that a rare outcome is not crowded out."""
    kinds = [[(entry, *each) for each in kept] for entry in entries for kept in entry.kept.values()]
    replays = Replays([], 0)
    size = 0
    moves = 0
    for entry, sample, episode in filter(None, chain.from_iterable(zip_longest(*kinds))):
        turns = [turn for _, turn in exchanges(episode)]
        own_moves = sum(move.steps for turn in turns[:MAX_TURNS] for move in turn.moves)
        if moves + own_moves > MAX_MOVES:
            continue
        moves += own_moves
        shown = _shown(entry, sample, episode, await _frames(servers[entry.name], episode))
        size += len(embed(shown))
        if size > MAX_BYTES:
            break
        replays.episodes.append(shown)
        texts = (text for turn in turns for text in (turn.observation, turn.reply.reasoning, turn.reply.text))
        replays.shortened += len(turns) > MAX_TURNS or any(len(text) > MAX_CHARACTERS for text in texts)
    return replays


def embed(data: Any) -> str:
    """JSON for a script element, which any `<` in it could end early."""
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


async def _frames(server: EnvServer, episode: Episode) -> list[Observation] | None:
    if episode.task.level.startswith("XLand"):  # it has no pictures, and to find that out could start a download
        return None
    return await frames_of(server, episode, MAX_TURNS)


def _shown(entry: Entry, sample: int, episode: Episode, seen: list[Observation] | None) -> dict[str, Any]:
    turns = exchanges(episode)
    left_out = counted(len(turns) - MAX_TURNS, "more turn")
    return {
        "policy": entry.name,
        "level": episode.task.level,
        "seed": str(episode.task.seed),
        "sample": sample,
        "outcome": episode.stop_reason.replace("_", " "),
        "reward": episode.reward,
        "parts": episode.reward_parts,
        "error": episode.error,
        "attempts": [
            {"mission": _clip(attempt.mission), "notebook": _clip(attempt.notebook or "")}
            for attempt in episode.attempts
        ],
        "ending": f"[left out: {left_out}]" if len(turns) > MAX_TURNS else _clip(episode.final_observation),
        "frames": seen and [each.fields[FRAME] for each in seen],
        "pictures": [each.picture and to_base64(each.picture) for each in seen or ()],
        "has_pictures": entry.settings.env.has_pictures,
        "turns": [_turn_shown(attempt, turn) for attempt, turn in turns[:MAX_TURNS]],
    }


def _turn_shown(attempt: int, turn: Turn) -> dict[str, Any]:
    return {
        "attempt": attempt,
        "observation": _clip(turn.observation),
        "reasoning": _clip(turn.reply.reasoning),
        "reply": _clip(turn.reply.text),
        "readable": turn.readable,
        "cut_off": turn.reply.cut_off,
        "probabilities": likeliest(turn.reply),
        "commands": [move.command for move in turn.moves],
        "reward": sum(move.reward for move in turn.moves),
    }


def _clip(text: str) -> str:
    """Keep both ends: a reply's answer is at its end."""
    if len(text) <= MAX_CHARACTERS:
        return text
    half = MAX_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters are left out]\n{text[-half:]}"
