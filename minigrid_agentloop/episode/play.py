"""The one function that plays an episode. Training, validation and checks differ only in the policy."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from minigrid_agentloop.config.hooks import Hook, hook_paths
from minigrid_agentloop.config.settings import AttemptSettings, EpisodeSettings, MemorySettings, Settings
from minigrid_agentloop.episode.actions import FORWARD
from minigrid_agentloop.episode.context import Context
from minigrid_agentloop.episode.notebook import rewritten
from minigrid_agentloop.episode.prompts import PromptFormat, attempt_notice, rewrite_request
from minigrid_agentloop.episode.rewards import Reward
from minigrid_agentloop.episode.types import (
    Environment,
    Episode,
    Move,
    Observation,
    Policy,
    Prompt,
    Reply,
    Rewrite,
    StopReason,
    Task,
    Turn,
)
from minigrid_agentloop.errors import EpisodeError

# Invalid actions take no step, so without some cap a server that states none could be played for ever.
TURNS_WITHOUT_A_STATED_CAP = 256


@dataclass(frozen=True)
class Rules:
    """Everything about an episode but the environment and the policy."""

    prompt_format: PromptFormat
    limits: EpisodeSettings
    reward: Reward
    attempts: AttemptSettings
    memory: MemorySettings

    @classmethod
    def from_settings(cls, settings: Settings, tokenizer: Any = None, end_ids: Sequence[int] = ()) -> Self:
        for key, path in hook_paths(settings).items():
            if key.startswith("prompt."):
                Hook(key, path)  # a wrong name is found before a model is loaded
        prompt_format = PromptFormat(settings, tokenizer, end_ids)
        return cls(prompt_format, settings.episode, Reward(settings.reward), settings.attempts, settings.memory)

    def with_limits(self, **changes: Any) -> Self:
        return replace(self, limits=self.limits.model_copy(update=changes))

    def max_turns(self, task: Task, first: Observation) -> int:
        training_cap = self.limits.train_max_turns if task.split == "train" else None
        return training_cap or self.limits.max_turns or first.max_steps or TURNS_WITHOUT_A_STATED_CAP

    @property
    def has_notebook(self) -> bool:
        return self.memory.mode != "none" or (self.attempts.count > 1 and self.attempts.carry != "transcript")

    def carries(self, what: str) -> bool:
        return self.attempts.carry in (what, "both") and not self.memory.blank


async def play(task: Task, env: Environment, policy: Policy, rules: Rules, notebook: str = "") -> Episode:
    """Play `task` to its end, and return the last attempt. One that cannot be finished is an error, with no reward."""
    dialogue = _Dialogue(env, policy, rules)
    episode = Episode(task)
    if rules.has_notebook:
        episode.notebook = "" if rules.memory.blank else notebook
    extras = ["things"] if rules.prompt_format.settings.observation else []
    while True:
        try:
            first = await env.reset(task, episode.variant, *extras)
            # The clock starts after the reset, so that queueing for a full server does not count.
            async with asyncio.timeout(rules.limits.timeout):
                is_last = await dialogue.attempt(episode, first)
        except TimeoutError:
            return _failed(episode, f"The episode took over {rules.limits.timeout:g} s (minigrid.episode.timeout).")
        except EpisodeError as error:
            return _failed(episode, str(error))
        if is_last:
            return episode
        episode = _next_attempt(episode, rules)


def _failed(episode: Episode, cause: str) -> Episode:
    return replace(episode, error=cause, stop_reason=StopReason.ERROR, reward=None, reward_parts={})


def _next_attempt(last: Episode, rules: Rules) -> Episode:
    return Episode(
        last.task,
        notebook=last.rewrite.notebook if last.rewrite else last.notebook,
        earlier=[*last.earlier, replace(last, earlier=[])],
        variant=len(last.attempts) if rules.attempts.new_layout else 0,
        continues=rules.carries("transcript"),
    )


class _Dialogue:
    """The conversation of one episode, over all its attempts."""

    def __init__(self, env: Environment, policy: Policy, rules: Rules) -> None:
        self._env = env
        self._policy = policy
        self._rules = rules
        self._format = rules.prompt_format
        self._context = Context(rules.prompt_format)
        self._replies = 0

    async def attempt(self, episode: Episode, first: Observation) -> bool:
        """Fill in the episode. Return whether it was the last attempt."""
        if first.done:
            raise EpisodeError("The server says that the episode is over before its first step.")
        rules = self._rules
        episode.mission = first.mission
        episode.layout = first.layout_hash
        episode.level_rules = first.level_rules
        self._format = rules.prompt_format.for_level(first.level_rules)
        self._context.begin(episode)
        episode.stop_reason, last_seen = await self._take_turns(episode, first)
        await self._env.confirm()
        rules.reward.score(episode)
        is_last = len(episode.attempts) == rules.attempts.count or (rules.attempts.until_success and episode.success)
        if not is_last and rules.carries("notebook"):
            await self._rewrite(episode, last_seen, trained=True)
        elif is_last and rules.memory.mode != "none" and episode.task.split == "train":
            with suppress(EpisodeError):  # the reward is earned, and the old notebook can stay
                await self._rewrite(episode, last_seen, rules.memory.train_last_rewrite)
        return is_last

    async def _take_turns(self, episode: Episode, seen: Observation) -> tuple[StopReason, Observation]:
        rules = self._rules
        task = episode.task
        notice = attempt_notice(episode)
        view = rules.prompt_format.describe(seen, task)
        for _ in range(rules.max_turns(task, seen)):
            before = seen
            text = f"{notice}\n{view}".strip()
            reply = await self._ask(text, before, task)
            self._context.add_reply(reply)
            commands = self._format.parse(reply, before.legal_actions, task)
            to_play, next_notice = _decide(commands, reply, self._format, rules.limits)
            moves, seen = await _make_moves(to_play, before, self._env)
            turn = Turn(text, reply, bool(commands), moves, before.state_hash, notice, before.picture, info=before.info)
            episode.turns.append(turn)
            notice = next_notice
            view = rules.prompt_format.describe(seen, task)
            episode.final_observation = view
            if seen.done:
                if _is_success(seen, rules.limits.success_above):
                    return StopReason.SUCCESS, seen
                return StopReason.STEP_LIMIT if seen.truncated else StopReason.FAILURE, seen
        return StopReason.TURN_LIMIT, seen

    async def _rewrite(self, episode: Episode, seen: Observation, trained: bool) -> None:
        memory = self._rules.memory
        prompt_format = self._rules.prompt_format
        request = rewrite_request(episode, memory)
        budget = memory.max_tokens + prompt_format.settings.thinking_budget
        reply = replace(await self._ask(request, seen, episode.task, budget), trained=trained)
        self._context.add_reply(reply)
        notebook = episode.notebook or ""
        if not prompt_format.call_in(reply):  # an action is no notebook
            notebook = rewritten(notebook, reply, memory, prompt_format.count_tokens)
        episode.rewrite = Rewrite(request, reply, budget, notebook)

    async def _ask(self, text: str, seen: Observation, task: Task, rewrite_budget: int | None = None) -> Reply:
        conversation = self._context.show(text, rewrite_budget, None if rewrite_budget else seen.picture)
        prompt = Prompt(
            conversation.messages.copy(),
            conversation.token_ids.copy(),
            seen,
            task,
            self._replies,
            rewrite_budget,
            choices=() if rewrite_budget else self._format.choices(seen.legal_actions),
            text=conversation.last_text,
            pictures=tuple(picture for _, picture in conversation.pictures),
            level_rules=self._format.level,
            tools=self._format.tools,
        )
        self._replies += 1
        return await self._policy.reply(prompt)


def _is_success(last: Observation, success_above: float) -> bool:
    """A level may pay for a loss, or charge for a win. So the reward decides only where the server does not."""
    if last.goal_reached is None:
        return last.reward > success_above
    return last.goal_reached and (success_above == 0 or last.reward > success_above)


def _decide(
    commands: list[str], reply: Reply, prompt_format: PromptFormat, limits: EpisodeSettings
) -> tuple[list[str], str]:
    """Return the commands to play, and what to tell the model where they are not what it asked for."""
    if not commands and limits.on_unreadable == "forward":
        return [FORWARD], prompt_format.invalid_action_notice(reply, FORWARD)
    if not commands:
        return [], prompt_format.invalid_action_notice(reply, None)
    limit = prompt_format.actions.max_actions
    if len(commands) > limit:
        return commands[:limit], prompt_format.surplus_notice()
    return commands, ""


async def _make_moves(commands: list[str], seen: Observation, env: Environment) -> tuple[tuple[Move, ...], Observation]:
    moves = []
    for command in commands:
        before = _state_of(seen)
        seen = await env.step(command)
        unchanged = _state_of(seen) == before
        moves.append(
            Move(command, seen.reward, wasted=unchanged and not _is_success(seen, 0), steps=seen.steps, **seen.events)
        )
        if seen.done:
            break
    return tuple(moves), seen


def _state_of(seen: Observation) -> object:
    return seen.state_hash or (seen.text, seen.picture)
