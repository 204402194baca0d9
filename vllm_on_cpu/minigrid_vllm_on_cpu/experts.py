"""A mixture of experts in torch: the router's choice, and the chosen experts. Importing this installs them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu
from vllm import _custom_ops
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod


def _choose(weights: Tensor, chosen: Tensor, _: Tensor, scores: Tensor, renormalize: bool) -> None:
    best = scores.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(best.values)
    chosen.copy_(best.indices)
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)


def _mix(self: Any, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
    is_plain = layer.activation.value == "silu" and not self.moe.has_bias and not layer.apply_router_weight_on_input
    assert is_plain and layer.expert_map is None, "On a CPU there are only SwiGLU experts, all on each rank."
    mixed = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        tokens, choices = torch.where(topk_ids == expert)
        gate, up = (x[tokens] @ layer.w13_weight[expert].T).chunk(2, dim=-1)
        output = (silu(gate) * up) @ layer.w2_weight[expert].T
        mixed[tokens] += output * topk_weights[tokens, choices, None]
    return mixed.to(x.dtype)


_custom_ops.topk_softmax = _choose
UnquantizedFusedMoEMethod.apply = _mix
UnquantizedFusedMoEMethod.is_monolithic = False
UnquantizedFusedMoEMethod.maybe_make_prepare_finalize = lambda *_, **__: None
# An adapter on the experts lives inside their Triton kernel. Here its tensors have no place, which is reported.
FusedMoEWithLoRA.can_replace_layer = FusedMoE3DWithLoRA.can_replace_layer = lambda *_, **__: False
