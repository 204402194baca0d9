"""The episodes that an evaluation was last asked for. Its log may hold more, from a larger request that was stopped.

Those must not count: short successes end first, so they are no fair sample.
"""

import json
from collections import defaultdict
from pathlib import Path

from pydantic import BaseModel, PositiveInt, ValidationError

from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.logs import read_log
from minigrid_agentloop.episode.types import FIRST_SEED, Task
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import write_text
from minigrid_agentloop.storage.run_folder import EPISODES, SUMMARY

PLAN = "plan.json"


class Plan(BaseModel):
    episodes: PositiveInt  # in all
    samples: PositiveInt  # of each task
    seeds: dict[str, set[int]]  # by level

    def includes(self, task: Task, sample: int) -> bool:
        return sample < self.samples and task.seed in self.seeds.get(task.level, ())


def write_plan(out_dir: Path, tasks: list[Task], samples: int) -> None:
    (out_dir / SUMMARY).unlink(missing_ok=True)  # it would pass for the result if this request were stopped
    seeds = defaultdict(list)
    for task in tasks:
        seeds[task.level].append(task.seed)
    plan = {"format_version": 1, "episodes": len(tasks) * samples, "samples": samples, "seeds": seeds}
    write_text(out_dir / PLAN, json.dumps(plan) + "\n")


def read_plan(out_dir: Path, settings: Settings) -> Plan:
    if not (out_dir / PLAN).exists():
        return _plan_of_an_older_release(out_dir, settings)
    try:
        return Plan.model_validate_json((out_dir / PLAN).read_bytes())
    except ValidationError:
        raise ConfigError(f"{out_dir / PLAN} is damaged. The evaluation's command writes it again.") from None


def _plan_of_an_older_release(out_dir: Path, settings: Settings) -> Plan:
    """It asked for each level's lowest usable seeds. If it was stopped, only the very lowest are sure to be those."""
    count = settings.eval.episodes or settings.rows.val
    has_ended = (out_dir / SUMMARY).exists()
    logged = defaultdict(set)
    for _, episode in read_log(out_dir / EPISODES) if (out_dir / EPISODES).exists() else ():
        if has_ended or episode.task.seed < FIRST_SEED[settings.eval.split] + count:
            logged[episode.task.level].add(episode.task.seed)
    return Plan(
        episodes=len(settings.levels) * count * settings.eval.samples,
        samples=settings.eval.samples,
        seeds={level: set(sorted(logged[level])[:count]) for level in settings.levels},
    )
