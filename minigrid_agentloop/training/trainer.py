"""Our training step, for each of verl's three modes.

verl's `fit` calls `step`, saves a checkpoint when one is due, sends the new weights to the sampler, validates and
logs. It has no public hooks for some of that, so each override of a private method says why it is there.
"""

import math
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import ray
import transfer_queue as tq
from omegaconf import OmegaConf
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.trainer.ppo.v1.trainer_colocate_async import PPOTrainerColocateAsync
from verl.trainer.ppo.v1.trainer_separate_async import PPOTrainerSeparateAsync
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils.debug import marked_timer
from verl.utils.import_utils import import_external_libs
from verl.workers.rollout.replica import RolloutReplicaRegistry

from minigrid_agentloop.config.compose import settings_of
from minigrid_agentloop.config.modes import mode_of, sends_adapter_apart, updates_per_step
from minigrid_agentloop.config.requirements import (
    averages_each_sequence,
    curriculum_problems,
    one_pass_is_enough,
    problems,
    with_our_engine,
)
from minigrid_agentloop.data.task_files import is_our_task
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.models.shards import check_resumed_checkpoint
from minigrid_agentloop.policies.sampling import open_episodes_for
from minigrid_agentloop.rl.agreement import LIMIT, check_gap, obstacle_to_gap
from minigrid_agentloop.rl.imitation import Imitation
from minigrid_agentloop.rl.methods import Methods
from minigrid_agentloop.rl.metrics import has_reached_its_target
from minigrid_agentloop.rl.rollout_state import RolloutState
from minigrid_agentloop.storage.checkpoints import delete_old_weights, mark_complete
from minigrid_agentloop.storage.hook_variables import HookVariables
from minigrid_agentloop.storage.run_folder import METRICS
from minigrid_agentloop.training import validation
from minigrid_agentloop.training.batch import Batch, Column
from minigrid_agentloop.training.batch_metrics import compare_with_the_sampler, generations, verls_metrics
from minigrid_agentloop.training.cpu.client import BatchingClient
from minigrid_agentloop.training.direct_client import DirectClient
from minigrid_agentloop.training.estimators import check_registered, estimate
from minigrid_agentloop.training.learner import Learner
from minigrid_agentloop.training.patches import sync_adapter_alone
from minigrid_agentloop.training.recorder import Recorder
from minigrid_agentloop.training.rollout_worker import Manager, task_in
from minigrid_agentloop.training.rollouts import Rollouts, Workers
from minigrid_agentloop.training.samples import add_gae, choose_samples, usable_groups


