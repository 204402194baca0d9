"""Reading the files of an FSDP2 checkpoint, whichever version of torch wrote them, without running code.

The files are pickles, and a pickle can call any function that it names. So the names are listed before a file is
opened, and must be those of tensors and plain data.

Each pickled DTensor holds its device mesh, whose classes differ between versions. Only the values are needed, so the
mesh is never rebuilt.
"""

import json
import pickle
import struct
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed.tensor  # adds DTensor's classes to the names that torch holds safe
from safetensors.torch import save_file

from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.sampler.adapters import adapter_config, adapter_tensors
from minigrid_agentloop.sampler.loading import (
    empty_model,
    has_vision_tower,
    load_model,
    read_architecture,
    save_model,
    save_tokenizer,
)
from minigrid_agentloop.storage.checkpoints import last_checkpoint

# Beyond the names that `torch.load` allows with `weights_only`.
_ALSO_SAFE = {
    # Parts of a device mesh, in one version of torch or another.
    "torch.distributed._mesh_layout._FlatLayout",
    "torch.distributed._mesh_layout._MeshLayout",
    # The state of NumPy's random generator.
    "numpy._core.multiarray._reconstruct",
    "numpy.core.multiarray._reconstruct",
    "numpy.dtype",
    "numpy.ndarray",
}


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
    if not any(".lora_" in name for name in weights):
        model = load_model(base_model, torch.float32, trust_remote_code)
        model.load_state_dict(weights)
        save_model(model, target)
        if has_vision_tower(model.config):
            save_tokenizer(base_model, target, True, trust_remote_code)
        return str(target), None
    lora = json.loads((checkpoint / "lora_train_meta.json").read_text())
    base = empty_model(read_architecture(base_model, trust_remote_code), trust_remote_code)
    adapter = adapter_tensors(weights, base)
    config = adapter_config(adapter, base, lora["r"], lora["lora_alpha"])
    config.base_model_name_or_path = base_model
    config.save_pretrained(str(target))
    save_file(adapter, target / "adapter_model.safetensors")
    return base_model, str(target)


def check_resumed_checkpoint(trainer: Any) -> None:
    """Call this before verl resumes, since it unpickles unchecked. `trainer` is that section of its config."""
    if trainer.resume_mode == "disable":
        return
    folders = []
    if trainer.resume_from_path:  # verl's SFT takes it in the mode `auto` too
        folders.append(Path(trainer.resume_from_path))
    if trainer.resume_mode == "auto":
        checkpoints = Path(trainer.default_local_dir)
        folders.append(checkpoints / f"global_step_{last_checkpoint(checkpoints)}")
    for folder in folders:
        # Unlike `rglob`, this follows a link in the place of `actor` or `critic`, as verl will.
        for path in [*folder.glob("*.pt"), *folder.glob("*/*.pt")]:
            _check_holds_no_code(path)


def _check_holds_no_code(path: Path | str) -> None:
    """Refuse all but what `torch.save` writes of tensors and plain data. A TorchScript archive, too, is a program."""
    try:
        names = set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    except (ValueError, RuntimeError, EOFError, IndexError, struct.error, pickle.UnpicklingError) as error:
        raise _unreadable(path, error) from None
    unsafe = sorted(names - _ALSO_SAFE)
    if unsafe:
        raise _unreadable(path, f"it names {unsafe[0]}, and could run code")


def read_shards(path: Path | str) -> dict[str, Any]:
    """Return what a checkpoint's file holds, with a `Shard` in place of each DTensor."""
    _check_holds_no_code(path)
    unpickling = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
    try:
        return torch.load(path, map_location="cpu", pickle_module=unpickling, weights_only=False)
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise _unreadable(path, error) from None


def read_weights(actor: Path) -> dict[str, torch.Tensor]:
    """Join the model's shards, for any world size."""
    try:
        ranks = json.loads((actor / "fsdp_config.json").read_text())["world_size"]
        states = [read_shards(actor / f"model_world_size_{ranks}_rank_{rank}.pt") for rank in range(ranks)]
    except FileNotFoundError as error:
        raise ConfigError(f"{error.filename} is missing. Older checkpoints are deleted; choose a later one.") from None
    return {name: _join([state[name] for state in states]).contiguous() for name in states[0]}


def _unreadable(path: Path | str, cause: object) -> ConfigError:
    return ConfigError(f"{path} cannot be read ({one_line(cause)}). Choose another checkpoint.")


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
        if name == "_rebuild_from_type_v2":
            return _rebuild_dtensor
        if module.startswith("torch.distributed."):
            return _Ignored
        return super().find_class(module, name)
