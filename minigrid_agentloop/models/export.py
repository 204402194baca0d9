"""A checkpoint as a folder that plain transformers or peft loads, with the settings that its weights expect."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from transformers.utils import logging

from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.dotted_keys import nest
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.task_files import training_layouts
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.files import new_folder, write_text
from minigrid_agentloop.models.card import write_card
from minigrid_agentloop.models.merging import save_merged
from minigrid_agentloop.models.shards import unpack_checkpoint
from minigrid_agentloop.sampler.loading import has_vision_tower, load_tokenizer, read_architecture, save_tokenizer
from minigrid_agentloop.storage.run_folder import FORMAT_VERSION
from minigrid_agentloop.storage.trained import (
    ADAPTER,
    NOTE,
    SHAPE_AN_ADAPTER,
    Checkpoint,
    inherited_layouts,
    join_layouts,
    local_paths_in,
    read_layouts,
    read_note,
    starting_model,
    write_layouts,
)


def export(checkpoint: Checkpoint, target: Path, form: str, dtype: str, trust_remote_code: bool) -> None:
    """`trust_remote_code` is the word of whoever runs this. The stored run has no say, since it may be anybody's."""
    assert checkpoint.shards, "step 0 has nothing to export"
    base = checkpoint.base_model
    stored = checkpoint.model_config
    is_adapter = form == "adapter"
    has_adapter = (checkpoint.shards / "lora_train_meta.json").exists()
    if is_adapter and not has_adapter:
        raise ConfigError("This run trained all weights, so it has no adapter. Use minigrid.export.format=merged.")

    logging.disable_progress_bar()
    with _explaining_remote_code(base), new_folder(target) as folder:
        sees = has_vision_tower(read_architecture(base, trust_remote_code))
        if is_adapter:
            unpack_checkpoint(checkpoint.shards, base, folder, trust_remote_code)
        else:
            save_merged(checkpoint.shards, base, folder, dtype, trust_remote_code)
            if has_adapter:  # for runs in 16 bits, which would round most of it out of the merged weights
                unpack_checkpoint(checkpoint.shards, base, folder / ADAPTER, trust_remote_code)
                _name_its_base(folder / ADAPTER, _relative(base, target / ADAPTER))
        tokenizer_path = stored["tokenizer_path"] or base
        save_tokenizer(tokenizer_path, folder, sees, trust_remote_code, stored["custom_chat_template"])

        note = _note(checkpoint)
        for section, key in local_paths_in(note):
            section[key] = _relative(section[key], target)
        write_text(folder / NOTE, yaml.safe_dump(note, sort_keys=False, allow_unicode=True))
        write_card(folder, note, checkpoint, load_tokenizer(str(folder), False, trust_remote_code), sees)
        for name, text in checkpoint.notebooks.items():
            write_text(folder / "memory" / name, f"{text}\n")
        run = checkpoint.folder
        write_layouts(folder, join_layouts(training_layouts(run), read_layouts(run), inherited_layouts(stored)), run)


@contextmanager
def _explaining_remote_code(model: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" not in str(error):  # transformers has no class for this error
            raise
        raise ConfigError(
            f"The model {one_line(model)} comes with code. If you trust it, add minigrid.eval.trust_remote_code=true."
        ) from None


def _relative(path: str, folder: Path) -> str:
    """An export gets published, so it names a local file only by the way there. The dot tells it from a Hub name."""
    if not Path(path).is_absolute():
        return path
    relative = os.path.relpath(path, folder.resolve())
    return relative if relative.startswith("../") else f"./{relative}"


def _name_its_base(adapter: Path, base: str) -> None:
    file = adapter / "adapter_config.json"
    write_text(file, json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": base}, indent=2))


def _note(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = Settings.parse(checkpoint.run["minigrid"])
    origin = checkpoint.model_config["path"]
    if Path(origin).is_absolute():  # a path on this machine would mean nothing to whoever gets the model
        origin = (read_note(starting_model(checkpoint.model_config)) or {}).get("origin")
    return {
        "format_version": FORMAT_VERSION,
        "command": "export",
        "kind": checkpoint.kind,
        "origin": origin,
        "step": checkpoint.step,
        "base_digest": checkpoint.base_digest,
        "adapter": {key: checkpoint.model_config.get(key) for key in SHAPE_AN_ADAPTER},
        "minigrid": nest(settings.values(Role.EXPORTED), into={}),
    }
