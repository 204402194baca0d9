"""The agent loop that verl's own trainers run once for each episode."""

import asyncio
import logging
from functools import lru_cache
from typing import Any

import transfer_queue as tq
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register

from minigrid_agentloop.client import probe
from minigrid_agentloop.config.compose import settings_of
from minigrid_agentloop.config.modes import is_ours, mode_of
from minigrid_agentloop.config.requirements import problems
from minigrid_agentloop.data.task_files import LOOP
from minigrid_agentloop.episode.pictures import open_picture
from minigrid_agentloop.episode.sequences import TokenSequence
from minigrid_agentloop.errors import ConfigError, MinigridError, RunError, one_line
from minigrid_agentloop.training.plugin.runner import EpisodeRunner, Rollout, task_of

_TRIES = 5
_GIVEN_BY_VERL = {"name", "processor", "hf_model_type", "dataset_cls", "data_config", "tools"}
_log = logging.getLogger(__name__)


class _Process:
    """verl builds a loop for each episode. This is what those of one process share."""

    def __init__(self) -> None:
        self.config: Any = None
        self.runner: EpisodeRunner
        self.level_checks: dict[str, asyncio.Task[None]] = {}
        self.failure: Exception | None = None  # which is to end the run


@lru_cache(maxsize=1)
def _process_of(tokenizer: Any, event_loop: asyncio.AbstractEventLoop) -> _Process:
    return _Process()


@register(LOOP)
class MiniGridAgentLoop(AgentLoopBase):
    """Plays the level and seed in a task's `extra_info`, by the config's `minigrid` section if it has one."""

    def __init__(self, trainer_config: Any, server_manager: Any, tokenizer: Any, **others: Any) -> None:
        # The base constructor only adds verl's token builder, which is not used here and warns for each episode.
        self.config = trainer_config.config
        self.server_manager = server_manager
        self.tokenizer = tokenizer
        self.processor = others.get("processor")
        self._unread_keys = sorted(others.keys() - _GIVEN_BY_VERL)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> list[AgentLoopOutput]:
        """Return the episode's sequences. A fault that lasts ends the run."""
        process = _process_of(self.tokenizer, asyncio.get_running_loop())
        if process.failure:
            await _stop_the_trainer(process.failure)
            raise process.failure
        try:
            return await self._play_until_whole(process, sampling_params, row)
        except Exception as error:
            if is_ours(self.config) or "uid" not in row or not self.config.trainer.use_v1:
                raise
            if mode_of(self.config) == "sync" or row["extra_info"].get("split") == "val":
                await _stop_the_trainer(error)
            else:
                # These modes save the queue, where the order to stop would end every resume. It is left to the
                # episode that verl draws in this one's place, since the trainer is then waiting rather than saving.
                process.failure = error
            raise

    async def _play_until_whole(
        self, process: _Process, sampling_params: dict[str, Any], row: dict[str, Any]
    ) -> list[AgentLoopOutput]:
        """verl's trainers would score a failed episode 0 in validation, and could draw new ones for ever."""
        if process.config is not self.config:  # hashing or comparing a whole config would cost milliseconds
            self._check_config()
            process.runner = EpisodeRunner(self.config, self.tokenizer, self.processor)
            process.config = self.config
            process.level_checks.clear()
        runner = process.runner
        task = task_of(row["extra_info"])
        if task.level not in process.level_checks:
            process.level_checks[task.level] = asyncio.create_task(self._check_level(runner, task.level))
        await asyncio.shield(process.level_checks[task.level])

        step = int(row.get("global_steps", 0))
        for _ in range(_TRIES):
            rollout = await runner.play(task, self.server_manager, sampling_params, step, row.get("session_id", 0))
            if not rollout.episode.error:
                runner.add_sequences(rollout, is_trained=task.split == "train")
                return [_output(each, rollout, step, sampling_params) for each in rollout.sequences]
            _log.warning("An episode of %s failed, and is not scored: %s", task, rollout.episode.error)
        raise RunError(f"An episode of {task.level} failed {_TRIES} times. {rollout.episode.error}")

    def _check_config(self) -> None:
        if self._unread_keys:
            key = self._unread_keys[0]
            raise ConfigError(f"Nothing reads {key} in the agent loop's YAML. Give it as +minigrid.{key}.")
        found = list(problems(self.config, settings_of(self.config)))
        if found:
            raise ConfigError(" ".join(found))

    async def _check_level(self, runner: EpisodeRunner, level: str) -> None:
        """What our launcher would have checked."""
        if "levels" in self.config.get("minigrid", {}) and not is_ours(self.config):
            from minigrid_agentloop.data.levels import level_names  # imports the environments

            if level not in level_names(runner.settings):
                raise ConfigError(
                    f"The data files hold {level}, which is not in minigrid.levels. Under verl's trainer the files "
                    "choose the levels: make them with `minigrid-agentloop prepare`, and leave the key out here."
                )
        if runner.settings.env.url:
            await probe.check_levels(runner.server, [level])
            await probe.check_seeds(runner.server, level, runner.settings.prompt.example_commands)


def _output(tokens: TokenSequence, rollout: Rollout, step: int, sampling_params: dict[str, Any]) -> AgentLoopOutput:
    episode = rollout.episode
    return AgentLoopOutput(
        prompt_ids=tokens.prompt_ids,
        response_ids=tokens.response_ids,
        response_mask=tokens.mask,
        response_logprobs=tokens.logprobs if sampling_params.get("logprobs") else None,
        multi_modal_data={"images": [open_picture(each) for each in tokens.pictures]} if tokens.pictures else None,
        reward_score=episode.reward,
        num_turns=len(episode.turns),
        metrics={},
        extra_fields={**rollout.version_range(step), "reward_extra_info": {"acc": float(episode.success)}},
    )


async def _stop_the_trainer(error: Exception) -> None:
    """verl's trainers only log a loop's exception. But they raise on a group's status that they do not know."""
    cause = str(error) if isinstance(error, MinigridError) else f"An episode raised {error!r}."
    tag = {
        "is_prompt": True,
        "global_steps": 0,
        "status": f"minigrid-agentloop stopped the run. {one_line(cause, 1000)}",
    }
    await tq.async_kv_put(key="fatal", partition_id="minigrid_errors", tag=tag)
