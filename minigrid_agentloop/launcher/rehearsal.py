"""`--rehearse`: a GPU run on a CPU, with the same trainer and real vLLM. configs/rehearsal.yaml lists what changes."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from minigrid_agentloop.config.compose import CONFIG_DIR, ENV_VARS, MODEL, TINY, Config
from minigrid_agentloop.config.modes import mode_of
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.launcher.checks.model_files import ARCHITECTURE_FROM, TOKENIZER_FROM
from minigrid_agentloop.launcher.console import warn
from minigrid_agentloop.launcher.ray import is_local
from minigrid_agentloop.storage.run_folder import holds_results, read_run

_TRANSFER = "actor_rollout_ref.rollout.checkpoint_engine.backend"
_TINY_ARCHITECTURE = "minigrid.tiny.architecture"
_LARGEST_KEPT_MODEL = 2**30
Changes = dict[str, Any]


def rehearsal_of(config: Config, out_dir_of: Callable[[Config], Path]) -> Config:
    """Also print every difference from the GPU run. `out_dir_of` names the folder that a config would run in."""
    if config.get("actor_rollout_ref.rollout.name") != "vllm":
        raise ConfigError("--rehearse is for recipes that use vLLM. Add recipe=l40s or recipe=node8, or leave it out.")
    table = yaml.safe_load((CONFIG_DIR / "rehearsal.yaml").read_text())
    config = replace(config, rehearsing=True)
    changes = _model_changes(config, table, out_dir_of)
    changes = changes | _machine_changes(config.with_values(changes), table)
    warn("Rehearsing on a CPU. These settings differ from the GPU run:")
    for key, value in changes.items():
        if config.get(key) != value:
            warn(f"  {key.replace(f'{ENV_VARS}.', '$')}: {_show(config.get(key))} -> {_show(value)}")
    return config.with_values(changes)


def _model_changes(config: Config, table: dict[str, Any], out_dir_of: Callable[[Config], Path]) -> Changes:
    """The model itself if it is small, and else a shrunk one. The tiny model stands in for one that is out of reach."""
    model = config.get(MODEL)
    tiny = table["with_the_tiny_model"]
    is_small_export = config.began_as and _is_small(model)  # such as that of a rehearsal of `sft`
    if config.was_typed(_TINY_ARCHITECTURE) and not is_small_export:
        return tiny | {_TINY_ARCHITECTURE: config.get(_TINY_ARCHITECTURE)}
    if model == TINY:
        return tiny

    if not config.was_typed(MODEL):
        if _holds_a_run_of_the_tiny_model(out_dir_of(config.with_values(tiny))):
            warn(f"This rehearsal began with the tiny model in place of {model}, and goes on with it.")
            return tiny
        if not _can_be_fetched(model):
            warn(f"The hub does not answer for {model}, so the tiny model stands in, with its own tokenizer.")
            return tiny
    elif config.settings.out_dir and _holds_a_run_of_the_tiny_model(out_dir_of(config)):
        raise ConfigError(
            f"{config.settings.out_dir} holds a rehearsal of the tiny model. To rehearse {model}, choose another "
            f"minigrid.out_dir. To resume that one, add {_TINY_ARCHITECTURE}=qwen3, or with pictures qwen3_vl."
        )
    return _weights_changes(config, table) | _batch_changes(config, table)


def _weights_changes(config: Config, table: dict[str, Any]) -> Changes:
    model = config.get(MODEL)
    if _is_small(model):
        changes: Changes = {}
        for group in table["with_real_weights"]:
            if not any(map(config.was_given, group)):
                changes |= group
        return changes
    if Path(model).expanduser().is_dir():
        model = str(Path(model).expanduser().resolve())  # an export reads the tokenizer from there
    sources = {key: config.get(key) or model for key in (TOKENIZER_FROM, ARCHITECTURE_FROM)}
    return table["with_a_shrunk_model"] | sources


def _batch_changes(config: Config, table: dict[str, Any]) -> Changes:
    command = "sft" if config.settings.sft.demos else "train"
    limits = table["batch_with_a_real_tokenizer"][command]
    if any(map(config.was_typed, limits)):  # these sizes must suit each other
        return {}
    return {key: min(config.get(key), most) for key, most in limits.items() if config.get(key)}


def _machine_changes(config: Config, table: dict[str, Any]) -> Changes:
    changes = dict(table["always"])
    if is_local(config):
        changes["trainer.nnodes"] = 1
    if mode_of(config.tree) == "separate_async":
        changes[_TRANSFER] = "object_store"
    if config.was_typed("trainer.default_local_dir"):
        changes["trainer.default_local_dir"] = f"{config.get('trainer.default_local_dir')}-rehearsal"
    if config.get("trainer.resume_mode") == "resume_path":
        changes["trainer.resume_mode"] = "auto"
    sizes = {key: most for key, most in table["at_most_unless_given"].items() if not config.was_typed(key)}
    for key, most in (table["at_most"] | sizes).items():
        changes[key] = min(config.get(key) or most, most)
    return changes


def _holds_a_run_of_the_tiny_model(out_dir: Path) -> bool:
    """A shrunk model is not meant, although its path is `tiny` too."""
    stored = read_run(out_dir) if holds_results(out_dir) else None
    model = (stored or {}).get("actor_rollout_ref", {}).get("model", {})
    return model.get("path") == TINY and not model.get("hf_config_path")


def _can_be_fetched(model: str) -> bool:
    from minigrid_agentloop.models.hub import file_size  # the hub's client is slow to import

    if Path(model).expanduser().is_dir():
        return True
    return all(file_size(model, file) is not None for file in ("config.json", "tokenizer_config.json"))


def _is_small(model: str) -> bool:
    """A model that the hub has in shards is not. Nor is one that it lacks, which the checks will go on to refuse."""
    from minigrid_agentloop.models.hub import WEIGHT_FILES, file_size

    folder = Path(model).expanduser()
    if folder.is_dir():
        files = [*folder.glob("*.safetensors")] or [*folder.glob("pytorch_model*.bin")]
        if not files:
            raise ConfigError(f"{folder} holds no weights. Check {MODEL}.")
        return sum(file.stat().st_size for file in files) <= _LARGEST_KEPT_MODEL
    for file in WEIGHT_FILES:
        size = file_size(model, file)
        if size:
            return size <= _LARGEST_KEPT_MODEL
    return False


def _show(value: Any) -> str:
    return "null" if value is None else one_line(value, 120)
