"""Runs that differ only in their training seed, which together are one arm of a comparison."""

import re
from dataclasses import dataclass

from minigrid_agentloop.evaluation.report.sources import Source
from minigrid_agentloop.storage.identity import Identity, method_of, seed_of

_SEED_IN_A_NAME = re.compile(r"(?<![^\W_])seed-?\d+")


@dataclass
class Arm:
    method: Identity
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
        method = method_of(source.run)
        seed = seed_of(source.run)
        arm = next((each for each in arms if each.method == method and seed not in each.by_seed), None)
        if arm:
            arm.by_seed[seed] = source
        else:
            arms.append(Arm(method, {seed: source}))
    for arm in arms:
        arm.name = _without_seeds(arm)
    names = [arm.name for arm in arms]
    for arm in (each for each in arms if names.count(each.name) > 1):
        arm.name = ", ".join(source.name for source in arm.sources)
    return arms


def _without_seeds(arm: Arm) -> str:
    if len(arm.sources) == 1:
        return arm.sources[0].name
    names = [source.run.get("player", {}).get("name", source.name) for source in arm.sources]
    stems = set()
    for name in names:
        stem = re.sub(r"([_/])[_/]+", r"\1", _SEED_IN_A_NAME.sub("", name))
        stems.add(re.sub(r"[_/-]+,", ",", stem).strip("_/-, "))
    return (stems.pop() or arm.sources[0].folder.parent.name) if len(stems) == 1 else ", ".join(names)
