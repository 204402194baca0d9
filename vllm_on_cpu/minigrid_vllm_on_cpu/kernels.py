"""Torch in place of the Triton kernels that plain generation launches. Importing this installs them.

Each function takes the positional arguments of its kernel, strides and sizes included, and uses few of them. `rows`
gives each request of the batch its row in the runner's state, and `starts` its first token in the batch.
"""

import ctypes
import random
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from vllm.triton_utils import triton
from vllm.utils.math_utils import next_power_of_2
from vllm.v1.worker.gpu import block_table, buffer_utils

triton.next_power_of_2 = next_power_of_2  # missing from the placeholder that vLLM uses where Triton has no driver


class _Kernel:
    """Is launched as `kernel[grid](arguments, CONSTANTS=...)`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda *arguments, **constants: self._function(*arguments)


def _replaces(path: str) -> Callable[[Callable[..., None]], None]:
    module, name = f"vllm.v1.worker.{path}".rsplit(".", 1)

    def install(function: Callable[..., None]) -> None:
        assert hasattr(import_module(module), name), f"vLLM has no {path}"
        setattr(import_module(module), name, _Kernel(function))

    return install


def _tokens(rows: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of the batch: the row of its request, and its place among that request's new tokens."""
    requests = torch.repeat_interleave(starts[: len(rows) + 1].diff())
    return rows[requests], torch.arange(len(requests)) - starts[requests]


