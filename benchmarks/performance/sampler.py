"""The CPU sampler, with and without the keys and values of earlier turns."""

import random
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from benchmarks.performance.load import Row
from minigrid_agentloop.sampler.decoding import BatchDecoder, Request
from tests.conftest import SMOLLM

_TURNS = 20


def measure() -> Iterator[Row]:
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    # A model, how many episodes play at once, and the usual tokens of its instructions, a view and a reply.
    cases = {
        "the tiny model": (LlamaForCausalLM(LlamaConfig(vocab_size=512, **shape)), 64, (10, 16, 2)),
        "SmolLM2-135M": (AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32), 1, (170, 50, 3)),
    }
    for name, (model, *sizes) in cases.items():
        (again, plain), (kept, cached) = (_play(model.eval(), cache_bytes, *sizes) for cache_bytes in (0, 2**30))
        if plain != cached:
            raise RuntimeError("The cache changed a token.")
        yield (
            f"The CPU sampler on {_TURNS} turns of {name}, {sizes[0]} at once",
            f"reading each prompt again: {again:.1f} s",
            f"{kept:.1f} s, {again / kept:.1f} times faster",
        )


def _play(model: Any, cache_bytes: int, episodes: int, tokens: tuple[int, int, int]) -> tuple[float, list[list[int]]]:
    decoder, chance, (instructions, view, reply) = BatchDecoder(model, 8192, cache_bytes), random.Random(0), tokens
    rows, began = [chance.choices(range(500), k=instructions) for _ in range(episodes)], time.perf_counter()
    for _ in range(_TURNS):
        prompts = [row + chance.choices(range(500), k=chance.randint(view // 2, 3 * view // 2)) for row in rows]
        requests = [Request(prompt, reply, [], 0, episode=number) for number, prompt in enumerate(prompts)]
        decoder.decode(requests)
        rows = [[*request.prompt_ids, *request.token_ids] for request in requests]
    return time.perf_counter() - began, rows
