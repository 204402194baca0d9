"""Starting from a merged export without rounding away what it has learned.

A LoRA update is mostly smaller than a weight's last digit in 16 bits. So a merged export also holds the adapter that
went into it, and a run that computes in 16 bits takes the base and goes on training that adapter.
"""

import json
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.compose import MODEL, Config
from minigrid_agentloop.errors import one_line
from minigrid_agentloop.launcher.branching import source_of
from minigrid_agentloop.launcher.console import warn
from minigrid_agentloop.launcher.sft_config import lora_rank
from minigrid_agentloop.storage.run_folder import holds_results, read_run
from minigrid_agentloop.storage.trained import ADAPTER, base_of_adapter, is_replaced, read_note, starting_model

_A = "actor_rollout_ref"
_ADAPTER_PATH = f"{_A}.model.lora_adapter_path"
_CRITIC = "critic.model.path"


def base_and_adapter(config: Config, command: str) -> dict[str, Any]:
    """The values that put those two in the export's place, if it is right to."""
    rank = lora_rank(config) if command == "sft" else config.get(f"{_A}.model.lora_rank")
    export = config.get(MODEL)
    adapter_config = Path(export, ADAPTER, "adapter_config.json")
    note = read_note(export)
    if not rank or config.get(_ADAPTER_PATH) or not note or "adapter" not in note or not adapter_config.exists():
        return {}
    peft = json.loads(adapter_config.read_text())
    base = base_of_adapter(adapter_config.parent) or ""

    began_with = _model_of_stored_run(config)
    if began_with and starting_model(began_with) == export:
        if not began_with["lora_adapter_path"]:  # its checkpoints fit only the weights that it began with
            return {}
        base = began_with["path"]
    elif not _computes_in_16_bits(config):
        return {}
    elif obstacle := _obstacle(config, rank, base, peft, note):
        warn(
            f"Warning: this run rounds the merged weights of {export} to 16 bits, and loses some of their training. "
            f"It would start from their base and adapter instead, but {obstacle}."
        )
        return {}

    values = {MODEL: base, _ADAPTER_PATH: str(adapter_config.parent)}
    if not config.was_given(_CRITIC):  # which would follow the actor's path
        values[_CRITIC] = export
    return values


def _model_of_stored_run(config: Config) -> dict[str, Any] | None:
    """Of the run that this one resumes, or branches from."""
    stored = read_run(config.out_dir) if holds_results(config.out_dir) else source_of(config)
    if stored and stored["command"] in ("train", "sft"):
        return stored[_A]["model"]
    return None


def _computes_in_16_bits(config: Config) -> bool:
    trainer = config.get(f"{_A}.actor.fsdp_config.mixed_precision.param_dtype") or "bf16"
    return "32" not in trainer


def _obstacle(config: Config, rank: int, base: str, peft: dict[str, Any], note: dict[str, Any]) -> str | None:
    if Path(base).is_absolute() and not Path(base).exists():
        return f"the base, {base}, is not there"
    if is_replaced(base, note.get("base_digest")):
        return f"the base, {base}, has been replaced"
    if config.get(f"{_A}.actor.use_kl_loss"):
        return "the KL reference would then be the base"
    ours = config.resolved()[_A]["model"] | {"lora_rank": rank}
    theirs = note["adapter"] | {"lora_rank": peft["r"], "lora_alpha": peft["lora_alpha"]}
    for key, value in theirs.items():
        if ours.get(key) != value:
            return f"the adapter was made with {key}={one_line(value, 40)}"
    return None
