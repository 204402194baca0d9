"""The tokens that the trainer reads for the bot's episodes."""

import asyncio
from collections.abc import Iterator

from transformers import AutoTokenizer

from benchmarks.performance.load import Row
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.compose import load_config
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.splits import tasks
from minigrid_agentloop.episode.play import Rules, play
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.sequences import TokenSequence, to_sequences
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.policies.bot import ADVICE, BotPolicy
from minigrid_agentloop.server.levels import SUITES
from tests.conftest import SMOLLM
from tests.support.servers import bundled_server

_SEEDS = 20


def measure() -> Iterator[Row]:
    settings, tokenizer = load_config(["recipe=l40s"]).settings, AutoTokenizer.from_pretrained(SMOLLM)
    with bundled_server() as server:
        episodes = asyncio.run(_play(server.url, settings))

    def rows(**limits: int) -> list[TokenSequence]:
        prompt_format = PromptFormat(settings.with_values({f"context.{k}": v for k, v in limits.items()}), tokenizer)
        return [row for episode in episodes for row in to_sequences(episode, prompt_format)]

    ours = _tokens(shipped := rows())
    # Each reply as a row of its own, after the very prompt that it had in ours.
    same_history = sum(
        len(row.prompt_ids) + end
        for row in shipped
        for end, (bit, following) in enumerate(zip(row.mask, [*row.mask[1:], 0], strict=True), start=1)
        if bit and not following
    )
    least_history = _tokens(rows(max_turns=1))
    yield (
        f"Tokens through the trainer, for the bot's `ladder` ({_SEEDS} seeds a level), with the `l40s` prompts",
        f"a row for each turn: {same_history:,} with the same history, "
        f"{least_history:,} with the last {settings.context.keep_turns} turns",
        f"{ours:,}, {same_history / ours:.1f} and {least_history / ours:.1f} times fewer",
    )


def _tokens(rows: list[TokenSequence]) -> int:
    return sum(len(row.prompt_ids) + len(row.response_ids) for row in rows)


async def _play(url: str, settings: Settings) -> list[Episode]:
    rules, episodes = Rules.from_settings(settings), []
    async with EnvServer(url, settings.env) as server:
        for task in (task for level in SUITES["ladder"] for task in tasks(level, "train", _SEEDS)):
            with server.environment(ADVICE) as env:
                episodes.append(await play(task, env, BotPolicy(rules.prompt_format), rules))
    return episodes
