"""The agent loop that verl runs once for each episode, under its own trainers or ours."""

import json
import logging
import time
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register

from minigrid_agentloop.data.task_files import LOOP
from minigrid_agentloop.episode.pictures import open_picture
from minigrid_agentloop.episode.play import play
from minigrid_agentloop.episode.sequences import TokenSequence, to_sequences
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.errors import ConfigError, EpisodeError, RunError
from minigrid_agentloop.rl.gae import needs_bootstrap
from minigrid_agentloop.rl.rollout_state import Job
from minigrid_agentloop.training.plugin import reports
from minigrid_agentloop.training.plugin.policy import VerlPolicy
from minigrid_agentloop.training.plugin.worker import Worker, worker_for

_TRIES = 5
_GIVEN_BY_VERL = {"name", "processor", "hf_model_type", "dataset_cls", "data_config", "tools"}
_log = logging.getLogger(__name__)


@register(LOOP)
class MiniGridAgentLoop(AgentLoopBase):
    """Plays the level and seed in a task's `extra_info`, by the config's `minigrid` section if it has one."""

    def __init__(self, trainer_config: Any, server_manager: Any, tokenizer: Any, **others: Any) -> None:
        # The base constructor only adds verl's token builder, which is not used here and warns for each episode.
        self.config = trainer_config.config
        self.server_manager = server_manager
        self.tokenizer, self.processor = tokenizer, others.get("processor")
        self._unread_keys = others.keys() - _GIVEN_BY_VERL

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> list[AgentLoopOutput]:
        """Return the episode's sequences. An episode that failed has none, and a fault that lasts ends the run."""
        worker, is_redraw = None, False
        try:
            for key in self._unread_keys:
                raise ConfigError(f"Nothing reads {key} in the agent loop's YAML. Give it as +minigrid.{key}.")
            worker = worker_for(self.config, self.tokenizer, self.processor)
            if worker.failure:
                is_redraw = True
                raise worker.failure
            if worker.has_our_trainer:
                return await self._play_and_report(worker, sampling_params, row)
            return await self._play_until_whole(worker, sampling_params, row)
        except Exception as error:
            if worker and worker.queue_is_saved and not is_redraw and row["extra_info"].get("split") != "val":
                # In a checkpoint, the order to stop would end every resume. It is left to the episode that verl draws
                # in this one's place, since the trainer is then waiting rather than saving.
                worker.failure = error
            elif "uid" in row and self.config.trainer.use_v1:
                await reports.post_fatal(error)
            raise

    async def _play_and_report(
        self, worker: Worker, sampling_params: dict[str, Any], row: dict[str, Any]
    ) -> list[AgentLoopOutput]:
        """Our trainer counts a failed episode as an error, and trains on the rest of its group."""
        result, outputs = await self._play(worker, sampling_params, row)
        if result.episode.error is None:
            outputs[-1].extra_fields[reports.RESULT] = reports.pack(result)
            return outputs[-1:] if row.get(reports.PHASE) == "val" else outputs
        if reports.PHASE not in row:
            raise EpisodeError(result.episode.error)
        await reports.post_error(row["uid"], row["session_id"], result)
        return []

    async def _play_until_whole(
        self, worker: Worker, sampling_params: dict[str, Any], row: dict[str, Any]
    ) -> list[AgentLoopOutput]:
        """verl's trainers would score a failed episode 0 in validation, and could draw new ones for ever."""
        task = reports.task_of(row["extra_info"])
        await worker.check_level(task.level)
        for _ in range(_TRIES):
            result, outputs = await self._play(worker, sampling_params, row)
            if result.episode.error is None:
                return outputs
            _log.warning("An episode of %s failed, and is not scored: %s", task, result.episode.error)
        raise RunError(f"An episode of {task.level} failed {_TRIES} times. {result.episode.error}")

    async def _play(
        self, worker: Worker, sampling_params: dict[str, Any], row: dict[str, Any]
    ) -> tuple[reports.Result, list[AgentLoopOutput]]:
        began = time.perf_counter()
        task, job = reports.task_of(row["extra_info"]), Job(**json.loads(row.get(reports.JOB, "{}")))
        step, rollout = int(row.get("global_steps", 0)), row.get("session_id", 0)
        rules = worker.rules.with_limits(train_max_turns=job.max_turns) if job.max_turns else worker.rules
        seed = f"{worker.settings.seed}/{step}/{task}/{rollout}" if worker.is_seeded else None
        policy = VerlPolicy(self.server_manager, rules.prompt_format, sampling_params | worker.sampling, seed)
        async with worker.admission(job.open_episodes):
            admitted = time.perf_counter()
            with worker.server.environment() as env:
                episode = await play(task, env, policy, rules, job.notebooks[rollout] if job.notebooks else "")

        is_trained = row.get(reports.PHASE, task.split) == "train"
        bootstraps = is_trained and worker.bootstraps and needs_bootstrap(episode, worker.settings)
        sequences = [] if episode.error else to_sequences(episode, rules.prompt_format, with_next_prompt=bootstraps)
        if is_trained and worker.obstacle_to_splitting and len(sequences) - bootstraps > 1:
            raise RunError(worker.obstacle_to_splitting)
        versions = [version for each in policy.weight_versions for version in each] or [step]
        outputs = [_output(tokens, episode, versions, sampling_params.get("logprobs", False)) for tokens in sequences]
        seconds = {"generation": policy.seconds, "environment": env.seconds_answering, "queue": env.seconds_queueing}
        seconds["admission"] = admitted - began
        seconds["own"] = time.perf_counter() - began - sum(seconds.values())
        result = reports.Result(
            episode,
            reply_tokens=[length for tokens in sequences for length in tokens.reply_tokens],
            weight_versions=[oldest for oldest, _ in policy.weight_versions],
            has_next_prompt=bootstraps,
            seconds=seconds,
            prompt_tokens=policy.prompt_tokens,
        )
        return result, outputs


def _output(tokens: TokenSequence, episode: Episode, versions: list[int], with_logprobs: bool) -> AgentLoopOutput:
    return AgentLoopOutput(
        prompt_ids=tokens.prompt_ids,
        response_ids=tokens.response_ids,
        response_mask=tokens.mask,
        response_logprobs=tokens.logprobs if with_logprobs else None,
        multi_modal_data={"images": [open_picture(each) for each in tokens.pictures]} if tokens.pictures else None,
        reward_score=episode.reward,
        num_turns=len(episode.turns),
        metrics={},
        extra_fields={
            "min_global_steps": min(versions),
            "max_global_steps": max(versions),
            "reward_extra_info": {"acc": float(episode.success)},
            "allowed_ids": tokens.allowed_ids,  # for our engine
            reports.RESULT: "",
        },
    )
