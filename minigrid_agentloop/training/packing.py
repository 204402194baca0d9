"""Whether a model keeps apart the sequences that share a row, found by trying it. This needs no verl.

Attention can be told where a sequence ends. A convolution or a recurrent layer often cannot, and then carries one
sequence's state into the next without any error.
"""

from typing import Any

import torch

from minigrid_agentloop.training import prefix_tree

_SEQUENCES = 8
_TOKENS = 4  # a leak is strongest in a sequence's first tokens
# As a share of a hidden state's length. Both are well above rounding.
_TOLERANCE_IN_32_BITS = 1e-3
_TOLERANCE_IN_16_BITS = 0.1


class PackingTrial:
    """Passes short sequences through the model each on its own, and then in the ways that training would like to."""

    def __init__(self, model: Any, device: Any, dtype: torch.dtype, position_rows: int | None = None) -> None:
        """`position_rows` is for a vision model that has positions in several dimensions."""
        self._model = model
        self._dtype = dtype
        self._position_rows = position_rows
        self._tolerance = _TOLERANCE_IN_32_BITS if dtype == torch.float32 else _TOLERANCE_IN_16_BITS
        self._ids = 40 + torch.arange(_SEQUENCES * _TOKENS, device=device).view(_SEQUENCES, _TOKENS)
        self._ids[1::2, 0] = self._ids[::2, 0]  # pairs begin alike
        self._positions = torch.arange(_TOKENS, device=device).repeat(_SEQUENCES, 1)
        self._alone = self._hidden_states(self._ids, self._positions, attention_mask=torch.ones_like(self._ids))

    def can_pack(self, with_boundaries: bool) -> bool:
        """End to end, as verl packs them. It tells the boundaries to a model that asks for them."""
        boundaries = {}
        if with_boundaries:
            starts = torch.arange(_SEQUENCES + 1) * _TOKENS
            boundaries = {"cu_seqlens": starts.to(self._ids.device), "cu_seqlens_cpu": starts}

        def packed(changed: slice = slice(0)) -> torch.Tensor:
            ids = self._ids.clone()
            ids[changed] += ids.numel()
            return self._hidden_states(ids.view(1, -1), self._positions.view(1, -1), **boundaries).view_as(self._alone)

        states = packed()
        # A faint leak hides within the tolerance, and grows with a sequence's length. But in passes of one shape,
        # other tokens before a sequence must change it no more than other tokens after it do: mostly not at all.
        half = _SEQUENCES // 2
        from_before = _error(packed(slice(0, None, 2))[1::2], states[1::2])
        from_after = _error(packed(slice(half, None))[:half], states[:half])
        return _error(states, self._alone) <= self._tolerance and from_before <= 10 * from_after

    def can_share_prefixes(self) -> bool:
        tree = prefix_tree.PrefixTree.of(self._ids.tolist(), self._ids.device)
        config = self._model.config
        own_attention = config._attn_implementation
        config._attn_implementation = prefix_tree.ATTENTION
        states = self._hidden_states(**tree.model_inputs())
        config._attn_implementation = own_attention
        return _error(states[:, tree.node_of_token].view_as(self._alone), self._alone) <= self._tolerance

    @torch.no_grad()
    def _hidden_states(self, input_ids: torch.Tensor, position_ids: torch.Tensor, **others: Any) -> torch.Tensor:
        """Logits would not do: a new critic's head gives 0 for everything."""
        if self._position_rows:
            position_ids = position_ids.repeat(self._position_rows, 1, 1)
        states = []
        hook = self._model.get_decoder().register_forward_hook(lambda _, __, output: states.append(output[0]))
        with hook, torch.autocast(input_ids.device.type, self._dtype, enabled=self._dtype != torch.float32):
            self._model(input_ids=input_ids, position_ids=position_ids, use_cache=False, return_dict=True, **others)
        return states[0].float()


def _error(states: torch.Tensor, wanted: torch.Tensor) -> float:
    """The median sequence's worst token. Rounding can send a token to another expert, but seldom does."""
    errors = (states - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    return errors.amax(1).median().item()


def alike_in_length(sequences: list[list[int]], most_tokens: int) -> list[list[int]]:
    """Deal the sequences' numbers into micro-batches that hold at most so many tokens with their padding."""
    parts = []
    numbers = sorted(range(len(sequences)), key=lambda number: -len(sequences[number]))
    while numbers:
        count = max(1, most_tokens // len(sequences[numbers[0]]))
        parts.append(numbers[:count])
        del numbers[:count]
    return parts
