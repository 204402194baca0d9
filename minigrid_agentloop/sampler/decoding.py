"""Sampling from a transformers model for many episodes at once: whatever requests are waiting form a batch."""

import asyncio
import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import torch
from PIL import Image
from transformers import TopKLogitsWarper, TopPLogitsWarper

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.sampler.allowed import keep_allowed, rule_out
from minigrid_agentloop.sampler.loading import placeholder_ids
from minigrid_agentloop.sampler.prefix_cache import PrefixCache, batch_of
from minigrid_agentloop.sampler.vision import Vision

_GATHER_SECONDS = 0.005
_MOST_ANSWERS = 2048
_FEW_TOKENS = 32  # so much padding costs less than another pass


@dataclass
class Request:
    prompt_ids: Sequence[int]
    max_tokens: int
    stop_token_ids: Sequence[int]
    temperature: float
    top_p: float = 1.0
    top_k: int = -1
    seed: int | None = None
    episode: Hashable = None  # requests that share this can share the start of their prompts
    allowed_token_ids: Sequence[int] = ()  # with none, any
    pictures: Sequence[Image.Image] = ()
    fingerprint: Sequence[int] = ()  # what the caches know the prompt by
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    allowed_logprobs: dict[int, float] = field(default_factory=dict)  # for the last token

    @property
    def finished(self) -> bool:
        stopped = bool(self.token_ids) and self.token_ids[-1] in self.stop_token_ids
        return stopped or len(self.token_ids) >= self.max_tokens


class _Job:
    def __init__(self, request: Request, prefix: torch.Tensor | None) -> None:
        self.request = request
        self.prefix = prefix
        self.unread = list(request.prompt_ids[0 if prefix is None else len(prefix) :])


