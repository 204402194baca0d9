"""A model in vLLM's engine, with or without an adapter."""

import json
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from transformers import AutoConfig
from vllm import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.pictures import open_picture
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.types import Prompt, Reply
from minigrid_agentloop.errors import ConfigError, EpisodeError, RunError, one_line, suggest
from minigrid_agentloop.policies.constrained import FORKS, Drawn, Forks, choose
from minigrid_agentloop.policies.sampling import open_episodes_for, prompt_seed
from minigrid_agentloop.policies.vllm_forks import generate_along_forks
from minigrid_agentloop.policies.vllm_process import cause_of, output_to
from minigrid_agentloop.policies.vllm_worker import TidyWorker
from minigrid_agentloop.sampler.loading import picture_options, placeholder_ids

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM allocates


def engine_arguments(model_path: str, adapter: str | None, settings: Settings) -> Any:
    given = settings.eval.vllm_args
    trusted = settings.eval.trust_remote_code
    known = [field.name for field in fields(AsyncEngineArgs) if field.name != "model"]
    unknown = given.keys() - known
    if unknown:
        name = min(unknown)
        raise ConfigError(f"minigrid.eval.vllm_args: there is no argument {name!r} to set.{suggest(name, known)}")
    options: dict[str, Any] = {
        "max_model_len": settings.context.max_tokens,
        "trust_remote_code": trusted,
        "language_model_only": not settings.env.has_pictures,  # a vision tower would only take memory
        "logprobs_mode": "processed_logprobs",  # as in verl; the default would need nvcc to build a sampler
        "worker_extension_cls": f"{TidyWorker.__module__}.{TidyWorker.__name__}",
    }
    if adapter:
        rank = json.loads((Path(adapter) / "adapter_config.json").read_text())["r"]
        options |= {"enable_lora": True, "max_lora_rank": next((size for size in _LORA_RANKS if size >= rank), rank)}
    else:  # vLLM would load fp32 weights as bf16, which rounds most of a small update away
        options["dtype"] = AutoConfig.from_pretrained(model_path, trust_remote_code=trusted).dtype or "auto"
    return AsyncEngineArgs(model=model_path, **options | given)


class VllmPolicy:
    def __init__(
        self, model_path: str, adapter: str | None, prompt_format: PromptFormat, settings: Settings, log: Path
    ) -> None:
        try:
            with nullcontext() if settings.log.verbose else output_to(log):
                self._engine = AsyncLLMEngine.from_engine_args(engine_arguments(model_path, adapter, settings))
        except ConfigError:
            raise
        except Exception as error:  # vLLM's, pydantic's and torch's errors share no base
            raise ConfigError(
                f"vLLM did not start: {cause_of(error, log)}\nIts arguments are set in minigrid.eval.vllm_args, and "
                "max_model_len by minigrid.context.max_tokens. minigrid.log.verbose=true shows its own output."
            ) from None
        self._lora = LoRARequest("adapter", 1, adapter) if adapter else None
        self._format = prompt_format
        self._codec = prompt_format.require_codec()
        self._settings = settings
        self._log = log
        cache_tokens = self._engine.vllm_config.cache_config.kv_cache_size_tokens
        self.most_open_episodes = open_episodes_for(cache_tokens, settings.context.max_tokens)
        self._never_sampled = dict.fromkeys(placeholder_ids(self._engine.model_config.hf_config), -100.0)
        self.prompt_tokens = self.prefilled_tokens = 0

    async def reply(self, prompt: Prompt) -> Reply:
        if prompt.choices:
            return await choose(prompt, self._format, partial(self._draw, prompt))
        budget = prompt.rewrite_budget or self._format.settings.reply_budget
        # The sampled token's log-prob shows a model whose output is not finite.
        output = await self._generate(prompt, prompt.token_ids, max_tokens=budget, logprobs=0)
        logprobs = [table[token].logprob for token, table in zip(output.token_ids, output.logprobs, strict=True)]
        return self._codec.decode_reply(list(output.token_ids), logprobs)

    async def _draw(self, prompt: Prompt, ids: list[int], forks: Forks) -> list[Drawn]:
        told = min(len(forks[()]), self._engine.model_config.max_logprobs)
        limits = {"max_tokens": 1, "allowed_token_ids": forks[()], "extra_args": {FORKS: forks}}
        output = await self._generate(prompt, ids, logprobs=told, **limits)
        tables = [{token: entry.logprob for token, entry in table.items()} for table in output.logprobs]
        return list(zip(output.token_ids, tables, strict=True))

    async def _generate(self, prompt: Prompt, ids: list[int], **options: Any) -> Any:
        parameters = SamplingParams(
            temperature=self._settings.eval.temperature,
            stop_token_ids=self._codec.stop_ids,
            seed=prompt_seed(self._settings.seed, prompt) + len(ids) - len(prompt.token_ids),  # one for each fork
            detokenize=False,
            logit_bias=self._never_sampled if prompt.pictures else None,
            **options,
        )
        inputs: dict[str, Any] = {"prompt_token_ids": self._codec.with_single_placeholders(ids, prompt.pictures)}
        if prompt.pictures:
            inputs["multi_modal_data"] = {"image": [open_picture(picture) for picture in prompt.pictures]}
            inputs["mm_processor_kwargs"] = picture_options(self._codec.processor)
        outputs = generate_along_forks(
            self._engine, inputs, parameters, request_id=uuid4().hex, lora_request=self._lora
        )
        try:
            *_, result = [each async for each in outputs]
        except (EngineDeadError, EngineGenerateError, ValueError) as error:
            raise RunError(f"vLLM failed: {cause_of(error, self._log)}") from None
        if not result.outputs or result.outputs[0].finish_reason not in ("stop", "length"):
            raise EpisodeError("vLLM gave up on a reply.")
        self.prompt_tokens += len(ids)
        self.prefilled_tokens += len(ids) - result.num_cached_tokens
        return result.outputs[0]

    async def __aenter__(self) -> Self:
        await self._engine.collective_rpc("unlink_shared_memory")
        if self._lora and (misfit := await self._add_adapter()):
            self._engine.shutdown()
            raise ConfigError(
                f"vLLM cannot use all of the adapter ({misfit}). Check that it was made for this model. Else set "
                "minigrid.eval.policy=hf, or evaluate a merged export."
            )
        return self

    async def _add_adapter(self) -> str | None:
        """Return what does not fit."""
        try:
            await self._engine.add_lora(self._lora)
        except Exception as error:  # it comes from another process, as a plain Exception
            return one_line(error, 300)
        for unplaced in await self._engine.collective_rpc("unplaced_adapter_layers"):
            if unplaced:
                return f"it has no place for {unplaced[0]}"
        return None

    async def __aexit__(self, *_: object) -> None:
        self._engine.shutdown()