def _fill_slots(slots: Tensor, table: Tensor, block_size: int, rows: Tensor, starts: Tensor, positions: Tensor) -> None:
    row, _ = _tokens(rows, starts)
    position = positions[: len(row)]
    slots.fill_(-1)
    slots[: len(row)] = table[row, position // block_size] * block_size + position % block_size


# The V1 model runner's. The last two are for models with recurrent layers.


@_replaces("block_table._compute_slot_mapping_kernel")
def _map_slots(*arguments: Any) -> None:
    _, _, starts, positions, table, _, block_size, slots = arguments
    _fill_slots(slots, table, block_size, torch.arange(len(starts) - 1), starts, positions)


@_replaces("mamba_utils.batch_memcpy_kernel")
def _copy_states(sources: Tensor, targets: Tensor, sizes: Tensor) -> None:
    for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(target, source, size)


@_replaces("utils._zero_kv_blocks_kernel")
def _leave_new_blocks(*_: Any) -> None:
    """A GPU's attention reads whole blocks. Ours reads only the slots that have been written."""


# The V2 model runner's buffers. The kernels of its block tables take raw addresses, so their callers are replaced.


class _SharedBuffer:
    def __init__(self, size: Any, dtype: torch.dtype) -> None:
        self.cpu = self.uva = torch.zeros(size, dtype=dtype)
        self.np = self.cpu.numpy()


def _gather_block_tables(self: Any, rows: Tensor, num_reqs_padded: int) -> tuple[Tensor, ...]:
    return tuple(table.gpu[rows] for table in self.block_tables)


def _compute_slot_mappings(
    self: Any, rows: Tensor, starts: Tensor, positions: Tensor, num_tokens_padded: int
) -> Tensor:
    for slots, table, size in zip(self.slot_mappings, self.block_tables, self.kernel_block_sizes, strict=True):
        _fill_slots(slots, table.gpu, size, rows, starts, positions)
    return self.slot_mappings[:, :num_tokens_padded]


buffer_utils.UvaBuffer = _SharedBuffer
block_table.BlockTables.gather_block_tables = _gather_block_tables
block_table.BlockTables.compute_slot_mappings = _compute_slot_mappings


@_replaces("gpu.buffer_utils._apply_write_kernel")
def _apply_writes(*arguments: Any) -> None:
    target, stride, rows, columns, contents, ends, groups = arguments
    assert groups is None, "On a CPU there is only one group of cache blocks."
    for at, piece in zip((rows * stride + columns).tolist(), contents.tensor_split(ends.tolist()[:-1]), strict=True):
        target.view(-1)[at : at + len(piece)] = piece


# Its batches.


@_replaces("gpu.input_batch._prepare_prefill_inputs_kernel")
def _copy_prompts(*arguments: Any) -> None:
    input_ids, _, rows, starts, tokens, _, prompt_lengths, computed = arguments
    row, place = _tokens(rows, starts)
    in_prompt = computed[row] < prompt_lengths[row]
    input_ids[: len(row)][in_prompt] = tokens[row, computed[row] + place][in_prompt]


@_replaces("gpu.input_batch._prepare_pos_seq_lens_kernel")
def _number_positions(*arguments: Any) -> None:
    positions, lengths, rows, starts, computed, _ = arguments
    row, place = _tokens(rows, starts)
    positions[: len(row)] = computed[row] + place
    lengths.zero_()
    lengths[: len(rows)] = computed[rows] + starts[: len(rows) + 1].diff()


@_replaces("gpu.input_batch._combine_sampled_and_draft_tokens_kernel")
def _feed_last_samples(*arguments: Any) -> None:
    input_ids, rows, last_sampled, starts, lengths, prompt_lengths, _, _, _, logit_indices = arguments
    logit_indices.copy_(starts[1 : len(rows) + 1] - 1)
    decoding = lengths[: len(rows)] > prompt_lengths[rows]
    input_ids[logit_indices[decoding]] = last_sampled.view(-1)[rows[decoding]].to(input_ids.dtype)


@_replaces("gpu.input_batch._get_num_sampled_and_rejected_kernel")
def _count_samples(*arguments: Any) -> None:
    sampled_counts, rejected_counts, lengths, _, rows, prompt_lengths = arguments
    sampled_counts[lengths[: len(rows)] < prompt_lengths[rows]] = 0
    rejected_counts.zero_()


@_replaces("gpu.input_batch._post_update_kernel")
def _append_samples(*arguments: Any) -> None:
    rows, computed, last_sampled, _, _, sampled, _, sampled_counts, _, starts, tokens, _, totals = arguments
    computed[rows] += starts[: len(rows) + 1].diff()
    row, token = rows[sampled_counts > 0], sampled[sampled_counts > 0, 0]
    last_sampled.view(-1)[row] = token.to(last_sampled.dtype)
    tokens[row, totals[row]] = token.to(tokens.dtype)
    totals[row] += 1


# Its sampler.


@_replaces("gpu.sample.logit_bias._bias_kernel")
def _keep_allowed(*arguments: Any) -> None:
    logits, _, _, rows, counts, allowed_ids, _, bias_counts, _, _, _, _, _, _, stop_counts, _, _ = arguments
    assert not (bias_counts[rows].any() or stop_counts[rows].any()), "On a CPU there is no logit_bias or min_tokens."
    for own, row in zip(logits, rows.tolist(), strict=True):
        if counts[row]:
            ids = allowed_ids[row, : counts[row]].long()
            own.copy_(torch.full_like(own, -torch.inf).index_copy(0, ids, own[ids]))


@_replaces("gpu.sample.gumbel._temperature_kernel")
def _apply_temperature(*arguments: Any) -> None:
    logits, _, rows, temperatures, _ = arguments
    logits /= temperatures[rows].where(temperatures[rows] > 0, 1)[:, None]


@_replaces("gpu.sample.gumbel._gumbel_sample_kernel")
def _sample(*arguments: Any) -> None:
    winners, _, scores, _, _, _, _, logits, _, rows, seeds, positions, temperatures, _ = arguments
    places = zip(seeds[rows].tolist(), positions.tolist(), strict=True)
    draws = torch.tensor([[random.Random(f"{seed}/{position}").random()] for seed, position in places])
    cumulative = logits.double().softmax(-1).cumsum(-1)
    drawn = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).clamp(max=logits.shape[1] - 1)
    # The caller takes the best of several columns, so all of them get the same winner.
    winners[:] = drawn.where(temperatures[rows, None] > 0, logits.argmax(-1, keepdim=True))
    scores.zero_()


@_replaces("gpu.sample.logprob._topk_log_softmax_kernel")
def _log_probs(*arguments: Any) -> None:
    log_probs, logits, _, token_ids, _, _ = arguments
    log_probs.copy_(logits.float().log_softmax(-1).gather(1, token_ids))


@_replaces("gpu.sample.logprob._ranks_kernel")
def _ranks(*arguments: Any) -> None:
    ranks, logits, _, token_ids, _ = arguments
    ranks.copy_((logits >= logits.gather(1, token_ids[:, None])).sum(-1))