class BatchDecoder:
    """Whoever changes the model's weights must call `forget`."""

    def __init__(self, model: Any, max_batch_tokens: int, max_cache_bytes: int = 2**30, processor: Any = None) -> None:
        base = model.get_base_model() if hasattr(model, "peft_config") else model
        if "past_key_values" not in signature(base.forward).parameters:
            raise ConfigError(
                f"The transformers sampler needs a cache of keys and values, and a {model.config.model_type} model "
                "has none. Evaluate it with minigrid.eval.policy=vllm or openai."
            )
        self.model = model
        self._vision = processor and Vision(processor, base.base_model)
        self._never_sampled = placeholder_ids(model.config)
        self._prefixes = PrefixCache(max_cache_bytes)
        # A greedy policy that is stuck asks the same thing until its cap.
        self._greedy_answers: dict[Hashable, Request] = {}
        self._max_batch_tokens = max_batch_tokens
        self._waiting: list[tuple[Request, asyncio.Future[Exception | None]]] = []
        self._worker: asyncio.Task[None] | None = None
        self.lock = asyncio.Lock()  # held while `complete` has the model at work in a thread

    def forget(self) -> None:
        self._prefixes.clear()
        self._greedy_answers.clear()

    async def complete(self, request: Request) -> Request:
        """Decode it together with whatever else is waiting."""
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((request, done))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        if failure := await done:
            raise failure
        return request

    async def _work(self) -> None:
        while self._waiting:
            await asyncio.sleep(_GATHER_SECONDS)
            waiting = self._waiting
            self._waiting = []
            failure = None
            try:
                async with self.lock:
                    await asyncio.to_thread(self.decode, [request for request, _ in waiting])
            except Exception as error:
                failure = error
            for _, done in waiting:
                if not done.cancelled():
                    done.set_result(failure)

    def decode(self, requests: list[Request]) -> None:
        """Fill in each request's `token_ids` and `logprobs`."""
        if len(self._greedy_answers) > _MOST_ANSWERS:
            self._greedy_answers.clear()
        for request in requests:
            ids = request.prompt_ids
            pictures = request.pictures
            request.fingerprint = self._vision.fingerprint(ids, pictures) if pictures else ids
        first_askers = [self._first_to_ask(request) for request in requests]
        try:
            self._decode_new(
                [request for request, first in zip(requests, first_askers, strict=True) if first is request]
            )
        except Exception:
            self._greedy_answers.clear()
            raise
        for request, first in zip(requests, first_askers, strict=True):
            request.token_ids = list(first.token_ids)
            request.logprobs = list(first.logprobs)
            request.allowed_logprobs = first.allowed_logprobs

    def _first_to_ask(self, request: Request) -> Request:
        if request.temperature:
            return request
        ids = (request.fingerprint, request.stop_token_ids, request.allowed_token_ids)
        question = (*map(tuple, ids), request.max_tokens)
        return self._greedy_answers.setdefault(question, request)

    def _decode_new(self, requests: list[Request]) -> None:
        """Batch requests that have about as much left to read, since the shorter ones are padded."""
        jobs = [_Job(request, self._prefixes.take(request.episode, request.fingerprint)) for request in requests]
        jobs.sort(key=lambda job: len(job.unread), reverse=True)
        while jobs:
            width = len(jobs[0].unread)
            alike = sum(2 * len(job.unread) + _FEW_TOKENS > width for job in jobs)
            size = max(1, min(alike, self._max_batch_tokens // width))
            self._decode_batch(jobs[:size])
            del jobs[:size]

    @torch.inference_mode()
    def _decode_batch(self, jobs: list[_Job]) -> None:
        batch = [job.request for job in jobs]
        device = self.model.device
        known = torch.tensor([len(job.request.prompt_ids) - len(job.unread) for job in jobs])[:, None]
        width = len(jobs[0].unread)
        padding = torch.tensor([width - len(job.unread) for job in jobs])[:, None]
        ids = torch.tensor([[0] * (width - len(job.unread)) + job.unread for job in jobs], device=device)
        mask = torch.cat([torch.arange(int(known.max())) < known, torch.arange(width) >= padding], 1).long().to(device)
        chance = [random.Random(request.seed) for request in batch]
        cache = batch_of([job.prefix for job in jobs])
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -width:]
        pixels: dict[str, torch.Tensor] = {}
        if any(request.pictures for request in batch):
            positions, pixels = self._picture_inputs(jobs, width)
        while True:
            output = self.model(
                input_ids=ids,
                attention_mask=mask,
                position_ids=positions,
                past_key_values=cache,
                use_cache=True,
                logits_to_keep=1,
                **pixels,
            )
            cache = output.past_key_values
            positions = positions[..., -1:] + 1
            pixels = {}
            logits = rule_out(output.logits[:, -1].float().cpu(), self._never_sampled)
            _sample(batch, logits, [source.random() for source in chance])
            if all(request.finished for request in batch):
                break
            ids = torch.tensor([request.token_ids[-1:] for request in batch], device=device)
            mask = torch.cat([mask, torch.ones_like(ids)], dim=1)
        self._prefixes.keep(cache, mask, [(each.episode, [*each.fingerprint, *each.token_ids]) for each in batch])

    def _picture_inputs(self, jobs: list[_Job], width: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The positions of the unread tokens, and the pixels of the pictures among them."""
        positions = []
        unread_pictures: list[Image.Image] = []
        for job in jobs:
            ids = job.request.prompt_ids
            pictures = job.request.pictures
            unread = len(job.unread)
            own = self._vision.positions(ids, pictures)[..., -unread:]
            positions.append(torch.nn.functional.pad(own, (width - unread, 0)))
            unread_pictures += self._vision.after(ids[:-unread], pictures)
        pixels = {name: value.to(self.model.device) for name, value in self._vision.pixels(unread_pictures).items()}
        return torch.stack(positions, dim=-2).to(self.model.device), pixels


def _sample(batch: list[Request], logits: torch.Tensor, uniform: list[float]) -> None:
    """Append a token to each. Its log-prob is taken after temperature and before truncation, as the trainer's is."""
    limited = {row: list(request.allowed_token_ids) for row, request in enumerate(batch) if request.allowed_token_ids}
    logits = keep_allowed(logits, limited)
    temperatures = torch.tensor([request.temperature for request in batch], dtype=torch.float32)
    logprobs = (logits / temperatures.where(temperatures > 0, 1.0)[:, None]).log_softmax(-1)
    scores = logprobs.double()
    for row, request in enumerate(batch):
        if request.top_k > 0:
            scores[row] = TopKLogitsWarper(request.top_k)(None, scores[row, None])[0]
        if request.top_p < 1:
            scores[row] = TopPLogitsWarper(request.top_p)(None, scores[row, None])[0]
    tokens = logprobs.argmax(-1, keepdim=True)
    if temperatures.any():
        cumulative = scores.exp().cumsum(-1)
        drawn = torch.searchsorted(
            cumulative, torch.tensor(uniform, dtype=torch.float64)[:, None] * cumulative[:, -1:], right=True
        )
        drawn = drawn.clamp(max=logits.shape[1] - 1)  # past the end for NaN, which the log-prob then shows
        tokens = drawn.where(temperatures[:, None] > 0, tokens)
    for row, ids in limited.items():
        if not batch[row].finished:
            batch[row].allowed_logprobs = dict(zip(ids, logprobs[row, ids].tolist(), strict=True))
    for request, (token,), (logprob,) in zip(batch, tokens.tolist(), logprobs.gather(1, tokens).tolist(), strict=True):
        if not request.finished:
            request.token_ids.append(token)
            request.logprobs.append(logprob)
