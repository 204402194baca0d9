"""Runs that differ only in their training seed, which together are one arm of a comparison."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.dotted_keys import flatten
from minigrid_agentloop.evaluation.report.sources import Source
from minigrid_agentloop.storage.resuming import identity_of
from minigrid_agentloop.storage.run_folder import read_run

_SEED_IN_A_NAME = re.compile(r"(?<![^\W_])seed-?\d+")
_FOLLOW_THE_SEED = ("seed", "weights_written", "demonstrations", "notebooks")
_MAY_CHANGE_ON_RESUMING = ("trainer.total_training_steps", "trainer.v1.", "minigrid.eval.episodes")


@dataclass
class Arm:
    identity: dict[str, str]
    by_seed: dict[int, Source]
    name: str = ""

    @property
    def sources(self) -> list[Source]:
        return list(self.by_seed.values())

    @property
    def command(self) -> str:
        return self.sources[0].run["command"]

    @property
    def drawn(self) -> list[Source]:
        """A seed that has just begun would cut the finished ones' curves short."""
        return [source for source in self.sources if source.has_finished] or self.sources

    def series(self, key: str) -> dict[int, list[float]]:
        """Each seed's value, at the steps where all have one. A mean over changing seeds would show false jumps."""
        each_seeds = [source.series(key) for source in self.drawn]
        steps = [step for step in each_seeds[0] if all(step in values for values in each_seeds)]
        return {step: [values[step] for values in each_seeds] for step in steps}


def group_into_arms(sources: list[Source]) -> list[Arm]:
    """A second run from one seed is no new evidence, and so begins an arm of its own."""
    arms: list[Arm] = []
    for source in sources:
        identity, seed = _identity_and_seed(source.run)
        arm = next((each for each in arms if each.identity == identity and seed not in each.by_seed), None)
        if arm:
            arm.by_seed[seed] = source
        else:
            arms.append(Arm(identity, {seed: source}))
    for arm in arms:
        arm.name = _without_seeds(arm)
    names = [arm.name for arm in arms]
    for arm in (each for each in arms if names.count(each.name) > 1):
        arm.name = ", ".join(source.name for source in arm.sources)
    return arms


def _identity_and_seed(run: dict[str, Any]) -> tuple[dict[str, str], int]:
    """An evaluation of a training run has that run's seed."""
    values = identity_of(run) | {key: value for key, value in flatten(run) if key.startswith(_MAY_CHANGE_ON_RESUMING)}
    identity = {
        key: _SEED_IN_A_NAME.sub("seed", str(value))
        for key, value in values.items()
        if not key.endswith(_FOLLOW_THE_SEED)
    }
    identity["command"] = run["command"]
    seed = run["minigrid"]["seed"]
    folder = run.get("player", {}).get("run")
    trained = read_run(Path(folder)) if folder else None
    if trained and "player" not in trained:
        of_training, seed = _identity_and_seed(trained)
        identity |= {f"trained.{key}": value for key, value in of_training.items()}
        del identity["player.run"], identity["player.model"]
    return identity, seed


def _without_seeds(arm: Arm) -> str:
    names = [source.name for source in arm.sources]
    if len(names) == 1:
        return names[0]
    stems = {re.sub(r"([_/])[_/]+", r"\1", _SEED_IN_A_NAME.sub("", name)).strip("_/-") for name in names}
    return (stems.pop() or arm.sources[0].folder.parent.name) if len(stems) == 1 else ", ".join(names)
