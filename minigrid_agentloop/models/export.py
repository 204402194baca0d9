"""A checkpoint as a folder that plain transformers or peft loads, with the settings that its weights expect."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml
from peft import PeftModel
from transformers.utils import logging

from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.dotted_keys import nest
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.task_files import training_layouts
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import new_folder, write_text
from minigrid_agentloop.models.shards import unpack_checkpoint
from minigrid_agentloop.sampler.loading import is_vision_model, load_model, load_tokenizer
from minigrid_agentloop.storage.run_folder import FORMAT_VERSION
from minigrid_agentloop.storage.trained import (
    NOTE,
    Checkpoint,
    inherited_layouts,
    join_layouts,
    read_layouts,
    read_note,
    write_layouts,
)

_TRAINING = {
    "SFT": "fine-tuned on demonstrations",
    "RL": "trained with GRPO",
    "SFT+RL": "fine-tuned, then trained with GRPO",
}


def export(checkpoint: Checkpoint, target: Path, form: str, dtype: str) -> None:
    assert checkpoint.shards, "step 0 has nothing to export"
    base, model = checkpoint.base_model, checkpoint.model_config
    trusted = model["trust_remote_code"]
    sees = is_vision_model(base, trusted)
    logging.disable_progress_bar()
    with new_folder(target) as folder, tempfile.TemporaryDirectory(dir=target.parent) as unpacked:
        if form == "adapter":
            if not (checkpoint.shards / "lora_train_meta.json").exists():
                raise ConfigError(
                    "This run trained all weights, so it has no adapter. Use minigrid.export.format=merged."
                )
            unpack_checkpoint(checkpoint.shards, base, folder, trusted)
        else:
            weights, adapter = unpack_checkpoint(checkpoint.shards, base, Path(unpacked), trusted)
            whole = load_model(weights, torch.float32, trusted)
            whole = PeftModel.from_pretrained(whole, adapter).merge_and_unload() if adapter else whole
            whole.to(getattr(torch, dtype)).save_pretrained(folder)
        tokenizer = load_tokenizer(model["tokenizer_path"] or base, sees, trusted, model["custom_chat_template"])
        tokenizer.save_pretrained(folder)
        note = _note(checkpoint)
        (folder / NOTE).write_text(yaml.safe_dump(note, sort_keys=False, allow_unicode=True), encoding="utf-8")
        (folder / "README.md").write_text(_card(note, checkpoint, form == "adapter", sees), encoding="utf-8")
        for name, text in checkpoint.notebooks.items():
            write_text(folder / "memory" / name, f"{text}\n")
        run = checkpoint.folder
        write_layouts(folder, join_layouts(training_layouts(run), read_layouts(run), inherited_layouts(model)))


def _note(checkpoint: Checkpoint) -> dict[str, Any]:
    path, settings = checkpoint.model_config["path"], Settings.parse(checkpoint.run["minigrid"])
    sections = nest(settings.values(Role.EXPORTED), into={})
    # A path on this machine would mean nothing to whoever gets the model.
    origin = (read_note(path) or {}).get("origin") if Path(path).is_absolute() else path
    about = {"kind": checkpoint.kind, "origin": origin, "step": checkpoint.step}
    return {"format_version": FORMAT_VERSION, "command": "export", **about, "minigrid": sections}


def _card(note: dict[str, Any], checkpoint: Checkpoint, is_adapter: bool, sees: bool) -> str:
    settings, origin = Settings.parse(note["minigrid"]), note["origin"]
    header = {"library_name": "peft" if is_adapter else "transformers"}
    header["pipeline_tag"] = "image-text-to-text" if sees else "text-generation"
    header |= {"base_model": origin} if origin not in (None, "tiny") else {}
    wording = PromptFormat(settings)
    facts = {"base model": origin or "a local folder", "levels": settings.levels, "steps": checkpoint.step}
    loader = f"from transformers import {'AutoModelForImageTextToText' if sees else 'AutoModelForCausalLM'} as Model"
    if is_adapter and not sees:
        loader = "from peft import AutoPeftModelForCausalLM as Model"
    tools = f"\nIts chat template is given these tools:\n\n{_verbatim(json.dumps(wording.tools))}\n" * bool(
        wording.tools
    )
    return f"""\
---
{yaml.safe_dump(header | {"tags": ["minigrid", "babyai", "verl"]})}---

# A MiniGrid agent

This {"adapter" if is_adapter else "model"} was {_TRAINING[checkpoint.kind]}
by minigrid-agentloop, to play these levels with the view `{settings.env.view}`.

{_verbatim(yaml.safe_dump(facts, sort_keys=False, allow_unicode=True))}

## Use

```python
{loader}

model = Model.from_pretrained("THIS_FOLDER")
```

`minigrid-agentloop eval minigrid.eval.model=THIS_FOLDER` measures it on held-out layouts, with the prompt settings in
`{NOTE}`. The first user message is `Mission: ...` and the view; later ones are the view alone. The system message is:

{_verbatim(wording.instructions)}
{tools}
Its scores on these levels are not comparable with those of a model that was only prompted. The base model's
licence applies.
"""


def _verbatim(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text.strip()}\n{fence}"
