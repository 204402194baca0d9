"""The README of an exported model: the Hub's metadata, how it was trained, and how to play it."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.levels import stock_levels
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.types import USUAL_RULES
from minigrid_agentloop.files import write_text
from minigrid_agentloop.models.card_loop import SETUP, obstacles, program, setup_of
from minigrid_agentloop.policies.end_tokens import listed_end_ids
from minigrid_agentloop.storage.trained import NOTE, Checkpoint

_ESTIMATORS = {"grpo": "GRPO", "gae": "PPO", "rloo": "RLOO", "reinforce_plus_plus": "REINFORCE++"}
_HUB_NAME = re.compile(r"([\w-][\w.-]*/)?[\w-][\w.-]*", re.ASCII)


def write_card(folder: Path, note: dict[str, Any], checkpoint: Checkpoint, tokenizer: Any, sees: bool) -> None:
    """`folder` already holds the weights. `sees` says whether they are a vision model's."""
    settings = Settings.parse(checkpoint.run["minigrid"])
    is_adapter = (folder / "adapter_config.json").exists()
    origin = note["origin"]
    base = origin if origin != "tiny" and _HUB_NAME.fullmatch(origin or "") else None
    header: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "image-text-to-text" if sees else "text-generation",
        "tags": [
            "minigrid",
            "babyai",
            "verl",
            "agent",
            "sft" if checkpoint.kind == "SFT" else "reinforcement-learning",
        ],
    }
    # An adapter that was trained on a fine-tuned model does not fit the model that it all began with.
    needs_local_base = is_adapter and checkpoint.base_model != base
    if base and not needs_local_base:
        header |= {"base_model": base, "base_model_relation": "adapter" if is_adapter else "finetune"}
    facts = {"base model": base or ("tiny" if origin == "tiny" else "a local folder"), **_facts(checkpoint, settings)}
    publishing = "`hf upload NAME .` in this folder publishes it. The base model's licence applies."
    if needs_local_base:
        publishing = "Its base is a local folder, which `adapter_config.json` names. To publish it, export it merged."

    card = f"""\
---
{yaml.safe_dump(header, sort_keys=False)}---

# A MiniGrid agent

This {"adapter" if is_adapter else "model"} was {_training(checkpoint, settings)} by minigrid-agentloop.
Its scores on these levels are not comparable with those of a model that was only prompted.

{_verbatim(yaml.safe_dump(facts, sort_keys=False, allow_unicode=True))}

## Use

{_use(folder, note, checkpoint, tokenizer, _loader(is_adapter, sees))}

{publishing}
"""
    write_text(folder / "README.md", card)


def _training(checkpoint: Checkpoint, settings: Settings) -> str:
    if checkpoint.run["command"] == "sft":
        return "fine-tuned on demonstrations"
    method = _ESTIMATORS.get(checkpoint.run["algorithm"]["adv_estimator"], "reinforcement learning")
    if settings.credit.function:
        method = "reinforcement learning"
    elif settings.credit.step_weight:
        method = "GiGPO"
    return f"fine-tuned, then trained with {method}" if checkpoint.kind == "SFT+RL" else f"trained with {method}"


def _facts(checkpoint: Checkpoint, settings: Settings) -> dict[str, Any]:
    facts = {
        "levels": settings.levels,
        "steps": checkpoint.step,
        "view": settings.env.view,
        "actions": settings.env.actions,
        "reply format": settings.prompt.format,
        "thinking": settings.prompt.thinking,
        "template_kwargs": settings.prompt.template_kwargs or None,
    }
    if checkpoint.run["command"] == "train":
        algorithm = checkpoint.run["algorithm"]
        facts |= {
            "advantage estimator": algorithm["adv_estimator"],
            "policy loss": checkpoint.run["actor_rollout_ref"]["actor"]["policy_loss"]["loss_mode"],
            "credit function": settings.credit.function and re.split("[:.]", settings.credit.function)[-1],
            "imitation": settings.imitation.weights or None,
        }
        if algorithm["adv_estimator"] == "grpo":
            facts["divided by the group's deviation"] = algorithm["norm_adv_by_std_in_grpo"]
    return {name: value for name, value in facts.items() if value is not None}


def _loader(is_adapter: bool, sees: bool) -> str:
    if sees:  # transformers puts an adapter on its base by itself, where peft has no class for one
        return "from transformers import AutoModelForImageTextToText"
    if is_adapter:
        return "from peft import AutoPeftModelForCausalLM"
    return "from transformers import AutoModelForCausalLM"


def _use(folder: Path, note: dict[str, Any], checkpoint: Checkpoint, tokenizer: Any, loader: str) -> str:
    # Only the run says whether it had a server or a levels file. The words come from the note, which names no file
    # to read, and a hook is loaded on first use: so a stored run reaches nothing here.
    trained = Settings.parse(checkpoint.run["minigrid"])
    exported = Settings.parse(note["minigrid"])
    needs = obstacles(trained)
    levels = {} if trained.env.url or trained.env.levels_file else stock_levels(exported)
    if not needs and len(levels) < len(exported.levels):
        needs = ["levels that `gymnasium.make` does not build"]
    setup = None if needs else setup_of(exported, levels, tokenizer, listed_end_ids(checkpoint.base_model))

    first = PromptFormat(exported).for_level(next(iter(levels.values()), USUAL_RULES))
    words = f"The system message{' for the first level' if levels else ', but for any rules of a level,'} is:"
    words += f"\n\n{_verbatim(first.instructions)}"
    if first.tools:
        words += f"\n\nThe chat template is given these tools:\n\n{_verbatim(json.dumps(first.tools))}"
    measuring = f"This measures it on held-out layouts, with the settings in `{NOTE}`:\n\n{_eval_command(trained)}"
    if setup is None:
        need = " and ".join(needs) or "its chat template to be joined turn by turn"
        loading = _verbatim(f'{loader} as Model\n\nmodel = Model.from_pretrained(".")', "python")
        return f"It needs {need}, so a short loop cannot play it. {measuring}\n\nIt loads so:\n\n{loading}\n\n{words}"

    write_text(folder / SETUP, json.dumps(setup, indent=2) + "\n")
    code = _verbatim(program(next(iter(levels)), loader), "python")
    return (
        f"This plays one episode of any level in `{SETUP}`, with the instructions and the history that the model was "
        "trained on. It stops at a reply that is not worded as asked, which `eval` would read leniently or answer with "
        f"a notice.\n\n{code}\n\n{measuring}\n\n{words}"
    )


def _eval_command(settings: Settings) -> str:
    """An export leaves out what is private, and runs no code unasked."""
    words = ["minigrid-agentloop eval minigrid.eval.model=THIS_FOLDER"]
    if settings.env.url:
        words.append("minigrid.env.url=ADDRESS")
    for key in ("levels_file", "xland_file"):
        if getattr(settings.env, key):
            words.append(f"minigrid.env.{key}=FILE")
    for key in ("observation", "parser"):
        if getattr(settings.prompt, key):
            words.append(f"minigrid.prompt.{key}=FILE:NAME")
    return _verbatim(" ".join(words), "bash")


def _verbatim(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"
