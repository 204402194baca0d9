"""From what the user typed to the whole config of a run. Nothing changes a config after this."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.compose import (
    ATTENTION,
    CONFIG_DIR,
    CONFIG_NAME,
    ENV_VARS,
    MODEL,
    TINY,
    Config,
    as_override,
    load_config,
)
from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.dotted_keys import flatten
from minigrid_agentloop.config.hooks import absolute, hook_paths
from minigrid_agentloop.config.requirements import VISION_TOWER
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.demos import COUNTS, levels_in
from minigrid_agentloop.data.levels import level_name, level_names, notes_on_shared_names, spell_out
from minigrid_agentloop.data.task_files import SPLITS, task_file
from minigrid_agentloop.episode.prompts import unfilled_placeholders
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import is_installed
from minigrid_agentloop.launcher.branching import SOURCE, base_of_source, source_of
from minigrid_agentloop.launcher.checks.consistency import check_consistency
from minigrid_agentloop.launcher.checks.model_files import TOKENIZER_FROM, is_shrunk, model_name
from minigrid_agentloop.launcher.console import warn
from minigrid_agentloop.launcher.forking import PY_EXECUTABLE
from minigrid_agentloop.launcher.from_export import base_and_adapter
from minigrid_agentloop.launcher.modes import values_for_mode
from minigrid_agentloop.launcher.rehearsal import rehearsal_of
from minigrid_agentloop.launcher.tasks import other_sources
from minigrid_agentloop.rl.agreement import LIMIT, obstacle_to_gap
from minigrid_agentloop.storage.identity import counts
from minigrid_agentloop.storage.inheritance import check_same_observation, inherit
from minigrid_agentloop.storage.resuming import report_taken, values_to_take
from minigrid_agentloop.storage.run_folder import choose_out_dir, holds_results, read_run
from minigrid_agentloop.storage.trained import SFT_MODEL, exported_model, read_note

# A cluster's workers inherit nothing from this shell. No secret may be listed here, since the config is logged.
_PASSED_ON = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "VLLM_DISABLE_COMPILE_CACHE"),
)


def resolve(
    overrides: Sequence[str], directory: Path = CONFIG_DIR, name: str = CONFIG_NAME, rehearsing: bool = False
) -> Config:
    """The config of `train`."""
    return _with_levels_explained(with_derived_values(chosen_config(overrides, directory, name, rehearsing)))


def resolve_sft(overrides: Sequence[str], rehearsing: bool) -> Config:
    config = _with_demonstrations(_with_starting_model(overrides, CONFIG_DIR, CONFIG_NAME))
    if rehearsing:
        config = rehearsal_of(config, lambda each: _out_dir(each, "sft"))
    return _with_levels_explained(with_derived_values(_with_stored_run(config, "sft"), "sft"))


def _with_levels_explained(config: Config) -> Config:
    for note in notes_on_shared_names(config.settings.all_levels):
        warn(note)
    return config


def chosen_config(
    overrides: Sequence[str], directory: Path = CONFIG_DIR, name: str = CONFIG_NAME, rehearsing: bool = False
) -> Config:
    """All of `train`'s config but the values that follow from others."""
    config = _with_starting_model(overrides, directory, name)
    base = base_of_source(config)
    if MODEL in base:  # the model chooses other settings, so they are composed anew
        config = _with_starting_model([as_override(MODEL, base.pop(MODEL)), *overrides], directory, name)
    config = config.with_values(base)
    if rehearsing:
        config = _with_workable_gap_limit(config)
        check_consistency(with_derived_values(config))  # the rehearsal has other sizes, and could hide a mistake
        config = rehearsal_of(config, _out_dir)
    return _with_workable_gap_limit(_with_stored_run(config, "train"))


def with_derived_values(config: Config, command: str = "train") -> Config:
    values = {"minigrid.levels": level_names(config.settings), "minigrid.out_dir": str(_out_dir(config, command))}
    if config.settings.val_levels:
        values["minigrid.val_levels"] = level_names(config.settings, "val")
    config = config.with_values(values)
    unset = {key: value for key, value in _defaults(config).items() if config.get(key) is None}
    config = config.with_values(unset | _absolute_paths(config))
    unless_given = {key: value for key, value in _suitable_values(config).items() if not config.was_given(key)}
    config = config.with_values(unless_given | _curriculum_levels(config) | values_for_mode(config))
    return config.with_values(base_and_adapter(config, command))


