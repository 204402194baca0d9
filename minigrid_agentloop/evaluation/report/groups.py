"""The training groups that the report shows with their tokens: some of each run, within a size."""

from itertools import zip_longest
from typing import Any

from minigrid_agentloop.evaluation.report.replays import embed
from minigrid_agentloop.evaluation.report.sources import Source
from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.storage.run_folder import GROUPS

MAX_BYTES = 6_000_000
MAX_OF_A_RUN = 6  # steps


def gather_groups(sources: list[Source]) -> list[dict[str, Any]]:
    """Each run's last group comes first, so that every run has one before any has two."""
    groups = []
    size = 0
    for one_of_each in zip_longest(*map(_spread_over, sources)):
        for group in filter(None, one_of_each):
            own = len(embed(group))
            if size + own <= MAX_BYTES:
                groups.append(group)
                size += own
    return sorted(groups, key=lambda group: (group["run"], group["step"], group.get("imitation", "")))


def _spread_over(source: Source) -> list[dict[str, Any]]:
    path = source.folder / GROUPS
    if not path.exists():
        return []
    steps = sorted({group["step"] for group in read_jsonl(path)})
    places = {round(number * (len(steps) - 1) / (MAX_OF_A_RUN - 1)) for number in range(MAX_OF_A_RUN)}
    wanted = [step for place, step in enumerate(steps) if place in places]
    found = [group for group in read_jsonl(path) if group["step"] in wanted]
    return [group | {"run": source.name, "seed": str(group["seed"])} for group in reversed(found)]
