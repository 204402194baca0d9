"""The bot, which lives in the server and is asked with each observation."""

import random
from dataclasses import replace
from itertools import groupby

from minigrid_agentloop.episode.actions import COMMANDS, MOVES
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.types import Episode, Prompt, Reply
from minigrid_agentloop.errors import EpisodeError
from minigrid_agentloop.policies.sampling import prompt_seed

ADVICE = "advice"  # both the reset argument that asks for it and the observation field that holds it
LOST = "The bot found no way to finish this layout."
_STUMBLES = COMMANDS[:3]  # turns and steps: after an opened box, say, the bot could not go on


class BotPolicy:
    def __init__(self, prompt_format: PromptFormat) -> None:
        self._format = prompt_format
        for command in prompt_format.actions.choices(legal_actions=()):
            if command in MOVES:
                prompt_format.write_reply([command])  # a parser that lacks a move is refused before any episode

    async def reply(self, prompt: Prompt) -> Reply:
        if prompt.rewrite_budget:
            return Reply("")  # it keeps no notes
        command, reason = _advice(prompt)
        return Reply(self._format.write_reply([command], reason))


class BotTeacher:
    """The bot, for one demonstration. With `noise` it stumbles now and then, to show how to recover."""

    def __init__(self, prompt_format: PromptFormat, noise: float, seed: int) -> None:
        self._format = prompt_format
        self._noise = noise
        self._seed = seed
        self._reasons: list[str] = []

    async def reply(self, prompt: Prompt) -> Reply:
        command, reason = _advice(prompt)
        self._reasons.append(reason)
        chance = random.Random(prompt_seed(self._seed, prompt))
        stumbles = chance.random() < self._noise
        options = prompt.observation.legal_actions or _STUMBLES
        text = self._format.write_reply([chance.choice(options) if stumbles else command], reason)
        return Reply(text, trained=not stumbles)

    def join_turns(self, episode: Episode) -> Episode:
        """The bot gives one move at a time. Where a reply may hold several, join those made for one reason."""
        turns = []
        limit = self._format.settings.max_actions
        explained = zip(episode.turns, self._reasons, strict=False)
        for (trained, reason), pairs in groupby(explained, key=lambda pair: (pair[0].reply.trained, pair[1])):
            run = [turn for turn, _ in pairs]
            for start in range(0, len(run), limit):
                joined = run[start : start + limit]
                moves = tuple(move for turn in joined for move in turn.moves)
                reward = sum(turn.reward for turn in joined)
                text = self._format.write_reply([move.command for move in moves], reason)
                turns.append(replace(run[start], reply=Reply(text, trained=trained), moves=moves, reward=reward))
        return replace(episode, turns=turns)


def _advice(prompt: Prompt) -> tuple[str, str]:
    fields = prompt.observation.fields
    if not fields.get(ADVICE):
        raise EpisodeError(LOST)
    return fields[ADVICE], fields.get("reason") or "This brings the mission nearer."
