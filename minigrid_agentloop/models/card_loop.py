"""The program in a model card. It builds the very prompts that `eval` builds, or else there is none.

What differs from model to model is data in a file beside it, so no stored text becomes code.
"""

from collections.abc import Sequence
from typing import Any

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.episode.chat import ChatCodec
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.template import template_arguments
from minigrid_agentloop.episode.types import LevelRules, Message, Reply
from minigrid_agentloop.errors import ConfigError

SETUP = "play.json"
_VIEW = "Facing east."
_PROGRAM = '''\
import json
from types import SimpleNamespace

import gymnasium
import torch
from minigrid_agentloop import describe
from transformers import AutoTokenizer, utils
@loader as Model

MODEL = "."  # this folder, or its name on the Hub
LEVEL = "@level"
SEED = 1_000_000_000

with open(utils.cached_file(MODEL, "play.json")) as file:
    setup = SimpleNamespace(**json.load(file))
action_ids = setup.levels[LEVEL]["actions"]
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = Model.from_pretrained(MODEL, dtype=torch.float32).eval()


def encode(text):
    return tokenizer.encode(text, add_special_tokens=False)


def new_prompt(mission, history, view):
    """The instructions, the mission, the last few turns and the view."""
    for kept in range(min(setup.keep_turns, len(history)), -1, -1):
        messages = [{"role": "system", "content": setup.levels[LEVEL]["system"]}]
        for seen, said in history[len(history) - kept :]:
            messages += [{"role": "user", "content": seen}, {"role": "assistant", "content": said}]
        messages.append({"role": "user", "content": view})
        if mission:
            messages[1]["content"] = f"Mission: {mission}\\n{messages[1]['content']}".strip()
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **setup.template)
        if len(encode(text)) <= setup.longest_first_prompt:
            return encode(text)
    raise ValueError("One turn is longer than the model's context.")


def generate(prompt):
    def spells_an_action(_, so_far):
        said = so_far[len(prompt) :].tolist()
        choices = [[*encode(action), setup.end_id] for action in action_ids]
        return [choice[len(said)] for choice in choices if choice[: len(said)] == said]

    inputs = torch.tensor([prompt])
    options = setup.greedy | {"prefix_allowed_tokens_fn": spells_an_action if setup.constrained else None}
    output = model.generate(inputs, attention_mask=torch.ones_like(inputs), **options)
    return output[0, len(prompt) :].tolist()


env = gymnasium.make(LEVEL, **setup.level_kwargs)
mission = env.reset(seed=SEED)[0]["mission"]
env.unwrapped.max_steps = setup.max_steps or env.unwrapped.max_steps
history, ids, replies, room, over = [], [], 0, 0, False
while not over and len(history) != setup.max_turns:
    view = describe(env, **setup.view)
    ids += encode(setup.before_view + view + setup.after_view)
    if replies == setup.replies_in_a_sequence or len(ids) > room:  # the conversation grows up to a limit
        ids, replies = new_prompt(mission, history, view), 0
        room = min(setup.longest_prompt, len(ids) + setup.most_growth)
    reply_ids = generate(ids)
    reply = tokenizer.decode(reply_ids[:-1])
    ids += reply_ids
    replies += 1
    history.append((view, reply))

    answer = reply.split("</think>")[-1].split("Action:")[-1]
    actions = [action.strip(" .\\n").lower() for action in answer.split(",")]
    if reply_ids[-1] != setup.end_id or len(actions) > setup.max_actions or set(actions) - set(action_ids):
        print(f"Stopping at a reply that is not worded as asked: {reply!r}")
        break
    for action in actions:
        _, reward, terminated, truncated, _ = env.step(action_ids[action])
        print(f"{action}: reward {reward:g}")
        if over := terminated or truncated:
            break
'''


def program(level_id: str, loader: str) -> str:
    return _PROGRAM.replace("@loader", loader).replace("@level", level_id)


