"""A chat model small enough to learn on a CPU, made on the spot.

It is shown random play and learns to word a reply. The actions that it sees are drawn evenly, so it learns
nothing about which one is good.
"""

import random
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import logging

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.pictures import open_picture
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.sequences import TokenSequence, to_sequences
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.files import new_folder
from minigrid_agentloop.models.tiny_tokenizer import PICTURE_TOKENS
from minigrid_agentloop.sampler.vision import Vision

_LESSONS = 150
_SEQUENCES_PER_LESSON = 16
# A long sequence holds many replies. The other architectures are for rehearsals and pictures, and should start soon.
_LONG_FOR_LLAMA = 320
_LONG_FOR_OTHERS = 128
_LONG_SEQUENCES_PER_LESSON = 3
# Random actions teach a model to ignore what it sees, so all but the output layer learn slowly.
_HEAD_RATE = 2e-2
_BODY_RATE = 2e-5
_HEAD_WIDTH = 16
_INITIAL_GAIN = 0.8
_TOWER_WIDTH = 32
_PATCHES_A_SIDE = 14


def make_model(folder: Path, tokenizer: Any, episodes: list[Episode], settings: Settings) -> None:
    torch.manual_seed(settings.seed)
    torch.set_num_threads(1)  # at this size more threads only wait for each other
    logging.disable_progress_bar()
    model = untrained_model(tokenizer, settings)
    prompt_format = PromptFormat(settings, tokenizer)
    sequences = [sequence for episode in episodes for sequence in to_sequences(episode, prompt_format)]
    _teach_format(model, sequences, Vision(tokenizer, model.model) if settings.tiny.sees else None, settings.seed)
    with new_folder(folder) as scratch:
        is_qwen3 = settings.tiny.architecture == "qwen3"
        model.to(torch.bfloat16 if is_qwen3 else torch.float32).save_pretrained(scratch)  # as Qwen3 is published
        tokenizer.save_pretrained(scratch)


def untrained_model(tokenizer: Any, settings: Settings) -> Any:
    if not settings.tiny.sees:
        config = AutoConfig.for_model(settings.tiny.architecture, **_text_sizes(tokenizer, settings))
        return AutoModelForCausalLM.from_config(config)
    model = AutoModelForImageTextToText.from_config(_vision_config(tokenizer.tokenizer, settings))
    if settings.tiny.architecture == "qwen3_vl":
        model.model.visual.pos_embed.weight.data = _smooth_positions()
    return model


def _smooth_positions() -> torch.Tensor:
    """Random waves over the picture, so that near places look alike. Noise would leave each to be learned alone."""
    axis = torch.linspace(-1, 1, _PATCHES_A_SIDE)
    angles = torch.cartesian_prod(axis, axis) @ (2 * torch.randn(2, _TOWER_WIDTH))
    return 1.2 * torch.sin(angles + 2 * torch.pi * torch.rand(_TOWER_WIDTH))


def _text_sizes(tokenizer: Any, settings: Settings) -> dict[str, Any]:
    width = settings.tiny.width
    heads = settings.tiny.width // _HEAD_WIDTH
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "initializer_range": _INITIAL_GAIN / width**0.5,
        "num_hidden_layers": settings.tiny.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2 if settings.tiny.architecture == "qwen3" else heads,
        "head_dim": _HEAD_WIDTH,
        "max_position_embeddings": 32768,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }


def _vision_config(tokenizer: Any, settings: Settings) -> Any:
    text = _text_sizes(tokenizer, settings)
    tile = settings.env.tile_size
    tower = {
        "depth": 1,
        "hidden_size": _TOWER_WIDTH,
        "intermediate_size": 2 * _TOWER_WIDTH,
        "num_heads": 2,
        "patch_size": tile // 2,
        "out_hidden_size": settings.tiny.width,
        "initializer_range": _INITIAL_GAIN / _TOWER_WIDTH**0.5,
    }
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    if settings.tiny.architecture == "qwen3_vl":
        tower |= {"num_position_embeddings": _PATCHES_A_SIDE**2, "deepstack_visual_indexes": [0]}
        rope |= {"mrope_interleaved": True}
    else:
        tower |= {"window_size": 4 * tile, "fullatt_block_indexes": [0]}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in PICTURE_TOKENS.items()}
    return AutoConfig.for_model(
        settings.tiny.architecture, text_config=text | {"rope_parameters": rope}, vision_config=tower, **ids
    )


def _teach_format(model: Any, sequences: list[TokenSequence], vision: Vision | None, seed: int) -> None:
    chance = random.Random(seed)
    optimizer = torch.optim.AdamW(
        [
            {"params": model.lm_head.parameters(), "lr": _HEAD_RATE},
            {"params": model.model.parameters(), "lr": _BODY_RATE},
        ]
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, _LESSONS)
    length = fmean(len(each.prompt_ids) + len(each.response_ids) for each in sequences)
    are_long = length > (_LONG_FOR_LLAMA if model.config.model_type == "llama" else _LONG_FOR_OTHERS)
    for _ in range(_LESSONS):
        batch = chance.choices(sequences, k=_LONG_SEQUENCES_PER_LESSON if are_long else _SEQUENCES_PER_LESSON)
        ids = [torch.tensor(sequence.prompt_ids + sequence.response_ids) for sequence in batch]
        masks = [torch.tensor([0] * len(sequence.prompt_ids) + sequence.mask) for sequence in batch]
        inputs, mask = (torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True) for tensors in (ids, masks))
        seen = {}
        if vision:
            seen = vision.pixels([open_picture(picture) for sequence in batch for picture in sequence.pictures])
            seen["mm_token_type_ids"] = (inputs == model.config.image_token_id).int()
        model(input_ids=inputs, labels=inputs.masked_fill(mask == 0, -100), **seen).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
