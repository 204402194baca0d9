"""Chance: a well-formed reply with actions drawn evenly."""

import random
from collections.abc import Sequence

from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.types import Prompt, Reply
from minigrid_agentloop.policies.sampling import prompt_seed


class RandomPolicy:
    def __init__(self, prompt_format: PromptFormat, seed: int, commands: Sequence[str] = COMMANDS) -> None:
        self._actions = prompt_format.actions
        self._commands = commands
        self._seed = seed

    async def reply(self, prompt: Prompt) -> Reply:
        chance = random.Random(prompt_seed(self._seed, prompt))
        level = prompt.level_rules
        moves = [each for each in level.commands if each in self._commands or level.explains(each)]
        return Reply(self._actions.write_random(chance, prompt.observation.legal_actions, moves))
