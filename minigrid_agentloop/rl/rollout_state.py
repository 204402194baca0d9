"""What a run carries from step to step beside its weights: the curriculum, the notebooks, and the methods' counts."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.notebooks import Notebooks, Texts, chain_name, chain_names, copy_for, rewrites
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.types import Episode, Task
from minigrid_agentloop.rl.curriculum import Curriculum, State
from minigrid_agentloop.storage.checkpoints import read_state, write_state
from minigrid_agentloop.storage.hook_variables import HookVariables


def open_notebooks(config: Any, settings: Settings, tokenizer: Any) -> Notebooks:
    names = chain_names(settings.memory, config.data.train_batch_size, config.actor_rollout_ref.rollout.n)
    count_tokens = PromptFormat(settings, tokenizer).count_tokens
    folder = Path(settings.memory.dir or Path(settings.out_dir or ".", "memory"))
    return Notebooks(folder, names, settings.memory, count_tokens)


class RolloutState:
    def __init__(
        self,
        config: Any,
        settings: Settings,
        task_levels: list[str],
        tokenizer: Any,
        variables: HookVariables,
        step: int,
    ) -> None:
        self._memory = settings.memory
        self._rollout = config.actor_rollout_ref.rollout
        self._checkpoints = Path(config.trainer.default_local_dir)
        if config.trainer.resume_mode == "resume_path":
            saved = read_state(Path(config.trainer.resume_from_path))
        else:
            saved = read_state(self._checkpoints / f"global_step_{step}")
        self.curriculum = Curriculum(settings, task_levels, State(**saved["curriculum"]) if saved else None)
        self._notebooks = open_notebooks(config, settings, tokenizer)
        self._logged: Texts = saved["notebooks"] if saved and step else {}
        self._notebooks.restore(saved["notebooks"] if saved else {})
        self._variables = variables
        self._variables.restore(saved.get("hook_variables", {}) if saved else {})
        self._at_start: Texts = {}

    def begin_step(self, step: int) -> dict[str, float]:
        """Return the metrics of what is planned."""
        if step == 1:
            self.save(0)  # so that a run that is killed before its first checkpoint gets its first notebooks back
        self._at_start = self._notebooks.begin_step()
        cut = {"memory/flawed": len(self._notebooks.flawed)} if self._at_start else {}
        return self.curriculum.metrics(step) | cut

    def notebooks_at(self, place: int) -> list[str]:
        """One for each episode of the group at this place in the batch."""
        names = [chain_name(self._memory, place, rollout) for rollout in range(self._rollout.n)]
        return [self._at_start.get(name, "") for name in names]

    def held_out_notebooks(self, tasks: list[Task]) -> list[list[str]]:
        texts = self._notebooks.read()
        return [[copy_for(task, texts)] * self._rollout.val_kwargs.n for task in tasks]

    def end_step(self, placed_groups: list[tuple[int, list[Episode]]]) -> None:
        self.curriculum.observe([group for _, group in placed_groups])
        self._notebooks.commit(rewrites(self._memory, placed_groups) if self._at_start else {})

    def changed_notebooks(self) -> Texts:
        """Those that differ from when this was last asked, whoever changed them."""
        before = self._logged
        self._logged = self._notebooks.read()
        return {name: text for name, text in self._logged.items() if text != before.get(name, "")}

    def save(self, step: int, in_flight: Sequence[int] = ()) -> None:
        """The tasks that are `in_flight` are played again after a resume."""
        curriculum = replace(self.curriculum.state, unfinished=[*in_flight, *self.curriculum.state.unfinished])
        state = {
            "curriculum": asdict(curriculum),
            "notebooks": self._notebooks.read(),
            "hook_variables": self._variables.save(),
        }
        write_state(self._checkpoints / f"global_step_{step}", state)
