"""A Hugging Face model in this process, with or without an adapter."""

from functools import partial
from typing import Any

import torch
from peft import load_peft_weights
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.pictures import open_picture
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.types import Prompt, Reply
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.policies.constrained import Drawn, Forks, choose
from minigrid_agentloop.policies.sampling import prompt_seed
from minigrid_agentloop.sampler.adapters import load_adapter, merge
from minigrid_agentloop.sampler.decoding import BatchDecoder, Request
from minigrid_agentloop.sampler.loading import VISION_MODELS, has_vision_tower, model_class, read_architecture

_BATCH_TOKENS = 16384


class HfPolicy:
    def __init__(self, model_path: str, adapter: str | None, prompt_format: PromptFormat, settings: Settings) -> None:
        self._format = prompt_format
        self._codec = prompt_format.require_codec()
        self._settings = settings
        on_gpu = torch.cuda.is_available()
        trusted = settings.eval.trust_remote_code
        architecture = read_architecture(model_path, trusted)
        if settings.env.has_pictures and architecture.model_type not in VISION_MODELS:
            raise ConfigError(
                f"The transformers sampler shows pictures to these types of model: {', '.join(VISION_MODELS)}. "
                "For this one, set minigrid.eval.policy=vllm or openai."
            )
        kind = model_class(architecture)
        if adapter and not settings.env.has_pictures and _is_for_the_text_only_class(adapter, architecture):
            kind = AutoModelForCausalLM
        model = kind.from_pretrained(model_path, dtype="auto" if on_gpu else torch.float32, trust_remote_code=trusted)
        if adapter:
            model = load_adapter(model, adapter)
            # Merging saves time, but in 16 bits it would round a small update away.
            model = model if on_gpu else merge(model)
        model = model.to("cuda" if on_gpu else "cpu").eval()
        self._decoder = BatchDecoder(model, _BATCH_TOKENS, processor=self._codec.processor)

    async def reply(self, prompt: Prompt) -> Reply:
        if prompt.choices:
            return await choose(prompt, self._format, partial(self._draw, prompt))
        budget = prompt.rewrite_budget or self._format.settings.reply_budget
        done = await self._generate(prompt, prompt.token_ids, max_tokens=budget)
        return self._codec.decode_reply(done.token_ids, done.logprobs)

    async def _draw(self, prompt: Prompt, ids: list[int], forks: Forks) -> list[Drawn]:
        done = await self._generate(prompt, ids, max_tokens=1, allowed_token_ids=forks[()])
        return [(done.token_ids[0], done.allowed_logprobs)]

    async def _generate(self, prompt: Prompt, ids: list[int], **limits: Any) -> Request:
        request = Request(
            ids,
            stop_token_ids=self._codec.stop_ids,
            temperature=self._settings.eval.temperature,
            seed=prompt_seed(self._settings.seed, prompt) + len(ids) - len(prompt.token_ids),  # one for each fork
            episode=(prompt.task, prompt.draw),
            pictures=[open_picture(picture) for picture in prompt.pictures],
            **limits,
        )
        return await self._decoder.complete(request)


def _is_for_the_text_only_class(adapter: str, architecture: Any) -> bool:
    """Other trainers leave a vision tower out, and with it `language_model` in the names of the layers."""
    if not has_vision_tower(architecture) or type(architecture) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    return not any(".language_model." in name for name in load_peft_weights(adapter, device="cpu"))
