"""The Ray actor that stands where vLLM would. It needs nothing of verl's."""

import zlib
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from peft import get_peft_model, set_peft_model_state_dict

from minigrid_agentloop.sampler.adapters import adapter_config, untie
from minigrid_agentloop.sampler.decoding import BatchDecoder, Request
from minigrid_agentloop.sampler.loading import VISION_MODELS, load_model, load_tokenizer

_OPTIONS = {
    *("prompt_ids", "pictures", "episode", "max_tokens", "stop_token_ids", "allowed_token_ids"),
    *("temperature", "top_p", "top_k", "seed"),
}


@dataclass(frozen=True)
class Sampling:
    max_batch_tokens: int
    # For a request that states none.
    max_tokens: int
    stop_token_ids: list[int]
    seed: int


class Sampler:
    def __init__(self, model_path: str, trust_remote_code: bool, sampling: Sampling) -> None:
        model = load_model(model_path, torch.float32, trust_remote_code).eval()
        sees = model.config.model_type in VISION_MODELS
        processor = load_tokenizer(model_path, True, trust_remote_code) if sees else None
        self._decoder = BatchDecoder(model, sampling.max_batch_tokens, processor=processor)
        self._defaults: dict[str, Any] = {"max_tokens": sampling.max_tokens, "stop_token_ids": sampling.stop_token_ids}
        self._seed = sampling.seed
        self._times_asked: Counter[str] = Counter()
        self._version: int | None = None
        self._base: dict[str, torch.Tensor] = {}  # the weights that an adapter is merged into

    async def load(self, weights: dict[str, torch.Tensor], lora: dict[str, Any] | None, version: int | None) -> None:
        async with self._decoder.lock:
            self._load(weights, lora)
            self._version = version

    def _load(self, weights: dict[str, torch.Tensor], lora: dict[str, Any] | None) -> None:
        self._decoder.forget()
        self._times_asked.clear()
        if lora is None:
            self._load_whole(weights)
        else:
            self._load_adapter({name: tensor for name, tensor in weights.items() if ".lora_" in name}, lora)

    def _load_whole(self, weights: dict[str, torch.Tensor]) -> None:
        model = self._decoder.model
        if weights.keys() != model.state_dict().keys():  # verl sends experts one by one, as files hold them
            read, report = type(model).from_pretrained(
                None, config=model.config, state_dict=weights, output_loading_info=True
            )
            weights = {name: each for name, each in read.state_dict().items() if name not in report["missing_keys"]}
        model.load_state_dict(weights)

    def _load_adapter(self, tensors: dict[str, torch.Tensor], lora: dict[str, Any]) -> None:
        model = self._decoder.model
        if hasattr(model, "peft_config"):
            model.unmerge_adapter()
            model.load_state_dict(self._base, strict=False)  # subtracting alone would leave rounding errors to pile up
        else:
            config = adapter_config(tensors, model, lora["r"], lora["lora_alpha"])
            model = self._decoder.model = get_peft_model(model, config).eval()
            untie(model)
            self._base = {
                name: each.detach().clone()
                for name, each in model.named_parameters()
                if ".base_layer." in name and ".lora_" not in name
            }
        unexpected = set_peft_model_state_dict(model, tensors).unexpected_keys
        expected = sum(".lora_" in name for name, _ in model.named_parameters())
        if unexpected or len(tensors) != expected:
            raise RuntimeError(f"Got {len(tensors)} adapter tensors for {expected}; unknown ones: {unexpected[:3]}")
        model.merge_adapter()  # so that a forward pass costs what the base model's does

    async def generate_batch(self, batch: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """For our own client. Return the fields of a `TokenOutput` for each."""
        requests = [self._request(options) for options in batch]
        self._decoder.decode(requests)
        return [self._fields(request, self._version) for request in requests]

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], image_data: list[Any] | None = None, **_: Any
    ) -> SimpleNamespace:
        """For verl's client, which sends each request on its own."""
        version = self._version
        prompt = {"prompt_ids": prompt_ids, "pictures": image_data or ()}
        request = await self._decoder.complete(self._request(sampling_params | prompt))
        return SimpleNamespace(**self._fields(request, version))

    def _request(self, options: dict[str, Any]) -> Request:
        request = Request(**self._defaults | {name: options[name] for name in options.keys() & _OPTIONS})
        if request.seed is None:  # so that a run repeats, whichever loop asks
            question = f"{self._seed}/{self._version}/{request.prompt_ids}"
            self._times_asked[question] += 1
            request.seed = zlib.crc32(f"{question}/{self._times_asked[question]}".encode())
        return request

    def _fields(self, request: Request, version: int | None) -> dict[str, Any]:
        return {
            "token_ids": request.token_ids,
            "log_probs": request.logprobs,
            "stop_reason": "completed",
            "routed_experts": None,
            "num_preempted": None,
            "extra_fields": dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), version),
        }

    async def _nothing(self, **_: Any) -> None:
        """There is no device memory to hand over, and no request is under way while weights are loaded."""

    sleep = wake_up = release_kv_cache = resume_kv_cache = abort_all_requests = resume_generation = _nothing
