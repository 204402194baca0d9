"""Opening a model and its tokenizer, whether it reads only text or pictures too."""

from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
)

from minigrid_agentloop.errors import ConfigError

# By `model_type`. verl gives the pictures of these to the trainer, with their positions.
TRAINABLE_VISION_MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
# In these, a picture's tokens are read from left to right like any others, which our sampler relies on.
VISION_MODELS = (*TRAINABLE_VISION_MODELS, "idefics3", "smolvlm")


def check_trains_on_pictures(model_type: str) -> None:
    if model_type not in TRAINABLE_VISION_MODELS:
        raise ConfigError(
            f"Training on pictures takes a model of the type {' or '.join(TRAINABLE_VISION_MODELS)}, and this is "
            f"{model_type}. Choose one such as Qwen/Qwen3-VL-4B-Instruct, or set minigrid.env.view=text or grid."
        )


def read_architecture(path: str, trust_remote_code: bool) -> Any:
    return AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)


def has_vision_tower(architecture: Any) -> bool:
    own_code = getattr(architecture, "auto_map", None) or {}
    return type(architecture) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or "AutoModelForImageTextToText" in own_code


def model_class(architecture: Any) -> Any:
    """The class that verl trains, even on text alone. The text-only class has other names for the same weights."""
    return AutoModelForImageTextToText if has_vision_tower(architecture) else AutoModelForCausalLM


def load_model(path: str, dtype: Any, trust_remote_code: bool) -> Any:
    kind = model_class(read_architecture(path, trust_remote_code))
    return kind.from_pretrained(path, dtype=dtype, trust_remote_code=trust_remote_code)


def empty_model(architecture: Any, trust_remote_code: bool) -> Any:
    """On the meta device, where tensors have shapes and no data."""
    with torch.device("meta"):
        # transformers writes into the config, and would import any attention kernel that it names.
        return model_class(architecture).from_config(
            deepcopy(architecture), trust_remote_code=trust_remote_code, attn_implementation="eager"
        )


def save_model(model: Any, folder: Path) -> None:
    """transformers loads sampling defaults that it will not save, such as a temperature without `do_sample`."""
    defaults = model.generation_config
    model.generation_config = GenerationConfig()
    model.save_pretrained(folder)
    defaults.to_json_file(folder / "generation_config.json")
    model.generation_config = defaults


def save_tokenizer(
    path: str, folder: Path, sees: bool, trust_remote_code: bool, chat_template: str | None = None
) -> None:
    """With a vision model's processor, which vLLM looks for beside the weights."""
    tokenizer = load_tokenizer(path, False, trust_remote_code, chat_template)
    if sees:
        with suppress(OSError):  # it may have been saved without one, for text alone
            processor = load_tokenizer(path, True, trust_remote_code, chat_template)
            processor.chat_template = processor.chat_template or tokenizer.chat_template
            tokenizer = processor
    tokenizer.save_pretrained(folder)


def load_tokenizer(path: str, with_pictures: bool, trust_remote_code: bool, chat_template: str | None = None) -> Any:
    """With pictures, it is the model's processor if there is one."""
    loader = AutoProcessor if with_pictures else AutoTokenizer
    tokenizer = loader.from_pretrained(path, trust_remote_code=trust_remote_code)
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    for name, value in picture_options(tokenizer).items():
        setattr(tokenizer.image_processor, name, value)
    return tokenizer


def picture_options(processor: Any) -> dict[str, Any]:
    """SmolVLM would enlarge even a small picture to 2,048 pixels, and read it as 17."""
    splits = hasattr(getattr(processor, "image_processor", None), "do_image_splitting")
    return {"do_image_splitting": False} if splits else {}


def placeholder_ids(model_config: Any) -> list[int]:
    """The tokens that stand for a picture or a video. A model that sampled one would break its next prompt."""
    ids = (getattr(model_config, f"{kind}_token_id", None) for kind in ("image", "video"))
    return [each for each in ids if each is not None]
