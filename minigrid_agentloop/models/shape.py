"""A model's sizes, found without its weights."""

from dataclasses import dataclass
from typing import Any, Self

from minigrid_agentloop.errors import ConfigError, one_line


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    adapter_per_rank: int  # the parameters of a LoRA of rank 1 on every linear map but the head
    pinned_growth: float  # how much larger its tensors are in pinned memory, where each takes a power of two
    is_tied: bool
    # Of the language model:
    width: int
    inner: int  # of the feed-forward layers
    layers: int
    vocabulary: int
    cached_per_token: int  # keys and values

    @classmethod
    def of(cls, architecture: Any, trust_remote_code: bool = False) -> Self:
        import torch  # not every command that checks a machine has it

        from minigrid_agentloop.sampler.loading import empty_model

        try:
            model = empty_model(architecture, trust_remote_code)
        except (ValueError, ImportError) as error:
            raise ConfigError(
                f"A {architecture.model_type} model cannot be built as a language model ({one_line(error, 120)}). "
                "Choose another actor_rollout_ref.model.path."
            ) from None
        sizes = [parameter.numel() for parameter in model.parameters()]
        maps = [module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear)]

        text = architecture.get_text_config()
        vocabulary, width = model.get_input_embeddings().weight.shape
        heads = getattr(text, "num_attention_heads", 1)
        head_width = getattr(text, "head_dim", None) or width // heads
        key_heads = getattr(text, "num_key_value_heads", None) or heads
        attending = text.num_hidden_layers - (getattr(text, "layer_types", None) or []).count("linear_attention")
        return cls(
            parameters=sum(sizes),
            adapter_per_rank=sum(each.in_features + each.out_features for each in maps),
            pinned_growth=sum(2 ** (size - 1).bit_length() for size in sizes) / sum(sizes),
            is_tied=model.get_output_embeddings().weight is model.get_input_embeddings().weight,
            width=width,
            inner=getattr(text, "intermediate_size", None) or 4 * width,
            layers=text.num_hidden_layers,
            vocabulary=vocabulary,
            cached_per_token=2 * attending * key_heads * head_width,
        )
