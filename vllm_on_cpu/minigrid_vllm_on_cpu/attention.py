"""Causal attention over vLLM's paged cache, one request at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder


class Builder(AttentionMetadataBuilder):
    def __init__(self, *arguments: Any, **options: Any) -> None:  # abstract in the base class
        super().__init__(*arguments, **options)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        return common_attn_metadata


class Attention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        *_: Any,
    ) -> None:
        if alibi_slopes or logits_soft_cap:
            raise NotImplementedError("On a CPU there is no ALiBi, and no cap on attention scores.")
        self.scale = scale
        self.window = sliding_window

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, batch: Any, output: Tensor, **_: Any
    ) -> Tensor:
        if batch is None:  # a profiling run, before there is a cache
            return output.zero_()
        block_size, slots = cache.shape[1], batch.slot_mapping[: batch.num_actual_tokens]
        cache[slots // block_size, slots % block_size] = torch.stack([key, value], dim=1)[: len(slots)]
        starts = batch.query_start_loc.tolist()
        for request, length in enumerate(batch.seq_lens[: batch.num_reqs].tolist()):
            new = slice(starts[request], starts[request + 1])
            blocks = batch.block_table_tensor[request, : -(-length // block_size)]
            window = self.window or length
            known = length - (new.stop - new.start)
            first = max(0, known + 1 - window)  # vLLM has freed the blocks before it
            # Each of the three is [head, token, channel].
            keys, values = cache.index_select(0, blocks).flatten(0, 1)[first:length].permute(1, 2, 0, 3).float()
            queries = query[new].transpose(0, 1).float()
            visible = None  # a lone new token sees all that is left
            if length - known > 1:
                distances = torch.arange(known, length)[:, None] - torch.arange(first, length)
                visible = (distances >= 0) & (distances < window)
            mixed = scaled_dot_product_attention(
                queries[None], keys[None], values[None], visible, scale=self.scale, enable_gqa=True
            )
            output[new] = mixed[0].transpose(0, 1)
        return output


class Backend(AttentionBackend):
    supported_dtypes = (torch.bfloat16, torch.float16, torch.float32)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, block_size, 2, num_kv_heads, head_size
