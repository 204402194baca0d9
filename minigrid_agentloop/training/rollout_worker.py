"""The Ray actor that plays a group of episodes and returns them. Whatever it raises reaches the trainer."""

import asyncio
import logging
import math
import time
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

import ray
import torch
from verl.experimental.agent_loop import AgentLoopManager, AgentLoopWorker

from minigrid_agentloop.data.task_files import LOOP, is_our_task, start_in
from minigrid_agentloop.episode.pictures import open_picture
from minigrid_agentloop.episode.sequences import TokenSequence
from minigrid_agentloop.episode.types import Episode, Reply, StopReason, Task, Turn
from minigrid_agentloop.errors import MinigridError, RunError, one_line
from minigrid_agentloop.training.plugin.runner import EpisodeRunner, Rollout
from minigrid_agentloop.training.replayer import Replayer

_VERLS_LOOP = "single_turn_agent"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A group to play. It brings all that changes from step to step, so that its node needs no file of ours."""

    row: dict[str, Any]  # of the dataset
    phase: str  # "train" or "val"
    step: int
    notebooks: list[str]  # one for each episode
    max_turns: int | None = None
    open_episodes: int | None = None  # how many the worker may play at once

    @property
    def is_ours(self) -> bool:
        """Or else another agent loop plays it."""
        return is_our_task(self.row)


def task_in(row: dict[str, Any], phase: str) -> Task:
    """For another agent loop, the data source stands for the level.

    A row of a user's file may have been moved from one split to the other, so the phase decides how it is played.
    """
    if is_our_task(row):
        return replace(start_in(row["extra_info"]).task, split=phase)
    return Task(row["data_source"], (row.get("extra_info") or {}).get("index") or 0, phase)


class RolloutWorker(AgentLoopWorker):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._slots: dict[int, asyncio.Semaphore] = {}

    async def play_group(self, job: Job) -> list[Rollout]:
        play = self._play_ours if job.is_ours else self._play_another_loop
        try:
            return await asyncio.gather(*(play(job, number) for number in range(len(job.notebooks))))
        except MinigridError as error:
            raise RunError(str(error)) from error  # of a kind that Ray can carry
        except Exception as error:
            raise RunError(f"An episode raised {one_line(repr(error), 1000)}.") from error

    async def play_drafts(self, drafts: list[Episode], with_teacher: bool) -> tuple[list[Episode], int]:
        try:
            return await self._replayer.play(drafts, with_teacher)
        except MinigridError as error:
            raise RunError(str(error)) from error

    async def tokenize(self, name: str, episodes: list[Episode]) -> list[Rollout]:
        """For the episodes that the imitation function of this name gave."""
        rollouts = []
        for episode in episodes:
            rollouts.append(Rollout(episode))
            try:
                for attempt in episode.attempts:
                    attempt.turns = [self._to_imitate(turn) for turn in attempt.turns]
                self._add_sequences(rollouts[-1])
            except Exception as error:
                cause = f"an episode of {episode.task} that cannot be trained on: {one_line(error)}"
                raise RunError(f"minigrid.imitation.functions.{name} gave {cause}") from error
        return rollouts

    def _to_imitate(self, turn: Turn) -> Turn:
        """A function that gave a sampled reply another text means that text, and not the ids that came with it."""
        if self._runner.settings.env.has_pictures and not turn.picture:
            raise ValueError("a turn has no picture")
        reply = turn.reply
        codec = self._runner.rules.prompt_format.require_codec()
        if reply.token_ids and codec.decode_reply(reply.token_ids).text != reply.text:
            return replace(turn, reply=Reply(reply.text, trained=reply.trained))
        return turn

    @cached_property
    def _runner(self) -> EpisodeRunner:
        return EpisodeRunner(self.config, self.tokenizer, self.processor)

    @cached_property
    def _replayer(self) -> Replayer:
        return Replayer(self._runner.server, self._runner.rules, self._runner.settings)

    async def _play_ours(self, job: Job, number: int) -> Rollout:
        runner = self._runner
        rules = runner.rules.with_limits(train_max_turns=job.max_turns) if job.max_turns else runner.rules
        task = task_in(job.row, job.phase)
        arrived = time.perf_counter()
        async with self._admission(job.open_episodes):
            waited = time.perf_counter() - arrived
            sampling = self._sampling(job.phase)
            rollout = await runner.play(task, self.llm_client, sampling, job.step, number, rules, job.notebooks[number])
        rollout.seconds["admission"] = waited
        if job.phase == "train" and not rollout.episode.error:
            self._add_sequences(rollout)
        elif runner.settings.env.has_pictures:  # nobody will look at them
            for attempt in rollout.episode.attempts:
                attempt.turns = [replace(turn, picture=None) for turn in attempt.turns]
        return rollout

    def _admission(self, open_episodes: int | None) -> AbstractAsyncContextManager[None]:
        """Episodes start in the order of their arrival, so those of a group find their prompt in the cache."""
        if open_episodes is None:
            return nullcontext()
        return self._slots.setdefault(open_episodes, asyncio.Semaphore(open_episodes))

    def _sampling(self, phase: str) -> dict[str, Any]:
        source = self.rollout_config if phase == "train" else self.rollout_config.val_kwargs
        sampling = {name: getattr(source, name) for name in ("temperature", "top_p", "top_k")}
        return sampling | {"repetition_penalty": 1.0, "logprobs": self.rollout_config.calculate_log_probs}

    def _add_sequences(self, rollout: Rollout) -> None:
        self._runner.add_sequences(rollout)
        if not self.processor:
            return
        for index, sequence in enumerate(rollout.sequences):
            media = {"images": [open_picture(each) for each in sequence.pictures] or None}
            output = SimpleNamespace(multi_modal_data=media, mm_processor_kwargs=None)
            rollout.sequences[index] = self._with_vision_inputs(sequence, output)

    def _with_vision_inputs(self, sequence: TokenSequence, output: Any) -> TokenSequence:
        ids = torch.tensor([sequence.prompt_ids + sequence.response_ids])
        pixels = self._compute_multi_modal_inputs(output, ids[0])
        positions = self._compute_position_ids(ids, torch.ones_like(ids), pixels)[0]
        return replace(sequence, pictures=[], vision_inputs={"multi_modal_inputs": pixels, "position_ids": positions})

    async def _play_another_loop(self, job: Job, number: int) -> Rollout:
        """Its rollout becomes an episode of one turn, with the reward that verl gave it."""
        task = task_in(job.row, job.phase)
        row = {name: value for name, value in job.row.items() if not name.startswith("__")}  # groups have one size
        row |= {"uid": uuid4().hex, "global_steps": job.step, "session_id": number}
        default_loop = self.rollout_config.agent.default_agent_loop
        row["agent_name"] = row.get("agent_name") or (_VERLS_LOOP if default_loop == LOOP else default_loop)
        trace = {"step": job.step, "sample_index": task.seed, "rollout_n": number, "validate": job.phase == "val"}
        try:
            outputs = await self._run_agent_loop(self._sampling(job.phase), trace, trace=False, **row)
            return self._rollout_of(task, outputs)
        except Exception as error:
            _log.exception("An episode of %s failed.", task.level)
            return Rollout(Episode(task, error=f"Its agent loop or reward function failed: {one_line(repr(error))}"))

    async def _agent_loop_postprocess(self, output: Any, validate: bool, **row: Any) -> list[Any]:
        """verl would pad the outputs, or put them into its queue."""
        outputs = output if isinstance(output, list) else [output]
        await self._compute_score(outputs, kwargs=row)
        return outputs

    def _rollout_of(self, task: Task, outputs: list[Any]) -> Rollout:
        sequences = []
        trained_ids = []
        for output in outputs:
            if self.rollout_config.calculate_log_probs and output.response_logprobs is None:
                raise ValueError("it gave no log-probs")
            logprobs = output.response_logprobs or [0.0] * len(output.response_ids)
            sequence = TokenSequence(output.prompt_ids, output.response_ids, output.response_mask, logprobs)
            sequences.append(self._with_vision_inputs(sequence, output) if self.processor else sequence)
            trained_ids += [token for token, bit in zip(output.response_ids, output.response_mask, strict=True) if bit]
        reward = float(outputs[-1].reward_score)
        if not trained_ids or not math.isfinite(reward):
            raise ValueError("it gave no token or no finite reward")

        reported = outputs[-1].extra_fields.get("reward_extra_info") or {}
        scores = {name: float(value) for name, value in reported.items() if isinstance(value, Real)}
        stop_reason = StopReason.SUCCESS if scores.get("acc", reward) > 0 else StopReason.FAILURE
        turn = Turn("", Reply("", token_ids=trained_ids), readable=True, moves=(), reward=reward)
        episode = Episode(task, turns=[turn], stop_reason=stop_reason, reward=reward)
        stated = [each.extra_fields.get(name) for each in outputs for name in ("min_global_steps", "max_global_steps")]
        versions = [] if None in stated else [(min(stated), max(stated))]
        return Rollout(episode, sequences, versions=versions, scores=scores)


class Manager(AgentLoopManager):
    """verl starts the workers through this, spread over the nodes."""

    agent_loop_workers_class = ray.remote(RolloutWorker)
