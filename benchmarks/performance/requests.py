"""Requests to real vLLM with SmolLM2-135M: how many a constrained reply takes, and one for a group against one each."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

from benchmarks.performance.load import Row
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.episode.types import Prompt, Reply, Task
from minigrid_agentloop.models.hub import download_model
from minigrid_agentloop.policies.constrained import FORKS, Drawn, Forks, choose
from minigrid_agentloop.policies.vllm_forks import generate_along_forks
from minigrid_agentloop.policies.vllm_process import prepare_environment
from minigrid_agentloop.policies.vllm_worker import TidyWorker
from tests.conftest import SMOLLM
from tests.support.playing import make_rules, make_settings, play_on
from tests.support.servers import bundled_server

_EPISODES, _TURNS, _GROUP = 16, 3, 8


class CountingPolicy:
    """It asks as the trainer does."""

    def __init__(self, engine: Any, prompt_format: Any) -> None:
        self._engine = engine
        self._format = prompt_format
        self.counts: Counter[str] = Counter()

    async def reply(self, prompt: Prompt) -> Reply:
        reply = await choose(prompt, self._format, self._draw)
        self.counts.update(replies=1, forks=sum(len(allowed) > 1 for allowed in reply.allowed_ids))
        return reply

    async def _draw(self, ids: list[int], forks: Forks) -> list[Drawn]:
        limits = {"max_tokens": 1, "allowed_token_ids": forks[()], "extra_args": {FORKS: forks}}
        output = await _generate(self._engine, ids, logprobs=0, **limits)
        self.counts.update(requests=1)
        drawn = zip(output.token_ids, output.logprobs, strict=True)
        return [(token, {token: table[token].logprob}) for token, table in drawn]


def measure() -> Iterator[Row]:
    prepare_environment(has_gpu=False)
    with bundled_server() as server:
        yield from asyncio.run(_rows(server.url))


async def _rows(url: str) -> list[Row]:
    from transformers import AutoTokenizer
    from vllm import AsyncEngineArgs, AsyncLLMEngine

    model = str(download_model(SMOLLM))
    options = {"dtype": "float32", "max_model_len": 1024, "logprobs_mode": "processed_logprobs"}
    options["worker_extension_cls"] = f"{TidyWorker.__module__}.{TidyWorker.__name__}"
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=model, **options))
    rows = []
    for actions in ("primitive", "skills"):
        sections = {"env": {"actions": actions}, "prompt": {"constrained": True}, "episode": {"max_turns": _TURNS}}
        rules = make_rules(AutoTokenizer.from_pretrained(model), **sections)
        policy = CountingPolicy(engine, rules.prompt_format)
        async with EnvServer(url, make_settings(**sections).env) as server:
            tasks = [Task("PutNextLocal", seed) for seed in range(_EPISODES)]
            await asyncio.gather(*(play_on(server, task, rules, policy) for task in tasks))
        replies, forks, requests = (policy.counts[name] for name in ("replies", "forks", "requests"))
        rows.append(
            (
                f"Requests for {replies} constrained replies, with {actions} actions",
                f"one for each fork: {forks}",
                str(requests),
            )
        )

    prompt = list(range(100, 300))
    seconds = {1: 0.0, _GROUP: 0.0}
    await _generate(engine, prompt, max_tokens=1)  # fills the cache
    for samples in [*seconds] * 5:
        began = time.perf_counter()
        requests = [_generate(engine, prompt, n=samples, max_tokens=3) for _ in range(_GROUP // samples)]
        await asyncio.gather(*requests)
        seconds[samples] += (time.perf_counter() - began) / 5
    engine.shutdown()
    each, together = (f"{1000 * value:.0f} ms" for value in seconds.values())
    return [*rows, (f"{_GROUP} replies to one prompt", f"a request each: {each}", f"one request: {together}")]


async def _generate(engine: Any, ids: list[int], **options: Any) -> Any:
    from vllm import SamplingParams

    params = SamplingParams(detokenize=False, **options)
    results = generate_along_forks(engine, {"prompt_token_ids": ids}, params, request_id=uuid4().hex)
    return [result async for result in results][-1].outputs[0]
