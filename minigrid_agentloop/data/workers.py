"""Playing many tasks at once, behind a progress bar."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tqdm import tqdm

from minigrid_agentloop.episode.types import Policy, Prompt, Reply
from minigrid_agentloop.errors import RunError

_ERRORS_IN_A_ROW = 32  # by then the policy or the server is plainly down
Job = TypeVar("Job")


@dataclass(frozen=True)
class Draw:
    """Gives each play of one task its own samples."""

    policy: Policy
    number: int

    async def reply(self, prompt: Prompt) -> Reply:
        return await self.policy.reply(replace(prompt, draw=self.number))


def episodes_at_once(policy: Policy, wanted: int) -> int:
    """A policy with a cache says how many episodes that holds."""
    return min(wanted, getattr(policy, "most_open_episodes", wanted))


async def work_through(
    tasks: Sequence[Job], play_and_keep: Callable[[Job], Awaitable[str | None]], at_once: int, done_before: int
) -> None:
    """`play_and_keep` returns its episode's error, if there was one."""
    waiting = list(reversed(tasks))
    errors_in_a_row = 0

    async def work() -> None:
        nonlocal errors_in_a_row
        while waiting:
            error = await play_and_keep(waiting.pop())
            bar.update()
            errors_in_a_row = errors_in_a_row + 1 if error else 0
            if errors_in_a_row >= _ERRORS_IN_A_ROW:
                raise RunError(f"{_ERRORS_IN_A_ROW} episodes in a row failed. The same command resumes. {error}")

    with tqdm(total=done_before + len(tasks), initial=done_before, unit="episode", disable=None) as bar:
        workers = [asyncio.create_task(work()) for _ in range(at_once)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
