"""The limits that the sampler and the trainer both put on logits."""

from collections.abc import Mapping, Sequence

import torch

_RULED_OUT = -1e9  # minus infinity would make an entropy NaN


def rule_out(logits: torch.Tensor, ids: Sequence[int]) -> torch.Tensor:
    return logits.index_fill(-1, torch.tensor(ids, device=logits.device), _RULED_OUT) if ids else logits


def keep_allowed(logits: torch.Tensor, allowed_ids: Mapping[int, Sequence[int]]) -> torch.Tensor:
    """Rule out the other tokens in each row that `allowed_ids` names."""
    if not allowed_ids:
        return logits
    is_ruled_out = torch.zeros_like(logits, dtype=torch.bool)
    is_ruled_out[list(allowed_ids)] = True
    rows = [row for row, ids in allowed_ids.items() for _ in ids]
    is_ruled_out[rows, [token for ids in allowed_ids.values() for token in ids]] = False
    return logits.masked_fill(is_ruled_out, _RULED_OUT)
