"""A checkpoint as one set of weights, which is shown to compute what the trained model did."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from minigrid_agentloop.errors import RunError
from minigrid_agentloop.models.shards import unpack_checkpoint
from minigrid_agentloop.sampler.adapters import load_adapter, merge
from minigrid_agentloop.sampler.loading import load_model, save_model

_TOLERANCE = 1e-4  # as a share of the largest logit; fp32's rounding is about a hundredth of it


def save_merged(shards: Path, base: str, folder: Path, dtype: str, trust_remote_code: bool) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as unpacked:
        weights, adapter = unpack_checkpoint(shards, base, Path(unpacked), trust_remote_code)
        model = load_model(weights, torch.float32, trust_remote_code)
        if adapter:
            model = load_adapter(model, adapter)
            trained = _logits(model)
            model = merge(model)
            _check_gives(trained, model, "Merging the adapter")
        wanted = _save(model, folder, getattr(torch, dtype))
    del model  # two copies may not fit into memory
    _check_gives(wanted, load_model(str(folder), torch.float32, trust_remote_code), "Saving the model and loading it")


def _save(model: Any, folder: Path, dtype: torch.dtype) -> torch.Tensor:
    """Return the logits that the files should give: those of the rounded weights, computed in fp32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype).float()
    logits = _logits(model)
    save_model(model.to(dtype), folder)
    return logits


@torch.no_grad()
def _logits(model: Any) -> torch.Tensor:
    ids = 40 + torch.arange(32).view(8, 4)
    return model(input_ids=ids, use_cache=False).logits


def _check_gives(wanted: torch.Tensor, model: Any, step: str) -> None:
    # The median over tokens, since rounding can send one of them to another expert.
    error = (_logits(model) - wanted).abs().amax(-1).median()
    if not error <= _TOLERANCE * wanted.abs().max():
        raise RunError(
            f"{step} changed its logits by {error:.2g}, so nothing was exported. The checkpoint is unharmed, and "
            "a LoRA run's adapter can be had with minigrid.export.format=adapter."
        )
