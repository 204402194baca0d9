"""The agent loop's CPU time for a turn, with a sampler that answers at once."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

from transformers import AutoTokenizer
from verl.experimental.agent_loop.agent_loop import DictConfigWrap
from verl.workers.rollout.replica import TokenOutput

from benchmarks.performance.load import Row
from benchmarks.performance.plain_loop import PlainLoop
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.training.plugin.loop import MiniGridAgentLoop
from tests.conftest import SMOLLM
from tests.support.servers import bundled_server

_LEVEL, _AT_ONCE, _LONGEST = "BossLevel", 16, 2000
_MOVES = ["turn left", "turn right", "go forward", "go forward"]


class InstantSampler:
    def __init__(self, tokenizer: Any, seed: int) -> None:
        self._replies = [[*tokenizer.encode(move), tokenizer.eos_token_id] for move in _MOVES]
        self._chance = random.Random(seed)
        self.turns = 0

    async def generate(self, request_id: str, *, prompt_ids: list[int], sampling_params: Any) -> TokenOutput:
        self.turns += 1
        ids = self._chance.choice(self._replies)
        return TokenOutput(token_ids=ids, log_probs=[-1.0] * len(ids))


def measure() -> Iterator[Row]:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    with bundled_server() as server:
        for turns, rounds in ((10, 16), (100, 2), (1000, 1)):
            limits = [f"minigrid.episode.max_turns={turns}", f"minigrid.env.max_steps={_LONGEST}"]
            tree = resolve(["recipe=l40s", f"minigrid.env.url={server.url}", *limits]).tree
            stock, ours = (
                asyncio.run(_microseconds(kind, tree, tokenizer, rounds)) for kind in (PlainLoop, MiniGridAgentLoop)
            )
            yield (
                f"The loop's CPU for a turn, in {_LEVEL} episodes of {turns:,} turns",
                f"verl's `ct_merge_*` and OpenEnv's client: {stock:,.0f} µs",
                f"{ours:,.0f} µs, {stock / ours:.1f} times less",
            )


async def _microseconds(kind: Callable[..., Any], tree: Any, tokenizer: Any, rounds: int) -> float:
    given = {"processor": None, "dataset_cls": None, "data_config": DictConfigWrap(tree.data), "hf_model_type": "llama"}

    async def play(sampler: InstantSampler, seed: int) -> None:
        loop = kind(trainer_config=DictConfigWrap(tree), server_manager=sampler, tokenizer=tokenizer, **given)
        await loop.run({"logprobs": True}, extra_info={"level": _LEVEL, "seed": seed, "split": "train"})

    await play(InstantSampler(tokenizer, 0), seed=10**6)  # the first one learns the template and the server's fields
    samplers = [InstantSampler(tokenizer, seed) for seed in range(rounds * _AT_ONCE)]
    before = time.process_time()
    for start in range(0, len(samplers), _AT_ONCE):
        await asyncio.gather(*(play(samplers[seed], seed) for seed in range(start, start + _AT_ONCE)))
    return 1e6 * (time.process_time() - before) / sum(sampler.turns for sampler in samplers)
