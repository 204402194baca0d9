"""The tiny model in a real model's image: with its tokenizer and chat template, and its architecture shrunk.

Like the other tiny model it learns from random play how a reply is worded. With noise for replies, all episodes of a
group would get one reward, and there would be no gradient.
"""

import random
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.pictures import open_picture
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.sequences import TokenSequence, to_sequences
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.files import new_folder
from minigrid_agentloop.sampler.loading import model_class
from minigrid_agentloop.sampler.vision import Vision

_LESSONS = 80  # few, so that some replies stay invalid and rewards differ even on a level that is never won
_LEARNING_RATE = 1e-2


def make_shrunk_model(
    folder: Path, architecture: Any, tokenizer: Any, episodes: list[Episode], settings: Settings, trusted: bool
) -> None:
    """`architecture` has been shrunk already."""
    torch.manual_seed(settings.seed)
    torch.set_num_threads(1)  # at this size more threads only wait for each other
    logging.disable_progress_bar()
    published_dtype = architecture.dtype or torch.float32
    model = model_class(architecture).from_config(architecture, dtype=torch.float32, trust_remote_code=trusted)

    prompt_format = PromptFormat(settings, tokenizer)
    vision = Vision(tokenizer, model.model) if settings.env.has_pictures else None
    chance = random.Random(settings.seed)
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, _LESSONS)
    for episode in chance.choices(episodes, k=_LESSONS):
        sequence = chance.choice(to_sequences(episode, prompt_format))
        _reply_loss(model, sequence, vision).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    with new_folder(folder) as scratch:
        model.to(published_dtype).save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)


def _reply_loss(model: Any, sequence: TokenSequence, vision: Vision | None) -> torch.Tensor:
    ids = torch.tensor(sequence.prompt_ids + sequence.response_ids)
    in_replies = torch.tensor(sequence.mask).nonzero()[:, 0] + len(sequence.prompt_ids)
    seen = {}
    if vision:
        seen = vision.pixels([open_picture(picture) for picture in sequence.pictures])
        seen["mm_token_type_ids"] = (ids[None] == model.config.image_token_id).int()
    # A real vocabulary makes logits for every position far dearer than the rest of the model.
    logits = model(input_ids=ids[None], logits_to_keep=in_replies - 1, use_cache=False, **seen).logits
    return torch.nn.functional.cross_entropy(logits[0], ids[in_replies])
