"""Reading the files of an FSDP2 checkpoint, whichever version of torch wrote them.

Each pickled DTensor holds its device mesh, whose classes differ between versions. Only the values are needed, so the
mesh is never rebuilt. Nothing is unpickled but tensors and plain data, so a checkpoint cannot run code.
"""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from peft import LoraConfig
from safetensors.torch import save_file

from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.sampler.loading import is_vision_model, load_model, load_tokenizer

_PLAIN = {"collections.OrderedDict", "torch.Size", "torch.device", "torch._utils._rebuild_tensor_v2"}


@dataclass(frozen=True)
class Shard:
    """One rank's part of a tensor."""

    values: torch.Tensor
    whole_shape: torch.Size


def unpack_checkpoint(
    checkpoint: Path, base_model: str, target: Path, trust_remote_code: bool
) -> tuple[str, str | None]:
    """Write the weights under `target`. Return a model and, for a LoRA run, the adapter to put on it.

    verl's own merger would drop the adapter.
    """
    weights = read_weights(checkpoint)
    adapter = {name.replace(".default.", "."): tensor for name, tensor in weights.items() if ".lora_" in name}
    if not adapter:
        model = load_model(base_model, torch.float32, trust_remote_code)
        model.load_state_dict(weights)
        model.save_pretrained(target)
        if is_vision_model(base_model, trust_remote_code):  # vLLM looks for the processor beside the weights
            load_tokenizer(base_model, True, trust_remote_code).save_pretrained(target)
        return str(target), None
    lora = json.loads((checkpoint / "lora_train_meta.json").read_text())
    modules = sorted({name.partition(".lora_")[0].removeprefix("base_model.model.") for name in adapter})
    config = LoraConfig(r=lora["r"], lora_alpha=lora["lora_alpha"], target_modules=modules, task_type="CAUSAL_LM")
    config.base_model_name_or_path = base_model
    config.save_pretrained(str(target))
    save_file(adapter, target / "adapter_model.safetensors")
    return base_model, str(target)


def read_shards(path: Path | str) -> dict[str, Any]:
    """Return a model's or an optimizer's state dict, with a `Shard` in place of each DTensor."""
    unpickling = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
    try:
        return torch.load(path, map_location="cpu", pickle_module=unpickling, weights_only=False)
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise ConfigError(f"{path} cannot be read ({one_line(error)}). Choose another checkpoint.") from None


def read_weights(actor: Path) -> dict[str, torch.Tensor]:
    """Join the model's shards, for any world size."""
    try:
        ranks = json.loads((actor / "fsdp_config.json").read_text())["world_size"]
        states = [read_shards(actor / f"model_world_size_{ranks}_rank_{rank}.pt") for rank in range(ranks)]
    except FileNotFoundError as error:
        raise ConfigError(f"{error.filename} is missing. Older checkpoints are deleted; choose a later one.") from None
    return {name: _join([state[name] for state in states]).contiguous() for name in states[0]}


def _join(shards: list[Any]) -> torch.Tensor:
    first = shards[0]
    if not isinstance(first, Shard):
        return first
    for dimension, size in enumerate(first.whole_shape):
        if first.values.shape[dimension] != size:
            # With replicas, the first ranks hold one whole copy.
            return torch.cat([shard.values for shard in shards], dimension).narrow(dimension, 0, size).clone()
    return first.values


class _Ignored:
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def _rebuild_dtensor(_rebuild: Any, _class: Any, arguments: tuple[Any, ...], state: Any) -> Shard:
    _, slots = state
    return Shard(slots["_local_tensor"], torch.Size(arguments[2]))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path == "torch._tensor._rebuild_from_type_v2":
            return _rebuild_dtensor
        if path in _PLAIN:
            return super().find_class(module, name)
        if module.partition(".")[0] == "torch":
            return _Ignored
        raise pickle.UnpicklingError(f"it holds a {path}, which is no part of a checkpoint")
