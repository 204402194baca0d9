"""The README of an exported model."""

import json
import re
from typing import Any

import yaml

from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.hooks import hook_paths
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.storage.trained import NOTE, Checkpoint

_TRAINING = {
    "SFT": "fine-tuned on demonstrations",
    "RL": "trained with GRPO",
    "SFT+RL": "fine-tuned, then trained with GRPO",
}


def model_card(note: dict[str, Any], checkpoint: Checkpoint, is_adapter: bool, sees: bool) -> str:
    settings = Settings.parse(note["minigrid"])
    origin = note["origin"]
    header = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    loader = "from transformers import AutoModelForCausalLM as Model"
    noun = "model"
    if is_adapter:
        header["library_name"] = "peft"
        loader = "from peft import AutoPeftModelForCausalLM as Model"
        noun = "adapter"
    if sees:
        header["pipeline_tag"] = "image-text-to-text"
        loader = "from transformers import AutoModelForImageTextToText as Model"
    if origin not in (None, "tiny"):
        header["base_model"] = origin
    facts = {"base model": origin or "a local folder", "levels": settings.levels, "steps": checkpoint.step}
    # The stored settings' hooks are code, which is passed on and never loaded here.
    hooks = hook_paths(settings)
    without_code = {key: value for key, value in settings.values(Role.EXPORTED).items() if key not in hooks}
    wording = PromptFormat(Settings().with_values(without_code))
    tools = ""
    if wording.tools:
        tools = f"\nIts chat template is given these tools:\n\n{_verbatim(json.dumps(wording.tools))}\n"
    return f"""\
---
{yaml.safe_dump(header | {"tags": ["minigrid", "babyai", "verl"]})}---

# A MiniGrid agent

This {noun} was {_TRAINING[checkpoint.kind]}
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
