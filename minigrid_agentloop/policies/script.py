"""A policy that says what is written, so that a list of replies can be tried on the server."""

from dataclasses import replace

from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.types import Policy, Prompt, Reply
from minigrid_agentloop.policies.constrained import as_chosen


class Script:
    def __init__(self, replies: list[Reply], prompt_format: PromptFormat, then: Policy | None = None) -> None:
        """`then` plays on after the last reply."""
        self._replies = replies
        self._format = prompt_format
        self._then = then

    async def reply(self, prompt: Prompt) -> Reply:
        if self._then and prompt.turn >= len(self._replies):
            return await self._then.reply(prompt)
        reply = self._replies[prompt.turn]
        if prompt.choices and reply.trained:
            return replace(reply, allowed_ids=as_chosen(reply, prompt, self._format))
        return reply
