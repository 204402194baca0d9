"""`--rehearse`: a GPU run on a CPU, with the same trainer and real vLLM. configs/rehearsal.yaml lists what changes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from minigrid_agentloop.config.compose import CONFIG_DIR, ENV_VARS, MODEL, Config
from minigrid_agentloop.config.modes import mode_of
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.launcher.console import warn
from minigrid_agentloop.launcher.ray import is_local

_LIBRARIES = "actor_rollout_ref.model.external_lib"
_TRANSFER = "actor_rollout_ref.rollout.checkpoint_engine.backend"
_CPU_ENGINE = "minigrid_agentloop.training.cpu.engine"
_LARGEST_KEPT_MODEL = 2**30


def rehearsal_of(config: Config) -> Config:
    """Also print every difference from the GPU run."""
    if config.get("actor_rollout_ref.rollout.name") != "vllm":
        raise ConfigError("--rehearse is for recipes that use vLLM. Add recipe=l40s or recipe=node8, or leave it out.")
    changes = _changes(config)
    warn("Rehearsing on a CPU. These settings differ from the GPU run:")
    for key, value in changes.items():
        if config.get(key) != value:
            warn(f"  {key.replace(f'{ENV_VARS}.', '$')}: {_show(config.get(key))} -> {_show(value)}")
    return replace(config, rehearsing=True).with_values(changes)


def _changes(config: Config) -> dict[str, Any]:
    table = yaml.safe_load((CONFIG_DIR / "rehearsal.yaml").read_text())
    changes = {} if _is_small_and_local(config.get(MODEL)) else table["with_the_tiny_model"]
    changes |= table["always"]
    if config.was_typed("minigrid.tiny.architecture"):
        changes.pop("minigrid.tiny.architecture", None)
    libraries = config.get(_LIBRARIES) or []
    changes[_LIBRARIES] = [*([libraries] if isinstance(libraries, str) else libraries), _CPU_ENGINE]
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


def _is_small_and_local(model: str) -> bool:
    size = sum(file.stat().st_size for file in Path(model).expanduser().glob("*.safetensors"))
    return 0 < size <= _LARGEST_KEPT_MODEL


def _show(value: Any) -> str:
    return "null" if value is None else one_line(value, 120)
