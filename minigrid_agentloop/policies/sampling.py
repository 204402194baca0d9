"""What the samplers of local models have in common."""

import os
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.types import Prompt, Reply
from minigrid_agentloop.files import require
from minigrid_agentloop.policies.vllm_process import output_to


async def read_reply(prompt_format: PromptFormat, ids: Sequence[int], logprobs: Sequence[float] | None) -> Reply:
    reply = prompt_format.require_codec().decode_reply(ids, logprobs)
    if not prompt_format.tools:
        return reply
    from minigrid_agentloop.policies.tool_parsers import call_reader  # imports verl

    return replace(reply, calls=await call_reader(prompt_format).read(reply.text))


async def check_tool_parser(prompt_format: PromptFormat) -> str:
    """Return the name of the parser that reads this model's calls."""
    require("verl", "cpu")
    with output_to(Path(os.devnull)):  # importing verl warns of engines that are not used here
        from minigrid_agentloop.policies.tool_parsers import call_reader

    return type(await call_reader(prompt_format).parser()).__name__


def prompt_seed(seed: int, prompt: Prompt) -> int:
    """A seed that does not depend on the order in which episodes happen to run."""
    return random.Random(f"{seed}/{prompt.task.level}/{prompt.task.seed}/{prompt.turn}/{prompt.draw}").getrandbits(31)


def open_episodes_for(cache_tokens: int, sequence_tokens: int) -> int:
    """How many episodes a cache holds at their longest.

    With more of them open, each one's history is evicted while it waits for its turn, and every turn reads it anew.
    """
    return max(1, cache_tokens // sequence_tokens)
