"""verl's three trainers, made to count in episodes where they count in sequences.

Most of the work is in a replay buffer of our own. verl has no public hooks for the rest, so each override of a private
method says why it is there.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.trainer.ppo.v1.trainer_base import PPOTrainer, register_trainer
from verl.trainer.ppo.v1.trainer_colocate_async import PPOTrainerColocateAsync
from verl.trainer.ppo.v1.trainer_separate_async import PPOTrainerSeparateAsync
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils.import_utils import import_external_libs
from verl.workers.rollout.replica import RolloutReplicaRegistry

from minigrid_agentloop.config.compose import settings_of
from minigrid_agentloop.config.modes import OUR_MODES, mode_of, updates_per_step
from minigrid_agentloop.config.requirements import curriculum_problems, one_pass_is_enough, problems
from minigrid_agentloop.data.task_files import is_our_task
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.models.shards import check_resumed_checkpoint
from minigrid_agentloop.policies.sampling import open_episodes_for
from minigrid_agentloop.rl.agreement import LIMIT, check_gap, obstacle_to_gap
from minigrid_agentloop.rl.batching import deal_sequences
from minigrid_agentloop.rl.rollout_state import RolloutState
from minigrid_agentloop.storage.checkpoints import mark_complete
from minigrid_agentloop.storage.run_log import RunLog
from minigrid_agentloop.training.cpu.client import BatchingClient
from minigrid_agentloop.training.plugin import store, validation
from minigrid_agentloop.training.plugin.buffer import Buffer
from minigrid_agentloop.training.plugin.columns import Columns
from minigrid_agentloop.training.plugin.direct_client import DirectClient
from minigrid_agentloop.training.plugin.dispatch import task_of
from minigrid_agentloop.training.plugin.estimators import check_registered
from minigrid_agentloop.training.plugin.player import Player
from minigrid_agentloop.training.plugin.specimen import describe_group
from minigrid_agentloop.training.signals import COMPUTED_TOKENS, SCORES, SHARE_PREFIXES, SINGLE_PASS

_READ_BY_A_FORWARD_PASS = ["input_ids", "position_ids", "multi_modal_inputs", "loss_mask"]
_READ_BY_NO_LOSS = ("uid", "num_turns", "rm_scores", "returns", "entropy", "extra_fields")


class EpisodeTrainer(PPOTrainer):
    """What our three trainers add to verl's."""

    def __init__(self, config: Any) -> None:
        self._settings = settings_of(config)
        _refuse(list(problems(config, self._settings)))
        obstacle = obstacle_to_gap(config)
        if self._settings.max_logprob_gap and obstacle:
            raise ConfigError(f"{LIMIT} cannot be checked: with {obstacle}. Set it to null.")
        libraries = config.actor_rollout_ref.model.external_lib
        import_external_libs(list(libraries) if OmegaConf.is_list(libraries) else libraries)
        check_registered(config.algorithm.adv_estimator)
        check_resumed_checkpoint(config.trainer)
        if config.trainer.total_training_steps:
            config.trainer.total_epochs = config.trainer.total_training_steps  # else it stops early, without a word
        super().__init__(config)
        # In every mode a step takes one whole batch, and what is in flight is our buffer's to save.
        self.trainer_mode, self.parameter_sync_step = "sync", 1
        RolloutReplicaRegistry.register("vllm", lambda: import_module(f"{__package__}.vllm_replica").Replica)
        self._rollout = config.actor_rollout_ref.rollout
        if not self._rollout.agent.get("agent_loop_manager_class"):
            OmegaConf.update(
                self._rollout.agent, "agent_loop_manager_class", f"{store.__name__}.Manager", force_add=True
            )
        self._log = RunLog(Path(self._settings.out_dir or "."), self._settings.log.train_share)
        self._step_metrics: dict[str, Any] = {}
        self._unlogged: dict[str, Any] | None = None  # what is logged with the validation before the first step

    def on_init_end(self) -> None:
        self._resume_logs()
        tokenizer = self.processor if self._settings.env.has_pictures and self.processor else self.tokenizer
        self._state = RolloutState(self.config, self._settings, self._task_levels(), tokenizer, self.global_steps)
        self._player = Player(self, self._settings, self._log, self._open_episodes())
        self.replay_buffer = Buffer(self, self._settings, self._player, self._state, self._log)

        self._uses_our_engine = self._has_our_engine()
        self._is_single_pass = self._settings.single_pass and self._uses_our_engine and one_pass_is_enough(self.config)
        self._mini_batches = updates = updates_per_step(self.config)
        update_actor = _in_mini_batches(self.actor_rollout_wg.update_actor, updates)
        self.actor_rollout_wg.update_actor = partial(self._run_update, update_actor)
        if self.use_critic:
            updates = self.config.data.train_batch_size // self.config.critic.ppo_mini_batch_size
            self.critic_wg.train_mini_batch = _in_mini_batches(self.critic_wg.train_mini_batch, updates)
            self._mini_batches = math.lcm(self._mini_batches, updates)
        super().on_init_end()

    def get_llm_client(self) -> Any:
        servers = self._samplers.server_handles
        if self._rollout.name != "cpu":
            is_direct = len(servers) == 1 and mode_of(self.config) == "sync"
            return self._samplers.get_client(DirectClient, server=servers[0]) if is_direct else super().get_llm_client()
        if self._samplers is self.llm_server_manager:  # it would never be asked, and would spend ten seconds on imports
            ray.kill(self._samplers.global_load_balancer)
        return self._samplers.get_client(BatchingClient, samplers=servers)

    def on_train_begin(self) -> None:
        """verl would start its data loader's first batches here. Our buffer starts the curriculum's."""

    def prepare_step(self) -> dict[str, Any]:
        """And each step's batch here."""
        return {}

    def _get_required_batch_multiple(self, dp_size: int) -> int:
        """Pad only as far as an equal share for each rank and mini-batch needs."""
        self._ranks = dp_size
        return dp_size * self._mini_batches

    def _compute_old_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        """verl runs this pass even where the update's own gives the same values."""
        sharing = {SHARE_PREFIXES: self._settings.share_prefixes}
        if not self._is_single_pass:
            batch.extra_info.update(sharing)
            batch = super()._compute_old_log_prob(self._for_the_engine(batch, _READ_BY_A_FORWARD_PASS), metrics)
        batch.extra_info.update(sharing)  # for the reference policy
        return batch

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        """verl's own would take each sequence for an episode."""
        next_values = self._value_next_prompts() if self.use_critic else None
        self._columns = Columns(batch.keys, self.replay_buffer.update, self.config, self.global_steps, metrics)
        batch = self._columns.write_advantages(next_values)
        check_gap(metrics, self._settings.max_logprob_gap)
        self._log_specimen()
        # verl leaves padding at the end, where it could fill a whole mini-batch and make its loss NaN.
        is_padding = [tag.get("is_padding", False) for tag in batch.tags]
        batch.reorder(deal_sequences(is_padding, self._ranks, self._mini_batches))
        self._step_metrics = metrics
        metrics["train/optimizer_steps"] = 0  # unless the actor is updated
        return batch

    def _save_checkpoint(self) -> None:
        """verl saves before the step's metrics are logged, and rewrites its marker in place."""
        self._log.stash_metrics(self.global_steps, self._step_metrics | self.replay_buffer.metrics)
        self._state.save(self.global_steps, self.replay_buffer.tasks_in_flight)
        super()._save_checkpoint()
        trainer = self.config.trainer
        mark_complete(Path(trainer.default_local_dir), self.global_steps, trainer.max_actor_ckpt_to_keep)

    def _compute_metrics(self, batch: Any, metrics: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """verl's means are over sequences, which weighs long episodes more."""
        super()._compute_metrics(batch, metrics, *args, **kwargs)
        metrics.update(self.replay_buffer.metrics)
        self._log.add_metrics(self.global_steps, metrics)

    def _validate(self) -> dict[str, float]:
        """verl's own loses a level whose episodes all failed, and ends the run when a whole batch did."""
        groups = validation.play_held_out(self.val_dataloader, self._player, self._state)
        self._maybe_log_val_generations(**validation.transcripts(groups))
        metrics = self._player.record("val", groups) | self._val_metrics_update(**validation.scores(groups))
        if self._unlogged is not None:
            self._log.add_metrics(self.global_steps, self._unlogged | metrics)
            self._unlogged = None
        return metrics

    @property
    def _samplers(self) -> Any:
        return getattr(self, "standalone_server_manager", self.llm_server_manager)

    def _for_the_engine(self, batch: Any, columns: list[str]) -> Any:
        """Ours gets only the columns that it needs, since verl cuts each one anew for every micro-batch."""
        columns = columns + ["extra_fields"] * self._settings.prompt.constrained
        return replace(batch, fields=columns) if self._uses_our_engine else batch

    def _resume_logs(self) -> None:
        trainer, step = self.config.trainer, self.global_steps
        unfinished = self._log.rewind(step)
        if step:
            # A run that was stopped between a checkpoint and the end of that step has still to log the step.
            is_due = trainer.test_freq > 0 and (step % trainer.test_freq == 0 or step >= self.total_training_steps)
            trainer.val_before_train = unfinished is not None and is_due
            if unfinished is not None and not is_due:
                self._log.add_metrics(step, unfinished)
        self._unlogged = (unfinished or {}) if trainer.val_before_train else None

    def _log_specimen(self) -> None:
        step, every, group = self.global_steps, self._settings.log.tokens_every, self.replay_buffer.update.specimen()
        if group and every and (step == 1 or step % every == 0):
            self._log.add_group(step, describe_group(group, self.tokenizer))

    def _task_levels(self) -> list[str]:
        training, held_out = _rows_of(self.train_dataset), _rows_of(self.val_dataset)
        if not self.config.reward.num_workers and not all(map(is_our_task, training + held_out)):
            raise ConfigError("Other agent loops' tasks are scored by verl's reward workers. Set reward.num_workers=1.")
        levels = [task_of(row, "train").level for row in training]
        _refuse(list(curriculum_problems(self._settings, dict.fromkeys(levels))))
        return levels

    def _open_episodes(self) -> int | None:
        if self._settings.max_open_episodes or self._rollout.name != "vllm" or not self._rollout.enable_prefix_caching:
            return self._settings.max_open_episodes
        caches = ray.get([server.cache_tokens.remote() for server in self._samplers.server_handles])
        return sum(open_episodes_for(tokens, self._settings.context.max_tokens) for tokens in caches)

    def _has_our_engine(self) -> bool:
        def ask(worker: Any) -> bool:
            actors = (getattr(role, "actor", None) for role in worker.worker_dict.values())
            return any(hasattr(actor.engine, "take_as_old_log_probs") for actor in actors if actor)

        return ray.get(self.actor_rollout_wg.workers[0].__ray_call__.remote(ask))

    def _run_update(self, update_actor: Callable[[Any], Any], batch: Any) -> Any:
        """After a single pass the gap is checked here, before the new weights are saved or sent to the sampler."""
        batch.extra_info.update({SHARE_PREFIXES: self._settings.share_prefixes, SINGLE_PASS: self._is_single_pass})
        output = update_actor(
            self._for_the_engine(batch, [name for name in batch.fields if name not in _READ_BY_NO_LOSS])
        )
        reported, metrics = output["metrics"], self._step_metrics
        # verl skips a step whose gradient is not finite.
        metrics["train/optimizer_steps"] = int(np.isfinite(reported["grad_norm"]).sum())
        if COMPUTED_TOKENS in reported:
            metrics["train/computed_tokens"] = sum(reported.pop(COMPUTED_TOKENS))
        scores = reported.pop(SCORES, None)
        if self._is_single_pass:
            self._columns.take_scores(scores)
            check_gap(metrics, self._settings.max_logprob_gap)
        return output

    def _value_next_prompts(self) -> dict[str, torch.Tensor]:
        """They go through the critic alone, and are then forgotten."""
        batch = self.replay_buffer.update.next_prompts()
        if not batch.keys:
            return {}
        batch = upsample_batch_to_divisible_size(batch, self.critic_wg.world_size, self.tokenizer.eos_token_id)
        self._compute_values(batch, metrics={})
        values = tq.kv_batch_get(keys=batch.keys, partition_id="train", select_fields=["values"])["values"]
        tq.kv_clear(keys=batch.keys, partition_id="train")
        return dict(zip(batch.keys, values.unbind(), strict=True))


@register_trainer(OUR_MODES["sync"])
class MiniGridTrainer(EpisodeTrainer, PPOTrainerSync):
    """A step plays its batch, and then trains on it."""


@register_trainer(OUR_MODES["colocate_async"])
class ColocateAsyncTrainer(EpisodeTrainer, PPOTrainerColocateAsync):
    """A step trains on the first groups to end. The others pause, and go on with the new weights."""


@register_trainer(OUR_MODES["separate_async"])
class SeparateAsyncTrainer(EpisodeTrainer, PPOTrainerSeparateAsync):
    """The sampler has devices of its own, and plays on while a step trains."""


# With hybrid_engine=false, verl 0.9.1 passes `flush=True` to this logger's `info`, which raises if it is shown.
logging.getLogger(PPOTrainerSeparateAsync.__module__).setLevel(logging.WARNING)


def _in_mini_batches(train: Callable[[Any], Any], count: int) -> Callable[[Any], Any]:
    """verl asks a worker for a size of mini-batch, so more sequences would mean more optimizer steps."""

    def train_in_mini_batches(batch: Any) -> Any:
        batch.extra_info.update(mini_batch_size=None, num_mini_batch=count)
        return train(batch)

    return train_in_mini_batches


def _refuse(found: list[str]) -> None:
    if found:
        raise ConfigError(" ".join(found))


def _rows_of(dataset: Any) -> list[dict[str, Any]]:
    table = dataset.dataframe
    return table.select_columns(sorted({"agent_name", "data_source", "extra_info"} & {*table.column_names})).to_list()
