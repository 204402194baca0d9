"""Opening a model and its tokenizer, whether it reads only text or pictures too."""

from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from minigrid_agentloop.errors import ConfigError

# By `model_type`. verl gives the pictures of these to the trainer, with their positions.
TRAINABLE_VISION_MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
# In these, a picture's tokens are read from left to right like any others, which our sampler relies on.
VISION_MODELS = (*TRAINABLE_VISION_MODELS, "idefics3", "smolvlm")


def is_vision_model(path: str, trust_remote_code: bool) -> bool:
    return AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code).model_type in VISION_MODELS


def check_trains_on_pictures(model_type: str) -> None:
    if model_type not in TRAINABLE_VISION_MODELS:
        raise ConfigError(
            f"Training on pictures takes a model of the type {' or '.join(TRAINABLE_VISION_MODELS)}, and this is "
            f"{model_type}. Choose one such as Qwen/Qwen3-VL-4B-Instruct, or set minigrid.env.view=text or grid."
        )


def load_model(path: str, dtype: Any, trust_remote_code: bool) -> Any:
    kind = AutoModelForImageTextToText if is_vision_model(path, trust_remote_code) else AutoModelForCausalLM
    return kind.from_pretrained(path, dtype=dtype, trust_remote_code=trust_remote_code)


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
