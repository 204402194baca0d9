"""A model's sizes, from its config alone."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a transformer, reckoned as if it were built like Llama or Qwen."""

    width: int
    inner: int  # of the feed-forward layers
    layers: int
    vocabulary: int
    query_width: int
    key_width: int
    is_tied: bool
    tower: int = 0  # the parameters of a vision model's encoder

    @classmethod
    def of(cls, whole: Any) -> Self:
        architecture = whole.get_text_config()

        def size(name: str, default: int = 1) -> int:
            return getattr(architecture, name, None) or default

        width, heads = size("hidden_size"), size("num_attention_heads")
        head = size("head_dim", width // heads)
        expert = size("moe_intermediate_size", size("intermediate_size", 4 * width))
        return cls(
            width,
            inner=expert * size("num_experts", size("num_local_experts")),
            layers=size("num_hidden_layers"),
            vocabulary=size("vocab_size"),
            query_width=head * heads,
            key_width=head * size("num_key_value_heads", heads),
            is_tied=bool(size("tie_word_embeddings", 0) or getattr(whole, "tie_word_embeddings", False)),
            tower=_tower_parameters(getattr(whole, "vision_config", None), width),
        )

    @property
    def parameters(self) -> int:
        in_a_layer = self.width * (2 * self.query_width + 2 * self.key_width + 3 * self.inner)
        return self.layers * in_a_layer + self.vocabulary * self.width * (1 if self.is_tied else 2) + self.tower

    @property
    def adapter_per_rank(self) -> int:
        """The parameters of a LoRA of rank 1 on all seven linear maps of each layer."""
        return self.layers * (7 * self.width + 2 * self.query_width + 2 * self.key_width + 3 * self.inner)

    @property
    def cached_per_token(self) -> int:
        return self.layers * 2 * self.key_width


def _tower_parameters(tower: Any, text_width: int) -> int:
    """Reckoned as for Qwen's: blocks, and mergers that each turn four patches into one token."""
    if not hasattr(tower, "depth"):
        return 0
    width = getattr(tower, "embed_dim", tower.hidden_size)
    block = 12 * width**2
    merger = 4 * width * (4 * width + text_width)
    return tower.depth * block + (1 + len(getattr(tower, "deepstack_visual_indexes", ()))) * merger
