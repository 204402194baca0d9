"""Going on from another run's checkpoint with new settings, which `trainer.resume_from_path` asks for.

The checkpoint is copied into the new run's folder. From then on that is a run like any other, and needs the first
no more.
"""

import shutil
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.compose import MODEL, TINY, Config
from minigrid_agentloop.config.dotted_keys import matches
from minigrid_agentloop.data.task_files import training_layouts
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.files import new_folder
from minigrid_agentloop.storage.checkpoints import mark_complete, read_state, write_state
from minigrid_agentloop.storage.identity import Content, Run, differences, identity_of
from minigrid_agentloop.storage.run_folder import TINY_FOLDER, holds_results, listed, read_run
from minigrid_agentloop.storage.trained import (
    Checkpoint,
    find_checkpoint,
    join_layouts,
    read_layouts,
    starting_model,
    write_layouts,
)

SOURCE = "trainer.resume_from_path"
_M = "actor_rollout_ref.model"
_SHAPE_A_CHECKPOINT = f"""
    {_M}.path  {_M}.lora_adapter_path  {_M}.hf_config_path  {_M}.lora_rank  {_M}.lora_alpha  {_M}.*_modules
    *.actor.strategy  *.actor.*.fsdp_size  *.actor.optim.optimizer*  trainer.n_gpus_per_node  trainer.nnodes
    minigrid.tiny.*  critic.model.*
"""
_SHAPE_THE_TASKS = "data.*  minigrid.levels  minigrid.rows.*  minigrid.curriculum.*  minigrid.missions.*"


def is_branch(config: Config) -> bool:
    """A run that goes back to a checkpoint of its own is none."""
    path = config.get(SOURCE)
    return bool(path) and Path(path).parent != Path(config.get("trainer.default_local_dir"))


def source_of(config: Config) -> Run | None:
    """The config of the run whose checkpoint is named, if that is still there."""
    if not config.get(SOURCE):
        return None
    for folder in Path(config.get(SOURCE)).expanduser().resolve().parents:
        run = read_run(folder)
        if run:
            return run
    return None


def base_of_source(config: Config) -> dict[str, Any]:
    """The keys that name the model under the checkpoint, where the user has not."""
    source = source_of(config)
    if not source or source["command"] != "train":
        return {}
    model = source["actor_rollout_ref"]["model"]
    values = {f"{_M}.{key}": model.get(key) for key in ("tokenizer_path", "hf_config_path", "custom_chat_template")}
    values[MODEL] = starting_model(model)
    if values[MODEL] == model["path"]:
        values[f"{_M}.lora_adapter_path"] = model["lora_adapter_path"]
    return {key: value for key, value in values.items() if value != config.get(key) and not config.was_given(key)}


def check_branch(config: Config, run: Run) -> None:
    if not is_branch(config) or holds_results(config.out_dir):
        return
    checkpoint = _checkpoint(config)
    changes = differences(identity_of(checkpoint.run), identity_of(run))
    misfits = {key: change for key, change in changes.items() if matches(key, _SHAPE_A_CHECKPOINT)}
    if misfits:
        raise ConfigError(f"The checkpoint of {checkpoint.folder} does not fit this run:{listed(misfits)}")
    for key, (old, _) in changes.items():
        given = key.partition("[")[0]
        is_users_file = isinstance(old, Content) and not old.name.startswith("rows/") and key != SOURCE
        if is_users_file and not config.was_given(given):
            raise ConfigError(
                f"{checkpoint.folder} had {given}={one_line(old.name)}, which is never taken from a stored run. "
                "Give it again, or give the value that this run is to have."
            )
    if config.get("trainer.total_training_steps") <= checkpoint.step:
        raise ConfigError(f"The steps count on from {checkpoint.step}. Set trainer.total_training_steps above that.")


def begin_branch(config: Config, run: Run) -> None:
    if not is_branch(config) or holds_results(config.out_dir):
        return
    checkpoint = _checkpoint(config)
    source = checkpoint.folder
    write_layouts(config.out_dir, join_layouts(training_layouts(source), read_layouts(source)), source)
    if config.get(MODEL) == TINY:
        with new_folder(config.out_dir / TINY_FOLDER) as copy:
            shutil.copytree(source / TINY_FOLDER, copy, dirs_exist_ok=True)

    original = Path(config.get(SOURCE))
    state = read_state(original)
    changes = differences(identity_of(checkpoint.run), identity_of(run))
    checkpoints = Path(config.get("trainer.default_local_dir"))
    with new_folder(checkpoints) as scratch:
        copy = scratch / original.name
        shutil.copytree(original, copy, ignore=shutil.ignore_patterns("metrics.json", "data.pt"))
        if state and any(matches(key, _SHAPE_THE_TASKS) for key in changes):
            write_state(copy, state | {"curriculum": {}})
        mark_complete(scratch, checkpoint.step)


def _checkpoint(config: Config) -> Checkpoint:
    path = Path(config.get(SOURCE))
    source = source_of(config)
    step = path.name.removeprefix("global_step_")
    if not source or source["command"] != "train" or not step.isdigit() or not int(step):
        raise ConfigError(
            f"{SOURCE} takes FOLDER/checkpoints/global_step_N of a training run, and {path} is none. To start from "
            f"the weights alone, export them, and give that folder as {MODEL}."
        )
    checkpoints = Path(config.get("trainer.default_local_dir"))
    if checkpoints.exists() and any(checkpoints.iterdir()):
        raise ConfigError(f"{checkpoints} is not empty. Choose another trainer.default_local_dir.")
    return find_checkpoint(Path(source["minigrid"]["out_dir"]), source, int(step))
