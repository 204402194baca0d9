"""verl's sampler as a policy: token ids in, token ids out."""

import random
import time
from collections import Counter
from functools import partial
from typing import Any
from uuid import uuid4

from minigrid_agentloop.episode.pictures import open_picture
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.types import Prompt, Reply
from minigrid_agentloop.errors import EpisodeError, RunError
from minigrid_agentloop.policies.constrained import FORKS, Drawn, Forks, choose


class VerlPolicy:
    """Serves one episode. With a `seed`, the episode's samples depend on nothing else."""

    def __init__(
        self, sampler: Any, prompt_format: PromptFormat, sampling_params: dict[str, Any], seed: str | None
    ) -> None:
        self._sampler = sampler
        self._format = prompt_format
        self._codec = prompt_format.require_codec()
        self._params = sampling_params | {"stop_token_ids": self._codec.stop_ids}
        self._seeds = random.Random(seed) if seed else None
        self._request_id = uuid4().hex  # keeps the episode on the replica that has its prefix cached
        self._versions: list[int] = []  # that have sampled the reply under way
        self.weight_versions: list[tuple[int, int]] = []  # for each reply, the oldest and the newest
        self.prompt_tokens: Counter[str] = Counter()
        self.seconds = 0.0

    async def reply(self, prompt: Prompt) -> Reply:
        self._versions = []
        if prompt.choices:
            reply = await choose(prompt, self._format, partial(self._draw, prompt))
        else:
            budget = prompt.rewrite_budget or self._format.settings.reply_budget
            output = await self._generate(prompt, prompt.token_ids, max_tokens=budget)
            reply = self._codec.decode_reply(output.token_ids, output.log_probs)
        if self._versions:
            self.weight_versions.append((min(self._versions), max(self._versions)))
        return reply

    async def _draw(self, prompt: Prompt, ids: list[int], forks: Forks) -> list[Drawn]:
        """verl's servers tell no log-prob but the drawn token's. Only ours reads the forks ahead."""
        limits = {"max_tokens": 1, "allowed_token_ids": forks[()], "extra_args": {FORKS: forks}}
        output = await self._generate(prompt, ids, logprobs=True, **limits)
        return [(token, {token: logprob}) for token, logprob in zip(output.token_ids, output.log_probs, strict=True)]

    async def _generate(self, prompt: Prompt, ids: list[int], **options: Any) -> Any:
        params = self._params | options
        if self._seeds:
            params["seed"] = self._seeds.getrandbits(31)
        media = {"image_data": [open_picture(picture) for picture in prompt.pictures]} if prompt.pictures else {}
        began = time.perf_counter()
        output = await self._sampler.generate(self._request_id, prompt_ids=ids, sampling_params=params, **media)
        self.seconds += time.perf_counter() - began
        if output.stop_reason == "aborted" or not output.token_ids:
            raise EpisodeError("The sampler gave up on a reply.")
        if params.get("logprobs") and len(output.log_probs or ()) != len(output.token_ids):
            raise RunError("The sampler did not return one log-prob for each token.")
        stated = (output.extra_fields.get(key) for key in ("global_steps", "min_global_steps", "max_global_steps"))
        self._versions += [version for version in stated if version is not None]
        cached = output.extra_fields.get("num_cached_tokens")
        if cached is not None:
            self.prompt_tokens.update(prompt_tokens=len(ids), prefilled_tokens=len(ids) - cached)
        return output