def obstacles(settings: Settings) -> list[str]:
    """What the model needs that the program lacks."""
    env = settings.env
    needs = {
        "skills": env.actions == "skills",
        "pictures": env.has_pictures,
        "tool calls": settings.prompt.format == "tool",
        "a notebook": settings.memory.mode != "none",
        "several attempts": settings.attempts.count > 1,
        "its trainer's own code for observations or replies": settings.prompt.observation or settings.prompt.parser,
        "its trainer's own levels": env.levels_file,
        "a server of its own": env.url,
        "another game's actions or fields": settings.prompt.action_pattern or _has_own_wire(settings),
    }
    return [need for need, is_needed in needs.items() if is_needed]


def _has_own_wire(settings: Settings) -> bool:
    usual = Settings().env
    keys = ("reset_args", "level_template", "mission_field", "cumulative_text", "text_field")
    return any(getattr(settings.env, key) != getattr(usual, key) for key in keys)


def setup_of(
    settings: Settings, levels: dict[str, LevelRules], tokenizer: Any, end_ids: Sequence[int] = ()
) -> dict[str, Any] | None:
    """What the program reads. None if the chat template, used plainly, gives other tokens than training did."""
    try:
        wording = PromptFormat(settings, tokenizer, end_ids)
    except ConfigError:  # an earlier release took this template, and the weights can still be exported
        return None
    codec = wording.require_codec()
    options = template_arguments(settings.prompt)
    between = codec.tokenizer.decode(codec.continuation(codec.end_id, Message(_VIEW)))
    if not _encodes_alike(codec, options, between):
        return None

    before_view, _, after_view = between.partition(_VIEW)
    prompts = {}
    for level_id, rules in levels.items():
        worded = wording.for_level(rules)
        actions = {command: COMMANDS.index(command) for command in worded.level.commands}
        prompts[level_id] = {"system": worded.instructions, "actions": actions}
    env = settings.env
    context = settings.context
    budget = wording.settings.reply_budget
    room = context.max_tokens - budget
    return {
        "levels": prompts,
        "level_kwargs": env.level_kwargs,
        "view": {"view": env.view, "whole_map": env.whole_map, "text_style": env.text_style},
        "max_steps": env.max_steps,
        "max_turns": settings.episode.max_turns,
        "template": options,
        "before_view": before_view,
        "after_view": after_view,
        "keep_turns": context.keep_turns,
        "replies_in_a_sequence": context.max_turns,
        "longest_prompt": room,
        "longest_first_prompt": min(room, context.max_prompt_tokens or room),
        "most_growth": (context.max_response_tokens or context.max_tokens) - budget,
        # A model's own generation config may ask for a penalty, which training never applied.
        "greedy": {
            "do_sample": False,
            "repetition_penalty": 1.0,
            "max_new_tokens": budget,
            "eos_token_id": codec.stop_ids,
        },
        "end_id": codec.end_id,
        "constrained": settings.prompt.constrained,
        "max_actions": settings.prompt.max_actions,
    }


def _encodes_alike(codec: ChatCodec, options: dict[str, Any], between: str) -> bool:
    tokenizer = codec.tokenizer
    view = Message(_VIEW)
    if tokenizer.encode(between, add_special_tokens=False) != codec.continuation(codec.end_id, view):
        return False
    replies = ["turn left"]
    if codec.may_think:
        replies.append("<think>Hm.</think>turn left")
    for reply in replies:
        said = tokenizer.decode(codec.reply_ids(Reply(reply))[:-1])
        texts = {"system": "Play.", "user": _VIEW, "assistant": said}
        messages = [{"role": role, "content": texts[role]} for role in ("system", "user", "assistant", "user")]
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
        except Exception:  # a template is a program, and some raise at a system message
            return False
        in_training = codec.opening("Play.", [(view, Reply(reply))], view)
        if tokenizer.encode(text, add_special_tokens=False) != in_training:
            return False
        if said.split("</think>")[-1].strip() != "turn left":
            return False
    return True
