"""The replay buffer: which groups are in flight, and which of them a step trains on.

A synchronous step starts a batch and waits for all of it. An asynchronous one keeps further batches in flight, and
takes the oldest groups that have ended. A group that started at step s is trained on by step s + threshold - 1. To hold
that, the strategy `wait` waits for it, and `drop` draws another task once it has ended too late.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from transfer_queue import KVBatchMeta

from minigrid_agentloop.config.modes import batches_ahead
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.rl.advantages import is_zero_advantage
from minigrid_agentloop.rl.batching import groups_due
from minigrid_agentloop.rl.metrics import per_episode_means
from minigrid_agentloop.rl.rollout_state import RolloutState
from minigrid_agentloop.storage.run_log import RunLog
from minigrid_agentloop.training.plugin import reports
from minigrid_agentloop.training.plugin.collect import Group, forget
from minigrid_agentloop.training.plugin.dispatch import Ticket
from minigrid_agentloop.training.plugin.player import Player
from minigrid_agentloop.training.plugin.update import Update


@dataclass(frozen=True)
class _Draw:
    index: int  # in the dataset
    place: int  # in a synchronous batch, which names its notebooks


class Buffer:
    """After `sample`, `update` is what the step trains on, and `metrics` describes its episodes."""

    def __init__(self, trainer: Any, settings: Settings, player: Player, state: RolloutState, log: RunLog) -> None:
        self._config, self._dataset, self._last_step = (
            trainer.config,
            trainer.train_dataset,
            trainer.total_training_steps,
        )
        self._settings, self._player, self._state, self._log = settings, player, state, log
        self._batch_size = self._config.data.train_batch_size
        self._groups_ahead = int(batches_ahead(self._config) * self._batch_size)
        sampler = self._config.trainer.v1.sampler
        self._threshold, self._strategy = sampler.max_off_policy_threshold, sampler.max_off_policy_strategy
        self._ranks = trainer.actor_rollout_wg.world_size
        self._in_flight: dict[Ticket, _Draw] = {}  # oldest first
        self._played: list[tuple[int, Group]] = []  # this step's groups, each with its place
        self._stale_groups = 0
        self.metrics: dict[str, Any] = {}

    @property
    def tasks_in_flight(self) -> list[int]:
        return [draw.index for draw in self._in_flight.values()]

    def sample(self, global_steps: int, **_: Any) -> tuple[KVBatchMeta, dict[str, Any]]:
        step, state = global_steps, self._state
        self._log.add_notebooks(step - 1, state.changed_notebooks())
        self.metrics, self._played, self._stale_groups = state.begin_step(step), [], 0
        self.update = Update(self._config, self._settings, self._play_batch(step), self._ranks)

        groups = [group for _, group in self._played]
        self.metrics |= self._player.record("train", groups) | per_episode_means([each.episodes for each in groups])
        state.end_step([(place, group.episodes) for place, group in self._played])
        self._log.add_notebooks(step, state.changed_notebooks())
        batch = self.update.batch()
        self.metrics |= {"train/rows": len(batch), "train/refilled_groups": len(groups) - self._batch_size}
        if self._groups_ahead:
            self.metrics["train/stale_groups"] = self._stale_groups
        self.metrics |= reports.time_metrics(
            [each for group in groups if group.ticket.is_ours for each in group.results]
        )
        return batch, {}

    def _play_batch(self, step: int) -> list[Group]:
        """Each round of dynamic sampling (as in DAPO) replaces the batch's zero-advantage groups."""
        ahead = min(self._groups_ahead, (self._last_step - step) * self._batch_size)  # none is played for nothing
        self._start([number % self._batch_size for number in range(self._batch_size + ahead - len(self._in_flight))])
        batch = self._take(self._batch_size, step)
        for _ in range(self._settings.max_refills):
            flat = [slot for slot, (_, group) in enumerate(batch) if is_zero_advantage(group.results, self._settings)]
            if not flat:
                break
            forget("train", [batch[slot][1] for slot in flat])
            self._start([batch[slot][0] for slot in flat])
            for slot, placed in zip(flat, self._take(len(flat), step), strict=True):
                batch[slot] = placed
        return [group for _, group in batch]

    def _start(self, places: list[int]) -> None:
        if not places:
            return
        drawn = self._state.curriculum.draw(len(places))
        rows, jobs = [self._dataset[index] for index in drawn], [self._state.job(place) for place in places]
        for ticket, index, place in zip(self._player.start("train", rows, jobs), drawn, places, strict=True):
            self._in_flight[ticket] = _Draw(index, place)

    def _take(self, count: int, step: int) -> list[tuple[int, Group]]:
        taken: list[tuple[int, Group]] = []
        while len(taken) < count:
            groups = self._player.finish("train", partial(self._choose, count - len(taken), step))
            placed = [(self._in_flight.pop(group.ticket).place, group) for group in groups]
            stale = [(place, group) for place, group in placed if self._steps_left(group.ticket, step) < 0]
            forget("train", [group for _, group in stale])
            self._start([place for place, _ in stale])  # these cannot go stale in this step, which bounds the redraws
            self._stale_groups += len(stale)
            taken += placed[len(stale) :]  # the stale ones are the oldest
        self._played += taken
        return taken

    def _choose(self, count: int, step: int, ended: set[str]) -> list[Ticket] | None:
        tickets = list(self._in_flight)
        if self._strategy == "wait":
            due = groups_due([self._steps_left(ticket, step) for ticket in tickets], self._batch_size)
            if any(ticket.uid not in ended for ticket in tickets[:due]):
                return None
        ready = [ticket for ticket in tickets if ticket.uid in ended]
        return ready[:count] if len(ready) >= count else None

    def _steps_left(self, ticket: Ticket, step: int) -> int:
        return ticket.step + (self._threshold or self._last_step) - 1 - step
