"""What the trainer logs of its groups: their episodes, their metrics, and now and then one group's tokens."""

import time
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

from minigrid_agentloop.config.modes import batches_ahead
from minigrid_agentloop.config.requirements import has_critic
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.errors import RunError
from minigrid_agentloop.rl.metrics import level_metrics, per_episode_means, source_metrics
from minigrid_agentloop.rl.rollout_state import RolloutState
from minigrid_agentloop.storage.run_log import RunLog
from minigrid_agentloop.training.batch import Batch
from minigrid_agentloop.training.plugin.runner import Rollout
from minigrid_agentloop.training.rollouts import Group, Played
from minigrid_agentloop.training.samples import has_zero_advantage
from minigrid_agentloop.training.token_log import TokenLog


class Recorder:
    def __init__(self, config: Any, settings: Settings) -> None:
        self.log = RunLog(Path(settings.out_dir or "."), settings.log.train_share)
        self._config = config
        self._settings = settings
        self._sources_that_work: set[str] = set()
        self._unlogged: dict[str, Any] | None = None  # what is logged with the validation before the first step

    def resume(self, step: int) -> bool:
        """Rewind the logs to the checkpoint of `step`. Return whether a validation comes before the next step."""
        trainer = self._config.trainer
        unfinished = self.log.rewind(step)
        if not step or unfinished == {}:  # a branch from another run's checkpoint has no log yet either
            self._unlogged = {} if trainer.val_before_train else None
        elif unfinished is not None:  # the run was stopped between the checkpoint and the end of its step
            if trainer.test_freq > 0 and (step % trainer.test_freq == 0 or step >= trainer.total_training_steps):
                self._unlogged = unfinished
            else:
                self.log.add_metrics(step, unfinished)
        return self._unlogged is not None

    def training(self, step: int, played: Played, batch: Batch, imitated: dict[str, list[Rollout]]) -> dict[str, float]:
        ours = [group for group in played.groups if group.job.is_ours]
        no_signal = []
        if not has_critic(self._config):  # which has not given its advantages yet
            for group in ours:
                no_signal.append(has_zero_advantage([sample for sample in batch.samples if sample.group is group]))
        metrics = self._groups(step, "train", played.groups, no_signal)
        metrics |= per_episode_means([group.episodes for group in played.groups])
        metrics["train/steps"] = sum(each.steps for group in ours for e in group.episodes for each in e.attempts)
        metrics["train/rows"] = len(batch.sequences)
        metrics["train/refilled_groups"] = len(played.groups) - len(played.batch)
        if batches_ahead(self._config):
            metrics["train/stale_groups"] = played.stale_groups
        for name, rollouts in imitated.items():
            metrics[f"imitation/{name}/episodes"] = len(rollouts)
            metrics[f"imitation/{name}/tokens"] = sum(rollout.trained_tokens for rollout in rollouts)
        return metrics | _seconds([rollout for group in ours for rollout in group.rollouts])

    def validation(self, step: int, groups: list[Group], verls: dict[str, float]) -> dict[str, float]:
        metrics = self._groups(step, "val", groups) | verls
        if self._unlogged is not None:
            self.log.add_metrics(step, self._unlogged | metrics)
            self._unlogged = None
        return metrics

    def notebooks(self, step: int, state: RolloutState) -> None:
        self.log.add_notebooks(step, state.changed_notebooks())

    def tokens(
        self, step: int, batch: Batch, groups: list[Group], imitated: dict[str, list[Rollout]], tokenizer: Any
    ) -> None:
        every = self._settings.log.tokens_every
        if every and (step == 1 or step % every == 0):
            for line in TokenLog(batch, tokenizer).lines(groups, imitated):
                self.log.add_group(step, line)

    def _groups(
        self, step: int, phase: str, groups: list[Group], no_signal: list[bool] | None = None
    ) -> dict[str, float]:
        """Log our episodes, and return the metrics of all."""
        ours = [group for group in groups if group.job.is_ours]
        episodes = [group.episodes for group in ours]
        self.log.add_episodes(step, phase, episodes)
        metrics = level_metrics(phase, episodes, self._settings, no_signal)
        tokens: Counter[str] = Counter()
        for group in ours:
            for rollout in group.rollouts:
                tokens.update(rollout.prompt_tokens)
        metrics |= {f"{phase}/{name}": count for name, count in tokens.items()}

        others = [rollout for group in groups if not group.job.is_ours for rollout in group.rollouts]
        self._sources_that_work |= {each.episode.task.level for each in others if not each.episode.error}
        for rollout in others:
            if rollout.episode.task.level not in self._sources_that_work:
                raise RunError(f"No episode of {rollout.episode.task.level} has finished. {rollout.episode.error}")
        return metrics | source_metrics(phase, [each.episode for each in others], [each.scores for each in others])


def _seconds(rollouts: list[Rollout]) -> dict[str, float]:
    if not rollouts:
        return {}
    metrics = {"timing_s/after_last_episode": time.time() - max(each.ended_at for each in rollouts)}
    for name in rollouts[0].seconds:
        metrics[f"timing_s/episode/{name}"] = fmean(each.seconds[name] for each in rollouts)
    return metrics
