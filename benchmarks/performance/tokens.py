"""The tokens that the trainer reads for the bot's episodes."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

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
from minigrid_agentloop.policies.bot import ADVICE, BotPolicy, BotTeacher
from minigrid_agentloop.server.levels import SUITES
from minigrid_agentloop.training.prefix_tree import PrefixTree, alike_together
from tests.conftest import SMOLLM
from tests.support.servers import bundled_server

_SEEDS, _GROUP, _BATCH = 20, 8, 32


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

    with bundled_server() as server:
        groups = asyncio.run(_play_groups(server.url, settings))
    whole, computed = _with_shared_prefixes(groups, PromptFormat(settings, tokenizer))
    yield (
        "Tokens through the trainer, for short episodes with the `l40s` prompt, in its micro-batches",
        f"each sequence whole: {whole:,}",
        f"{computed:,}, {whole / computed:.2f} times fewer",
    )


def _with_shared_prefixes(episodes: list[Episode], prompt_format: PromptFormat) -> tuple[int, int]:
    whole = computed = 0
    for start in range(0, len(episodes), _BATCH):
        rows = [row for episode in episodes[start : start + _BATCH] for row in to_sequences(episode, prompt_format)]
        ids, count = [row.prompt_ids + row.response_ids for row in rows], _tokens(rows)
        limit = prompt_format.context.max_tokens
        parts = alike_together(ids, limit)
        whole += count
        computed += sum(len(PrefixTree.of([ids[place] for place in part], "cpu").token_ids) for part in parts)
    return whole, computed


async def _play_groups(url: str, settings: Settings) -> list[Episode]:
    """Of the recipe's level, by a bot that stumbles in a fifth of its turns, so that a group's episodes differ."""
    rules, episodes = Rules.from_settings(settings), []
    async with EnvServer(url, settings.env) as server:
        for task, member in product(tasks(settings.levels[0], "train", _SEEDS), range(_GROUP)):
            with server.environment(ADVICE) as env:
                episode = await play(task, env, BotTeacher(rules.prompt_format, 0.2, member), rules)
            turns = [replace(turn, reply=replace(turn.reply, trained=True)) for turn in episode.turns]
            episodes.append(replace(episode, turns=turns))
    return episodes


def _tokens(rows: list[TokenSequence]) -> int:
    return sum(len(row.prompt_ids) + len(row.response_ids) for row in rows)


async def _play(url: str, settings: Settings) -> list[Episode]:
    rules, episodes = Rules.from_settings(settings), []
    async with EnvServer(url, settings.env) as server:
        for task in (task for level in SUITES["ladder"] for task in tasks(level, "train", _SEEDS)):
            with server.environment(ADVICE) as env:
                episodes.append(await play(task, env, BotPolicy(rules.prompt_format), rules))
    return episodes
