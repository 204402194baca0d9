"""What a step imitates: the episodes that the imitation functions have found in it and in the steps just before."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

from minigrid_agentloop.config.hooks import Hook, is_list
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.errors import one_line
from minigrid_agentloop.rl.grpo import Groups
from minigrid_agentloop.rl.methods import ALL_GROUPS, copy_of

# From drafts, and whether the teacher plays on after them, to the episodes and the steps that they took.
PlayDrafts = Callable[[list[Episode], bool], tuple[list[Episode], int]]


class Imitation:
    def __init__(self, settings: Settings, play_drafts: PlayDrafts) -> None:
        self._settings = settings
        self._play_drafts = play_drafts
        self._hooks = {}
        for name, path in settings.imitation.active.items():
            replay = partial(self._play, name, False)
            hand_over = partial(self._play, name, True)
            self._hooks[name] = Hook(
                f"imitation.functions.{name}", path, settings=settings, replay=replay, hand_over=hand_over
            )
        # By function, each episode with the step that found it, the newest first.
        self.store = SimpleNamespace(**{name: [] for name in self._hooks})
        self.metrics: Counter[str] = Counter()  # of the last step

    @property
    def hooks(self) -> list[Hook]:
        return list(self._hooks.values())

    def find(self, groups: Groups, step: int) -> None:
        """Ask each function for this step's episodes, and store them."""
        self.metrics = Counter()
        for name, hook in self._hooks.items():
            self.metrics.update({f"imitation/{name}/steps": 0, f"imitation/{name}/errors": 0})
            found = self._ask(hook, groups) if groups else []
            self.metrics[f"imitation/{name}/found"] = len(found)
            stored = [(step, episode) for episode in found] + getattr(self.store, name)
            setattr(self.store, name, self._within_limits(stored, step))

    def lessons(self) -> dict[str, list[Episode]]:
        return {name: [episode for _, episode in stored] for name, stored in vars(self.store).items()}

    def _ask(self, hook: Hook, groups: Groups) -> list[Episode]:
        episodes = hook(copy_of(groups), ALL_GROUPS)
        if not is_list(episodes) or not all(isinstance(each, Episode) for each in episodes):
            raise hook.error(f"gave {one_line(repr(episodes), 80)}. It must give a list of episodes.", ALL_GROUPS)
        for episode in episodes:
            if episode.task.split != "train" or self._settings.missions.is_held_out(episode.mission):
                raise hook.error(f"gave an episode of {episode.task} that is held out. Leave it out.", ALL_GROUPS)
        return list(episodes)

    def _play(self, name: str, with_teacher: bool, drafts: list[Episode]) -> list[Episode]:
        episodes, steps = self._play_drafts(drafts, with_teacher) if drafts else ([], 0)
        self.metrics[f"imitation/{name}/steps"] += steps
        self.metrics[f"imitation/{name}/errors"] += sum(episode.error is not None for episode in episodes)
        return episodes

    def _within_limits(self, stored: list[tuple[int, Episode]], step: int) -> list[tuple[int, Episode]]:
        limits = self._settings.imitation
        kept = []
        turns = 0
        for found_at, episode in stored:
            if step - found_at >= limits.replay_steps or turns >= limits.max_turns:
                break
            kept.append((found_at, episode))
            turns += len(episode.all_turns)
        return kept