def _with_starting_model(overrides: Sequence[str], directory: Path, name: str) -> Config:
    """A model that `sft` or `export` made brings the settings that its weights expect."""
    config = load_config(overrides, directory, name)
    for warning in unfilled_placeholders(config.settings):
        warn(warning)
    folder = exported_model(config.get(MODEL))
    note = read_note(folder)
    if not note:
        return config
    if note["origin"] == TINY and not config.was_given("model"):
        config = load_config([*overrides, f"model={TINY}"], directory, name)
    config = replace(config, began_as=note["kind"]).with_values({MODEL: folder})
    return inherit(config, note, Role.WARM_START, warn)


def _with_stored_run(config: Config, command: str) -> Config:
    """A resume keeps what the user does not set, so a default can change without stranding a run."""
    out_dir = _out_dir(config, command)
    is_resumed = holds_results(out_dir)
    stored = read_run(out_dir) if is_resumed else source_of(config)
    if not stored or stored["command"] != command:
        return config
    if stored["minigrid"]["env"]["url"] and not config.settings.env.url and not config.was_given("minigrid.env.url"):
        raise ConfigError(
            f"The run in {stored['minigrid']['out_dir']} had its own server. Give minigrid.env.url again, or set it "
            "to null for the bundled one."
        )
    if is_resumed and not config.get(SOURCE) and counts(SOURCE, stored):  # it is not read again
        config = config.with_values({SOURCE: stored["trainer"].get("resume_from_path")})
    if stored.get("recipe") != config.recipe:
        return config
    values = values_to_take(stored, with_derived_values(config, command))
    said = report_taken(values, stored["minigrid"]["out_dir"])
    if not said:
        return config
    warn(f"{said} For a new run, choose another minigrid.out_dir." if is_resumed else said)
    stored_keys = dict(flatten(stored)).keys()
    for key in values.keys() - stored_keys:  # an entry of a dictionary, which the run did without
        if config.get(key) is not None:
            config = config.without(key)
    taken = {key: old for key, (old, _) in values.items() if key in stored_keys}
    return replace(config.with_values(taken), given=config.given.union(taken))


def _with_workable_gap_limit(config: Config) -> Config:
    """A limit that the user asked for must work. The recipe's own gives way to the user's other settings."""
    obstacle = config.settings.max_logprob_gap and obstacle_to_gap(config.tree)
    if not obstacle:
        return config
    if config.was_given(LIMIT):
        raise ConfigError(f"{LIMIT} cannot be checked: with {obstacle}. Change that, or set the limit to null.")
    warn(f"Warning: the log-prob gap is not checked: with {obstacle}.")
    return config.with_values({LIMIT: None})


def _with_demonstrations(config: Config) -> Config:
    """They bring the settings that shaped their observations and replies. Instructions are applied afresh."""
    folders = [Path(folder).expanduser().resolve() for folder in config.settings.sft.demos]
    if not folders:
        raise ConfigError("Say what to learn from: minigrid.sft.demos=FOLDER. `minigrid-agentloop demos` makes one.")
    sets = {folder: _read_demonstrations(folder) for folder in folders}
    values = {"minigrid.sft.demos": [str(folder) for folder in folders]}
    if not config.was_given("minigrid.levels"):
        values["minigrid.levels"] = [level for folder in folders for level in levels_in(folder)]
    config = inherit(config.with_values(values), sets[folders[0]], Role.FROM_DEMOS, warn)

    ours = config.settings
    for folder, stored in sets.items():
        check_same_observation(stored, ours)
        theirs = Settings.parse(stored["minigrid"])
        for key in ("actions", "text_style", "view", "whole_map", "level_kwargs"):
            there = getattr(theirs.env, key)
            here = getattr(ours.env, key)
            if there != here:
                raise ConfigError(f"{folder} has {key} {there}, and this run {here}. Make the two agree.")
        named = sorted(set(ours.missions.held_out) - set(theirs.missions.held_out))
        if named:
            raise ConfigError(f"{folder} may name the {named[0]}. Make it anew, with this minigrid.missions.held_out.")
        if ours.prompt.format == "thought" and theirs.prompt.format != "thought":
            raise ConfigError(f"{folder} holds no thoughts. Leave it out, or add minigrid.prompt.format=action.")
    return config


