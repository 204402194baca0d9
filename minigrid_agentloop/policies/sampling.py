"""What the samplers of local models have in common."""

import random

from minigrid_agentloop.episode.types import Prompt


def prompt_seed(seed: int, prompt: Prompt) -> int:
    """A seed that does not depend on the order in which episodes happen to run."""
    return random.Random(f"{seed}/{prompt.task.level}/{prompt.task.seed}/{prompt.turn}/{prompt.draw}").getrandbits(31)


def open_episodes_for(cache_tokens: int, sequence_tokens: int) -> int:
    """How many episodes a cache holds at their longest.

    With more of them open, each one's history is evicted while it waits for its turn, and every turn reads it anew.
    """
    return max(1, cache_tokens // sequence_tokens)
