"""The gated delta rule of Qwen3.5 and Qwen3-Next, over vLLM's cache of states. Importing this installs it.

Each head keeps a matrix S that maps keys to values. A token decays S, corrects what S says for its key, and reads it:

    S = decay * S
    S = S + outer(key, rate * (value - key @ S))
    output = query @ S
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first


def _attend(layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    batches = get_forward_context().attn_metadata
    if batches is None:  # a profiling run, before there is a cache
        return
    batch = batches[layer.prefix]
    last_inputs, states = layer.kv_cache
    if not is_conv_state_dim_first():
        last_inputs = last_inputs.transpose(1, 2)
    decays = (-layer.A_log.exp() * softplus(a.float() + layer.dt_bias)).exp()
    rates = b.float().sigmoid()

    for request, (start, end) in enumerate(pairwise(batch.non_spec_query_start_loc.tolist())):
        slot = int(batch.non_spec_state_indices_tensor[request])
        if batch.has_initial_state is not None and not batch.has_initial_state[request]:
            last_inputs[slot] = 0
            states[slot] = 0
        queries, keys, values = _heads(layer, _convolve(layer, mixed_qkv[start:end], last_inputs[slot]))
        state = states[slot].float().mT  # [head, key channel, value channel]
        for token, query, key, value in zip(range(start, end), queries, keys, values, strict=True):
            state = state * decays[token, :, None, None]
            state = state + key.mT * rates[token, :, None, None] * (value - key @ state)
            core_attn_out[token] = (query @ state)[:, 0]
        states[slot] = state.mT


def _convolve(layer: Any, inputs: Tensor, last_inputs: Tensor) -> Tensor:
    """`inputs` is [token, channel]. `last_inputs` is [channel, token], and is brought up to date."""
    window = torch.cat([last_inputs, inputs.T], dim=1)
    last_inputs.copy_(window[:, len(inputs) :])
    return silu(conv1d(window.float(), layer.conv1d.weight.float(), groups=len(window))).T


def _heads(layer: Any, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each as [token, head, 1, channel]."""
    query, key, value = (part[0, :, :, None] for part in layer.rearrange_mixed_qkv(mixed))
    repeats = layer.num_v_heads // layer.num_k_heads
    query = _unit(query).repeat_interleave(repeats, dim=1) * layer.head_k_dim**-0.5
    return query, _unit(key).repeat_interleave(repeats, dim=1), value


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


QwenGatedDeltaNetAttention._forward_core = _attend