def _read_demonstrations(folder: Path) -> dict[str, Any]:
    stored = read_run(folder)
    if not stored or stored["command"] != "demos" or not (folder / COUNTS).exists():
        raise ConfigError(
            f"{folder} holds no finished demonstrations. To make some from a log, run: "
            "minigrid-agentloop demos minigrid.demos.source=FOLDER"
        )
    return stored


def _curriculum_levels(config: Config) -> dict[str, Any]:
    curriculum = config.settings.curriculum
    url = config.settings.env.url
    sources = other_sources(config)  # these count as levels
    for spelling in curriculum.weights.keys() - sources:
        name = level_name(spelling, url)
        if name != spelling:
            raise ConfigError(f"minigrid.curriculum.weights: write {name} for {spelling}.")
    stages = []
    for stage in curriculum.stages or ():
        levels = spell_out([entry for entry in stage if entry not in sources], url)
        stages.append(levels + [entry for entry in stage if entry in sources])
    return {"minigrid.curriculum.stages": stages} if stages else {}


def _out_dir(config: Config, command: str = "train") -> Path:
    kind = str(config.recipe)
    if command == "sft":
        kind = f"sft_{kind}"
    if config.rehearsing:
        kind = f"rehearsal_{kind}"
    model = Path(model_name(config))
    if model.name == SFT_MODEL:
        model = model.parent
    settings = config.settings.with_values({"levels": level_names(config.settings)})
    out_dir = choose_out_dir(settings, kind, model.name)
    if re.search(r"[*?\[\]]", str(out_dir)):
        raise ConfigError(f"verl would read {out_dir} as a pattern. Choose a minigrid.out_dir without * ? [ or ].")
    return out_dir


def _defaults(config: Config) -> dict[str, Any]:
    """For the keys that the user has left at null."""
    out_dir = config.out_dir
    values: dict[str, Any] = {"trainer.experiment_name": out_dir.name}
    for split in SPLITS:
        levels = config.settings.levels_for(split)
        values[f"data.{split}_files"] = [str(task_file(out_dir, level, split)) for level in levels]
    if shlex.quote(sys.executable) != sys.executable:  # Ray puts the path into a shell line as it is
        values[PY_EXECUTABLE] = shlex.quote(sys.executable)
    variables = {name: os.environ[name] for name in _PASSED_ON if os.environ.get(name)}
    # verl turns the cache off, for fear of half-written files. Since 2.10, torch writes them atomically.
    variables.setdefault("VLLM_DISABLE_COMPILE_CACHE", "0")
    variables |= {"TENSORBOARD_DIR": str(out_dir / "tensorboard"), "WANDB_DIR": str(out_dir)}
    return values | {f"{ENV_VARS}.{name}": value for name, value in variables.items()}


def _absolute_paths(config: Config) -> dict[str, Any]:
    """Ray's workers do not share our working directory."""
    keys = ["actor_rollout_ref.model.lora_adapter_path", "trainer.default_local_dir", SOURCE]
    keys += [f"minigrid.{key}" for key in Settings.keys_with(Role.PATH)]
    for key in (MODEL, TOKENIZER_FROM):
        if config.get(key) not in (None, TINY) and Path(config.get(key)).expanduser().exists():  # else it is on the hub
            keys.append(key)
    values = {key: str(Path(config.get(key)).expanduser().resolve()) for key in keys if config.get(key)}
    for key, path in hook_paths(config.settings).items():
        values[f"minigrid.{key}"] = absolute(path)
    return values


def _suitable_values(config: Config) -> dict[str, Any]:
    """What this machine, these tasks and this view call for."""
    values: dict[str, Any] = {}
    if config.get("trainer.device") == "cuda" and is_installed("flash_attn"):
        values[ATTENTION] = "flash_attention_2"
    if other_sources(config, SPLITS):
        values["reward.num_workers"] = 1
    if config.settings.env.has_pictures:
        values["actor_rollout_ref.model.exclude_modules"] = VISION_TOWER
        if config.get(MODEL) == TINY and not is_shrunk(config):
            values |= {"minigrid.tiny.architecture": "qwen3_vl", "minigrid.env.tile_size": 8}
    return values
