"""A real model's architecture at a size that a CPU can train.

The vocabulary, the kinds of layers, the tying of weights, the ratio of query heads to key heads and a vision tower's
patches stay as they are. Widths, depths and the number of experts shrink.
"""

import math
from typing import Any

from minigrid_agentloop.config.settings import TinySettings
from minigrid_agentloop.errors import ConfigError

_HEAD_WIDTH = 16
_TOWER_WIDTH = 32
_FEED_FORWARD_WIDTHS = (
    "intermediate_size",
    "intermediate_size_mlp",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)
_AT_MOST = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": _HEAD_WIDTH,
    "linear_value_head_dim": _HEAD_WIDTH,
}


def shrink(architecture: Any, size: TinySettings) -> Any:
    """Take a config of transformers, and return a new one. It is at least as wide and as deep as `size`."""
    whole = architecture.to_dict()
    whole.pop("quantization_config", None)  # it describes the published weights
    text = whole.get("text_config") or whole
    if not text.keys() >= {"hidden_size", "num_attention_heads", "num_hidden_layers"}:
        raise ConfigError(
            f"A model of the type {architecture.model_type} cannot be shrunk. To rehearse everything but the model, "
            "add minigrid.tiny.architecture=qwen3."
        )
    _shrink_widths(text, size.width)
    _shrink_depth(text, size.layers)
    for key, most in _AT_MOST.items():
        if text.get(key):
            text[key] = min(text[key], most)
    if whole.get("vision_config"):
        _shrink_tower(whole["vision_config"], text["hidden_size"])
    return type(architecture).from_dict(whole)


def _shrink_widths(text: dict[str, Any], least_width: int) -> None:
    heads = text["num_attention_heads"]
    key_heads = text.get("num_key_value_heads") or heads
    queries_per_key = heads // key_heads
    _shrink_rope(text.get("rope_parameters") or {}, text.get("head_dim") or text["hidden_size"] // heads)
    if key_heads > 1:  # in pairs, so that two ranks can share them
        key_heads = 2 * math.ceil(least_width / (2 * queries_per_key * _HEAD_WIDTH))
    heads = key_heads * queries_per_key
    width = heads * _HEAD_WIDTH  # many architectures have no `head_dim`, and divide the width among the heads
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    sizes["head_dim"] = _HEAD_WIDTH
    _replace(text, sizes | dict.fromkeys(_FEED_FORWARD_WIDTHS, 2 * width))


def _shrink_rope(rope: dict[str, Any], old_head_width: int) -> None:
    """These lists share out, or have an entry for each of, a head's frequencies."""
    if "mrope_section" in rope:
        frequencies = sum(rope["mrope_section"]) * _HEAD_WIDTH // old_head_width
        in_space = frequencies // 3
        rope["mrope_section"] = [frequencies - 2 * in_space, in_space, in_space]
    for key in rope.keys() & {"short_factor", "long_factor"}:
        rope[key] = rope[key][: len(rope[key]) * _HEAD_WIDTH // old_head_width]


def _shrink_depth(text: dict[str, Any], least_layers: int) -> None:
    """Keep the first layers, up to where each kind has come once."""
    depth = text["num_hidden_layers"]
    by_layer = {}
    for key, value in text.items():
        if "layer" in key and isinstance(value, list) and len(value) == depth:
            by_layer[key] = value
    layers = min(least_layers, depth)
    for kinds in by_layer.values():
        layers = max(layers, *(kinds.index(kind) + 1 for kind in kinds))
    text["num_hidden_layers"] = layers
    for key, kinds in by_layer.items():
        text[key] = kinds[:layers]


def _shrink_tower(tower: dict[str, Any], text_width: int) -> None:
    sizes = {
        "depth": 2,
        "num_hidden_layers": 2,
        "num_heads": 2,
        "num_attention_heads": 2,
        "hidden_size": _TOWER_WIDTH,
        "intermediate_size": 2 * _TOWER_WIDTH,
        "out_hidden_size": text_width,
        "deepstack_visual_indexes": [0],
        "fullatt_block_indexes": [1],
    }
    if "embed_dim" in tower:  # Qwen2-VL's `hidden_size` is that of its output
        sizes |= {"embed_dim": _TOWER_WIDTH, "hidden_size": text_width}
    _replace(tower, sizes)


def _replace(config: dict[str, Any], values: dict[str, Any]) -> None:
    """Only the keys that this architecture uses."""
    for key, value in values.items():
        if config.get(key):
            config[key] = value
