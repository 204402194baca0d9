"""Demonstrations as token sequences, and the order in which they are trained on."""

import random
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.sequences import to_sequences
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import replacing

MAX_TOKENS = 200_000_000  # the sequences are made in memory


def leave_out_long_replies(episodes: list[Episode], prompt_format: PromptFormat) -> int:
    """RL would cut them off, and a sequence keeps no room for them. Return how many there were."""
    codec = prompt_format.require_codec()
    budget = prompt_format.settings.reply_budget
    count = 0
    for turns in (episode.turns for episode in episodes):
        for index, turn in enumerate(turns):
            if turn.reply.trained and len(codec.reply_ids(turn.reply)) > budget:
                turns[index] = replace(turn, reply=replace(turn.reply, trained=False))
                count = count + 1
    return count


def write_sequences(path: Path, episodes: Iterable[Episode], prompt_format: PromptFormat) -> tuple[int, int]:
    """Return the number of sequences and of tokens."""
    ids = []
    masks = []
    pictures = []
    tokens = 0
    for episode in episodes:
        for sequence in to_sequences(episode, prompt_format):
            ids.append(sequence.prompt_ids + sequence.response_ids)
            masks.append([0] * len(sequence.prompt_ids) + sequence.mask)
            pictures.append(sequence.pictures)
            tokens += len(ids[-1])
        if tokens > MAX_TOKENS:
            raise ConfigError(f"The demonstrations make over {MAX_TOKENS:,} tokens. Use fewer, or longer sequences.")
    if not ids:
        raise ConfigError("No reply is left to train on. Raise minigrid.prompt.max_reply_tokens.")
    columns = {"input_ids": pa.array(ids, pa.list_(pa.int32())), "loss_mask": pa.array(masks, pa.list_(pa.int8()))}
    columns["pictures"] = pa.array(pictures, pa.list_(pa.large_binary()))
    with replacing(path) as scratch:
        pq.write_table(pa.table(columns, metadata={"format_version": "1"}), scratch)
    return len(ids), tokens


def sequence_order(lengths: list[int], steps: int, batch_size: int, seed: int) -> list[int]:
    """Shuffled epochs, end to end. Each batch is sorted by length, so that its micro-batches need little padding."""
    chance = random.Random(seed)
    sequences = range(len(lengths))
    epochs = [
        sequence
        for _ in range(-(-steps * batch_size // len(sequences)))
        for sequence in chance.sample(sequences, len(sequences))
    ]
    batches = (epochs[step * batch_size : (step + 1) * batch_size] for step in range(steps))
    return [sequence for batch in batches for sequence in sorted(batch, key=lengths.__getitem__)]
