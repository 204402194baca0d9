"""Finding a model's files, and reading what the checks need from them."""

from dataclasses import dataclass
from typing import Any

from minigrid_agentloop.config.compose import ATTENTION, MODEL, TINY, Config
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.models.shape import ModelShape
from minigrid_agentloop.models.shrinking import shrink

TOKENIZER_FROM = "actor_rollout_ref.model.tokenizer_path"
ARCHITECTURE_FROM = "actor_rollout_ref.model.hf_config_path"
_TEXT_ONLY = "actor_rollout_ref.rollout.engine_kwargs.vllm.language_model_only"
# By the key of a model's config that shows it.
_NOT_ON_A_CPU = {
    "attn_logit_softcapping": "a cap on attention scores",
    "kv_lora_rank": "latent attention",
    "swiglu_limit": "clamped experts",
}


@dataclass(frozen=True)
class ModelFacts:
    tokenizer: Any
    max_positions: int | None = None
    shape: ModelShape | None = None
    architecture: Any = None  # its config, as transformers reads it

    @property
    def weight_bytes(self) -> int:
        """In 16 bits."""
        return 2 * self.shape.parameters if self.shape else 0


def inspect_model(config: Config, name: str) -> ModelFacts:
    """Fetch no weights, so that a wrong setting is found before the long download."""
    from transformers import AutoConfig

    from minigrid_agentloop.sampler.loading import check_trains_on_pictures, load_tokenizer

    model = config.tree.actor_rollout_ref.model
    has_pictures = config.settings.env.has_pictures
    trusted = bool(model.trust_remote_code)  # with None, transformers would ask at the keyboard
    if is_shrunk(config):
        name = model.hf_config_path
    try:
        tokenizer = load_tokenizer(model.tokenizer_path or name, has_pictures, trusted, model.custom_chat_template)
        architecture = AutoConfig.from_pretrained(model.hf_config_path or name, trust_remote_code=trusted)
    except Exception as error:  # the hub's and the loaders' errors share no base
        raise ConfigError(f"Cannot load the model {name}: {one_line(error)} Check {MODEL}.") from None
    if is_shrunk(config):
        architecture = shrink(architecture, config.settings.tiny)
    if not hasattr(architecture.get_text_config(), "num_attention_heads"):
        raise ConfigError(
            f"verl cannot train a {architecture.model_type} model, which has no attention. Check {MODEL}."
        )
    if has_pictures:
        check_trains_on_pictures(architecture.model_type)
    packs_without_flash = model.use_remove_padding and config.get(ATTENTION) != "flash_attention_2"
    if architecture.model_type in ("qwen2_vl", "qwen2_5_vl") and packs_without_flash:
        raise ConfigError(
            "verl packs this model's sequences only with flash-attn. Install that, or set "
            "actor_rollout_ref.model.use_remove_padding=false."
        )
    positions = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    return ModelFacts(tokenizer, positions, ModelShape.of(architecture, trusted), architecture)


def is_shrunk(config: Config) -> bool:
    """Whether the tiny model is to have a real model's architecture and tokenizer, as in a rehearsal of a large one."""
    return config.get(MODEL) == TINY and bool(config.get(ARCHITECTURE_FROM))


def model_name(config: Config) -> str:
    if is_shrunk(config):
        return f"{config.get(ARCHITECTURE_FROM).rstrip('/')}-shrunk"
    return config.get(MODEL)


def model_values(config: Config, folder: str) -> dict[str, Any]:
    """What tells verl to take the model from this folder. A shrunk model's holds its config and tokenizer too."""
    values: dict[str, Any] = {MODEL: folder}
    if is_shrunk(config):
        values |= {ARCHITECTURE_FROM: None, TOKENIZER_FROM: None}
    needs_a_tower = config.settings.env.has_pictures or config.get("reward.num_workers")  # as other loops' tasks may
    if config.get("actor_rollout_ref.rollout.name") == "vllm" and not needs_a_tower and config.get(_TEXT_ONLY) is None:
        values[_TEXT_ONLY] = True  # vLLM would load a vision tower, and keep room for its largest input
    return values


def check_vllm_runs_on_a_cpu(architecture: Any) -> None:
    text = architecture.get_text_config()
    layers = {"full_attention", "sliding_attention"}
    if hasattr(text, "linear_num_value_heads") and text.model_type.startswith("qwen"):
        layers.add("linear_attention")
    lacking = sorted(set(getattr(text, "layer_types", None) or ()) - layers)
    lacking += [what for key, what in _NOT_ON_A_CPU.items() if getattr(text, key, None)]
    if lacking:
        raise ConfigError(
            f"vLLM on a CPU cannot run {lacking[0]}, which this model has. To rehearse everything but the model, "
            "add minigrid.tiny.architecture=qwen3, or with pictures qwen3_vl."
        )
