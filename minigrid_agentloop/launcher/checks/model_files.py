"""Finding a model's files, and reading what the checks need from them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.compose import ATTENTION, MODEL, Config
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.models.shape import ModelShape

_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "*.safetensors"]
_OTHER_FORMATS = ["*/*", "consolidated*"]


@dataclass(frozen=True)
class ModelFacts:
    tokenizer: Any
    max_positions: int | None = None
    shape: ModelShape | None = None

    @property
    def weight_bytes(self) -> int:
        """In 16 bits."""
        return 2 * self.shape.parameters if self.shape else 0


def inspect_model(config: Config, name: str) -> ModelFacts:
    """Fetch no weights, so that a wrong setting is found before the long download."""
    from transformers import AutoConfig

    from minigrid_agentloop.sampler.loading import check_trains_on_pictures, load_tokenizer

    model, has_pictures = config.tree.actor_rollout_ref.model, config.settings.env.has_pictures
    trusted = model.trust_remote_code
    try:
        tokenizer = load_tokenizer(model.tokenizer_path or name, has_pictures, trusted, model.custom_chat_template)
        architecture = AutoConfig.from_pretrained(model.hf_config_path or name, trust_remote_code=trusted)
    except Exception as error:  # the hub's and the loaders' errors share no base
        raise ConfigError(f"Cannot load the model {name}: {one_line(error)} Check {MODEL}.") from None
    if has_pictures:
        check_trains_on_pictures(architecture.model_type)
    packs_without_flash = model.use_remove_padding and config.get(ATTENTION) != "flash_attention_2"
    if architecture.model_type in ("qwen2_vl", "qwen2_5_vl") and packs_without_flash:
        raise ConfigError(
            "verl packs this model's sequences only with flash-attn. Install that, or set "
            "actor_rollout_ref.model.use_remove_padding=false."
        )
    positions = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    return ModelFacts(tokenizer, positions, ModelShape.of(architecture))


def download_model(name: str) -> Path:
    """Download once, here, with a progress bar, rather than in several of Ray's processes at once."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    try:
        folder = Path(snapshot_download(name, allow_patterns=_FILES, ignore_patterns=_OTHER_FORMATS))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(name, allow_patterns=["pytorch_model*.bin"])
    except Exception as error:
        raise ConfigError(f"Cannot download the model {name}: {one_line(error)}") from None
    return folder