class EpisodeTrainer(PPOTrainer):
    _state: RolloutState
    _workers: Workers
    _rollouts: Rollouts
    _batch: Batch

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, float]) -> Any:
        step = self.global_steps
        timer = partial(marked_timer, timing_raw=timing_raw)

        # Draw tasks from the curriculum, and play a group of episodes on each.
        with timer("gen"):
            self.on_sample_begin()
            self._recorder.notebooks(step - 1, self._state)
            metrics |= self._state.begin_step(step)
            played = self._rollouts.play_batch(step)
            self.on_sample_end()
        groups = usable_groups(played.batch, self.config)

        # Ask the methods for each turn's advantage, and for episodes to imitate.
        with timer("adv"):
            episodes = [[rollout.episode for rollout in group.finished] for group in groups]
            are_ours = [group.job.is_ours for group in groups]
            credit = None if self.use_critic else self._methods.credit(episodes, are_ours)
            self._imitation.find([each for each, ours in zip(episodes, are_ours, strict=True) if ours], step)
            imitated = {name: self._workers.tokenize(name, each) for name, each in self._imitation.lessons().items()}
            samples = choose_samples(groups, credit, imitated, self.config, self._settings)

            batch = self._batch = Batch(samples)
            metrics |= self._recorder.training(step, played, batch, imitated) | self._imitation.metrics
            self._state.end_step([(group.place, group.episodes) for group in played.groups])
            self._recorder.notebooks(step, self._state)

        self._update(batch, metrics, timer)
        self._recorder.tokens(step, batch, groups, imitated, self.tokenizer)
        self._step_metrics = metrics
        if self._is_validated_but_not_saved(step):  # it may turn out to be the best
            with timer("save_checkpoint"):
                self._save_checkpoint()
        return tq.kv_batch_put(["none"], "train", tags=[{}])  # verl wants some key to clear from its queue

    def _update(self, batch: Batch, metrics: dict[str, Any], timer: Any) -> None:
        """The gap between sampler and trainer is checked before new weights are saved or sent anywhere."""
        learner = self._learner
        columns = batch.columns
        metrics |= batch.deal(self._ranks, self._mini_batches, self.tokenizer.eos_token_id)
        with timer("old_log_prob"):
            if OmegaConf.select(self.config, "algorithm.rollout_correction.bypass_mode"):
                columns["old_log_probs"] = batch.samplers_log_probs()
            elif not self._is_single_pass:
                columns["old_log_probs"], entropies = learner.log_probs(batch)
                self._check_agreement(batch, columns["old_log_probs"], entropies, metrics)
        if self.use_reference_policy:
            with timer("ref"):
                columns["ref_log_prob"] = learner.reference_log_probs(batch)
        if self.use_critic:
            with timer("values"):
                columns["values"] = learner.values(batch)
                values = batch.gather(columns["values"])
                next_values = learner.next_values(batch.samples)
                columns["returns"] = batch.spread(
                    add_gae(batch.samples, values, next_values, self.config, self._settings)
                )
        columns["advantages"] = batch.advantages(averages_each_sequence(self.config.actor_rollout_ref.actor))

        if self.use_critic:
            with timer("update_critic"):
                learner.update_critic(batch, metrics)
        if self.global_steps < self.config.trainer.critic_warmup:
            metrics["train/optimizer_steps"] = 0
            return
        with timer("update_actor"):
            scores = learner.update_actor(batch, self._is_single_pass, metrics)
        if scores:
            self._check_agreement(batch, *scores, metrics)

    def _check_agreement(self, batch: Batch, log_probs: Column, entropies: Column, metrics: dict[str, Any]) -> None:
        batch.columns |= compare_with_the_sampler(batch, log_probs, entropies, self.global_steps, self.config, metrics)
        check_gap(metrics, self._settings.max_logprob_gap)

    def _validate(self) -> dict[str, float]:
        """verl's own loses a level whose episodes all failed, and ends the run when a whole batch did."""
        groups = []
        for columns in self.val_dataloader:
            rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
            groups += self._rollouts.play_held_out(rows, self.global_steps)
        self._maybe_log_val_generations(**validation.transcripts(groups))
        metrics = self._val_metrics_update(**validation.scores(groups))
        metrics = self._recorder.validation(self.global_steps, groups, metrics)
        if self.global_steps and has_reached_its_target(metrics, self._settings):
            self.total_training_steps = self.global_steps
        return metrics

    def _save_checkpoint(self) -> None:
        """verl saves before the step's metrics are logged, and rewrites its marker in place."""
        self._recorder.log.stash_metrics(self.global_steps, self._step_metrics)
        self._state.save(self.global_steps, self._rollouts.tasks_in_flight)
        super()._save_checkpoint()
        mark_complete(Path(self.config.trainer.default_local_dir), self.global_steps)

    def _is_validated_but_not_saved(self, step: int) -> bool:
        trainer = self.config.trainer
        if trainer.save_freq <= 0 or trainer.test_freq <= 0 or step >= self.total_training_steps:
            return False
        return step % trainer.test_freq == 0 and step % trainer.save_freq != 0

    def _compute_metrics(
        self, batch: Any, metrics: dict[str, Any], timing_raw: dict[str, float], global_steps: int, epoch: int
    ) -> None:
        """verl's means are over sequences, which weighs long episodes more. Where we have a value, it stays."""
        verls = verls_metrics(self._batch, global_steps, timing_raw, self._get_n_gpus_for_throughput())
        metrics |= verls | {"training/global_step": global_steps, "training/epoch": epoch} | metrics
        self._recorder.log.add_metrics(self.global_steps, metrics)
        checkpoints = Path(self.config.trainer.default_local_dir)
        delete_old_weights(checkpoints, self.global_steps, self._to_keep, Path(self._settings.out_dir or ".", METRICS))

    def _log_rollout_data(self, batch: Any, timing_raw: dict[str, float], rollout_data_dir: str) -> None:
        """verl's own reads the queue."""
        dump = generations(self._batch, self.tokenizer)
        self._dump_generations(**dump, dump_path=rollout_data_dir)

    # The rest sets the run up. verl calls these methods in their order here.

    def __init__(self, config: Any) -> None:
        self._settings = settings = settings_of(config)
        _refuse(list(problems(config, settings)))
        obstacle = obstacle_to_gap(config)
        if settings.max_logprob_gap and obstacle:
            raise ConfigError(f"{LIMIT} cannot be checked: with {obstacle}. Set it to null.")
        for model in (config.critic.model, config.actor_rollout_ref.model):
            model.external_lib = with_our_engine(model.external_lib, config.trainer.device)
        import_external_libs(list(config.actor_rollout_ref.model.external_lib))
        check_registered(config.algorithm.adv_estimator)
        check_resumed_checkpoint(config.trainer)
        manager = f"{Manager.__module__}.{Manager.__name__}"
        OmegaConf.update(config, "actor_rollout_ref.rollout.agent.agent_loop_manager_class", manager, force_add=True)
        RolloutReplicaRegistry.register("vllm", lambda: import_module(f"{__package__}.vllm_replica").Replica)
        if config.trainer.total_training_steps:
            config.trainer.total_epochs = config.trainer.total_training_steps  # else it stops early, without a word
        self._to_keep = config.trainer.max_actor_ckpt_to_keep
        config.trainer.max_actor_ckpt_to_keep = None  # verl would delete the best one too
        super().__init__(config)
        # In every mode a step takes one whole batch, and what is in flight is ours to save.
        self.trainer_mode = "sync"
        self.parameter_sync_step = 1

        estimator = partial(estimate, config.algorithm)
        self._methods = Methods(settings, estimator, config.algorithm.norm_adv_by_std_in_grpo)
        self._imitation = Imitation(settings, lambda *arguments: self._workers.play_drafts(*arguments))
        self._recorder = Recorder(config, settings)
        self._is_single_pass = settings.single_pass and one_pass_is_enough(config)
        self._mini_batches = updates_per_step(config)
        if self.use_critic:
            critics = config.data.train_batch_size // config.critic.ppo_mini_batch_size
            self._mini_batches = math.lcm(self._mini_batches, critics)

    def on_init_end(self) -> None:
        self.config.trainer.total_training_steps = self.total_training_steps
        self.config.trainer.val_before_train = self._recorder.resume(self.global_steps)
        tokenizer = self.processor if self._settings.env.has_pictures and self.processor else self.tokenizer
        levels = self._task_levels()
        variables = HookVariables([self._methods.hook, *self._imitation.hooks], imitation=self._imitation.store)
        self._state = RolloutState(self.config, self._settings, levels, tokenizer, variables, self.global_steps)
        self._learner = Learner(self, self._settings)
        self._ranks = max(self.actor_rollout_wg._query_dispatch_info("actor")) + 1  # data-parallel ones
        super().on_init_end()

    def get_llm_client(self) -> Any:
        servers = self._samplers.server_handles
        if self.config.actor_rollout_ref.rollout.name == "cpu":
            if self._samplers is self.llm_server_manager:  # it is never asked, and would spend ten seconds on imports
                ray.kill(self._samplers.global_load_balancer)
            return self._samplers.get_client(BatchingClient, samplers=servers)
        if len(servers) == 1 and mode_of(self.config) == "sync":
            return self._samplers.get_client(DirectClient, server=servers[0])
        return super().get_llm_client()

    def fit(self, agent_loop_manager: Any) -> None:
        self._workers = Workers(agent_loop_manager.agent_loop_workers, patience=self._settings.episode.timeout)
        self._rollouts = Rollouts(
            self.config, self._settings, self.train_dataset, self._workers, self._state, self._open_episodes()
        )
        super().fit(agent_loop_manager)

    def on_train_begin(self) -> None:
        """verl's asynchronous trainers would start their data loader's first batches here."""

    @property
    def _samplers(self) -> Any:
        return getattr(self, "standalone_server_manager", self.llm_server_manager)

    def _task_levels(self) -> list[str]:
        training = _rows_of(self.train_dataset)
        if not self.config.reward.num_workers and not all(map(is_our_task, training + _rows_of(self.val_dataset))):
            raise ConfigError("Other agent loops' tasks are scored by verl's reward workers. Set reward.num_workers=1.")
        levels = [task_in(row, "train").level for row in training]
        _refuse(list(curriculum_problems(self._settings, dict.fromkeys(levels))))
        return levels

    def _open_episodes(self) -> int | None:
        rollout = self.config.actor_rollout_ref.rollout
        if self._settings.max_open_episodes or rollout.name != "vllm" or not rollout.enable_prefix_caching:
            return self._settings.max_open_episodes
        caches = ray.get([server.cache_tokens.remote() for server in self._samplers.server_handles])
        return sum(open_episodes_for(tokens, self._settings.context.max_tokens) for tokens in caches)


class SyncTrainer(EpisodeTrainer, PPOTrainerSync):
    """A step plays its batch, and then trains on it."""


class ColocateAsyncTrainer(EpisodeTrainer, PPOTrainerColocateAsync):
    """A step trains on the first groups to end. The others pause, and go on with the new weights."""


class SeparateAsyncTrainer(EpisodeTrainer, PPOTrainerSeparateAsync):
    """The sampler has devices of its own, and plays on while a step trains."""

    def on_init_end(self) -> None:
        if sends_adapter_apart(self.config):
            sync_adapter_alone(self.actor_rollout_wg, self.standalone_server_manager.get_replicas())
        super().on_init_end()


TRAINERS = {"sync": SyncTrainer, "colocate_async": ColocateAsyncTrainer, "separate_async": SeparateAsyncTrainer}


def _refuse(found: list[str]) -> None:
    if found:
        raise ConfigError(" ".join(found))


def _rows_of(dataset: Any) -> list[dict[str, Any]]:
    table = dataset.dataframe
    return table.select_columns(sorted({"agent_name", "data_source", "extra_info"} & {*table.column_names})).to_list()
