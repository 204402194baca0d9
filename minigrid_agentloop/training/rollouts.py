"""Which groups are being played, and which of them a step trains on.

A synchronous step starts a batch and waits for all of it. An asynchronous one keeps further batches in flight, and
takes the oldest groups that have ended. A group that started at step s is trained on by step s + threshold - 1. To hold
that, the strategy `wait` waits for it, and `drop` draws another task once it has ended too late.
"""

from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import ray

from minigrid_agentloop.config.modes import batches_ahead
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.errors import RunError
from minigrid_agentloop.rl.agreement import check_versions
from minigrid_agentloop.rl.batching import groups_due
from minigrid_agentloop.rl.methods import has_no_signal
from minigrid_agentloop.rl.rollout_state import RolloutState
from minigrid_agentloop.training.plugin.runner import Rollout
from minigrid_agentloop.training.rollout_worker import Job, task_in

_SECONDS_TO_ANSWER = 30


@dataclass(eq=False)
class Group:
    job: Job
    index: int = 0  # of its task in the dataset
    place: int = 0  # in a synchronous batch, which names its notebooks
    rollouts: list[Rollout] = field(default_factory=list)  # once it has ended, errors included

    @property
    def episodes(self) -> list[Episode]:
        return [rollout.episode for rollout in self.rollouts]

    @property
    def finished(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if not rollout.episode.error]


@dataclass
class Played:
    groups: list[Group] = field(default_factory=list)  # all that a step took
    batch: list[Group] = field(default_factory=list)  # those that dynamic sampling left
    stale_groups: int = 0


class Workers:
    """The trainer's end of the rollout workers."""

    def __init__(self, actors: list[Any], patience: float) -> None:
        self.actors = actors
        self._next_actor = cycle(actors)  # dealt like cards, they all get their share of the long levels
        self._patience = patience
        self._pending: dict[Any, Group] = {}  # by Ray's future

    def start(self, group: Group) -> None:
        self._pending[next(self._next_actor).play_group.remote(group.job)] = group

    def wait(self) -> None:
        """Until one more group has ended."""
        while not ray.wait(list(self._pending), timeout=self._patience)[0]:
            self._check_health()
        self.collect()

    def collect(self) -> None:
        """Fill in the rollouts of each group that has ended."""
        ended, _ = ray.wait(list(self._pending), num_returns=len(self._pending), timeout=0)
        for future, rollouts in zip(ended, _get(ended), strict=True):
            group = self._pending.pop(future)
            group.rollouts = rollouts
            updates = group.job.step - 1 if group.job.phase == "train" else group.job.step
            check_versions([oldest for rollout in rollouts for oldest, _ in rollout.versions], updates)

    def tokenize(self, name: str, episodes: list[Episode]) -> list[Rollout]:
        return _get(next(self._next_actor).tokenize.remote(name, episodes)) if episodes else []

    def play_drafts(self, drafts: list[Episode], with_teacher: bool) -> tuple[list[Episode], int]:
        """Always on one worker, so that a teacher's model is loaded once."""
        return _get(self.actors[0].play_drafts.remote(drafts, with_teacher))

    def _check_health(self) -> None:
        try:
            _get([actor.__ray_ready__.remote() for actor in self.actors], timeout=_SECONDS_TO_ANSWER)
        except ray.exceptions.GetTimeoutError:
            raise RunError(f"An episode worker has been stuck for {self._patience:g} s. Does a hook hang?") from None


def _get(futures: Any, timeout: float | None = None) -> Any:
    try:
        return ray.get(futures, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        raise RunError(str(error.cause)) from error
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
        raise RunError("An episode worker died, perhaps for want of memory. train.log says more.") from error


class Rollouts:
    def __init__(
        self,
        config: Any,
        settings: Settings,
        dataset: Any,
        workers: Workers,
        state: RolloutState,
        open_episodes: int | None,
    ) -> None:
        self._settings = settings
        self._dataset = dataset
        self._workers = workers
        self._state = state
        self._batch_size = config.data.train_batch_size
        self._last_step = config.trainer.total_training_steps
        self._groups_ahead = int(batches_ahead(config) * self._batch_size)
        self._threshold = config.trainer.v1.sampler.max_off_policy_threshold or self._last_step
        self._strategy = config.trainer.v1.sampler.max_off_policy_strategy
        busy_workers = min(len(workers.actors), self._batch_size + self._groups_ahead)
        self._open_episodes = open_episodes and max(1, open_episodes // busy_workers)
        self._in_flight: list[Group] = []  # oldest first

    @property
    def tasks_in_flight(self) -> list[int]:
        return [group.index for group in self._in_flight]

    def play_batch(self, step: int) -> Played:
        """Each round of dynamic sampling (as in DAPO) replaces the batch's zero-advantage groups."""
        ahead = min(self._groups_ahead, (self._last_step - step) * self._batch_size)  # none is played for nothing
        missing = self._batch_size + ahead - len(self._in_flight)
        self._start([number % self._batch_size for number in range(missing)], step)
        played = Played()
        played.batch = self._take(self._batch_size, step, played)
        for _ in range(self._settings.max_refills):
            slots = [slot for slot, group in enumerate(played.batch) if has_no_signal(group.episodes, self._settings)]
            self._start([played.batch[slot].place for slot in slots], step)
            for slot, group in zip(slots, self._take(len(slots), step, played), strict=True):
                played.batch[slot] = group
        return played

    def play_held_out(self, rows: list[dict[str, Any]], step: int) -> list[Group]:
        notebooks = self._state.held_out_notebooks([task_in(row, "val") for row in rows])
        groups = []
        for row, texts in zip(rows, notebooks, strict=True):
            groups.append(Group(Job(row, "val", step, texts, open_episodes=self._open_episodes)))
            self._workers.start(groups[-1])
        while not all(group.rollouts for group in groups):
            self._workers.wait()
        return groups

    def _start(self, places: list[int], step: int) -> None:
        max_turns = self._state.curriculum.turn_cap(step)
        for index, place in zip(self._state.curriculum.draw(len(places)), places, strict=True):
            job = Job(
                self._dataset[index], "train", step, self._state.notebooks_at(place), max_turns, self._open_episodes
            )
            self._in_flight.append(Group(job, index, place))
            self._workers.start(self._in_flight[-1])

    def _take(self, count: int, step: int, played: Played) -> list[Group]:
        taken: list[Group] = []
        self._workers.collect()
        while len(taken) < count:
            groups = self._choose(count - len(taken), step)
            if not groups:
                self._workers.wait()
            for group in groups:
                self._in_flight.remove(group)
                if self._steps_left(group, step) >= 0:
                    taken.append(group)
                else:
                    played.stale_groups += 1
                    self._start([group.place], step)  # it cannot go stale in this step, so redraws end
        played.groups += taken
        return taken

    def _choose(self, count: int, step: int) -> list[Group]:
        """The oldest groups that have ended, or none if the step has to wait."""
        if self._strategy == "wait":
            due = groups_due([self._steps_left(group, step) for group in self._in_flight], self._batch_size)
            if not all(group.rollouts for group in self._in_flight[:due]):
                return []
        ended = [group for group in self._in_flight if group.rollouts]
        return ended[:count] if len(ended) >= count else []

    def _steps_left(self, group: Group, step: int) -> int:
        return group.job.step + self._threshold - 1 - step
