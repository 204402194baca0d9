"""Playing an imitation function's drafts on the server, by the one function that plays all episodes."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.demos import in_format
from minigrid_agentloop.episode.play import Rules, play
from minigrid_agentloop.episode.types import Episode, Policy, Reply
from minigrid_agentloop.errors import RunError
from minigrid_agentloop.evaluation.players import open_policy, teacher_settings
from minigrid_agentloop.evaluation.setup import choose_player
from minigrid_agentloop.policies.bot import ADVICE, LOST, BotPolicy
from minigrid_agentloop.policies.script import Script


class Replayer:
    def __init__(self, server: EnvServer, rules: Rules, settings: Settings) -> None:
        self._server = server
        self._rules = rules
        self._settings = settings
        self._teacher: tuple[Policy, Rules] | None = None
        self._open_until_exit = AsyncExitStack()

    async def play(self, drafts: list[Episode], with_teacher: bool) -> tuple[list[Episode], int]:
        """Return an episode for each draft, and the steps that they took."""
        if not with_teacher:
            episodes = await asyncio.gather(*map(self._replay, drafts))
            return episodes, sum(episode.steps for episode in episodes)

        if self._teacher is None:
            settings = teacher_settings(self._settings)
            opening = open_policy(choose_player(settings), settings, print)
            self._teacher = await self._open_until_exit.enter_async_context(opening)
        taught = await asyncio.gather(*(self._hand_over(draft, *self._teacher) for draft in drafts))
        if all(episode.error not in (None, LOST) for episode in taught):
            raise RunError(f"The teacher finished none of a step's episodes. {taught[0].error}")
        # It has its own tokens and history, so what it said is played again as the student would have seen it.
        episodes, steps = await self.play(taught, with_teacher=False)
        return episodes, steps + sum(episode.steps for episode in taught)

    async def _replay(self, draft: Episode) -> Episode:
        if draft.error or not draft.turns:
            return replace(draft, turns=[])
        prompt_format = self._rules.prompt_format
        script = Script([turn.reply for turn in in_format(draft, prompt_format).turns], prompt_format)
        with self._server.environment() as env:
            return await play(draft.task, env, script, self._rules.with_limits(train_max_turns=len(draft.turns)))

    async def _hand_over(self, draft: Episode, teacher: Policy, rules: Rules) -> Episode:
        replies = [Reply(turn.reply.text, turn.reply.cut_off, trained=False) for turn in draft.turns]
        extras = [ADVICE] if isinstance(teacher, BotPolicy) else []
        with self._server.environment(*extras) as env:
            return await play(draft.task, env, Script(replies, rules.prompt_format, then=teacher), rules)
