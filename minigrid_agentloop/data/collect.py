"""Filling a set of demonstrations, by play on training seeds or from a log."""

from pathlib import Path
from typing import Any

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.demos import DROPPED, DemoFilter, DemoSet
from minigrid_agentloop.data.logs import read_log
from minigrid_agentloop.data.splits import choose_starts
from minigrid_agentloop.data.workers import Draw, episodes_at_once, work_through
from minigrid_agentloop.episode.play import Rules, play
from minigrid_agentloop.episode.types import Episode, Policy, Task
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.policies.bot import ADVICE, LOST, BotPolicy, BotTeacher
from minigrid_agentloop.storage.run_folder import EPISODES


async def training_tasks(server: EnvServer, settings: Settings, out_dir: Path) -> list[Task]:
    """The seeds that `out_dir` has settled come first, so a set that an earlier release chose keeps its own."""
    settled = [episode.task for _, episode in read_log(out_dir / EPISODES)] if (out_dir / EPISODES).exists() else []
    if (out_dir / DROPPED).exists():
        settled += [Task(line["level"], line["seed"], line["split"]) for line in read_jsonl(out_dir / DROPPED)]
    tasks = []
    for level in settings.levels:
        count = settings.demos.episodes_of.get(level, settings.demos.episodes)
        own = dict.fromkeys(task for task in settled if task.level == level)
        if len(own) < count:
            starts = await choose_starts(server, level, "train", count, settings.missions)
            own |= dict.fromkeys(start.task for start in starts)
        tasks += list(own)[:count]
    return tasks


async def collect(
    demos: DemoSet, tasks: list[Task], server: EnvServer, policy: Policy, rules: Rules, settings: Settings
) -> None:
    async def play_once(task: Task, draw: int) -> Episode:
        if isinstance(policy, BotPolicy):
            teacher = BotTeacher(rules.prompt_format, settings.demos.noise, settings.seed)
            with server.environment(ADVICE) as env:
                return teacher.join_turns(await play(task, env, Draw(teacher, draw), rules))
        with server.environment() as env:
            return await play(task, env, Draw(policy, draw), rules)

    async def play_and_keep(task: Task) -> str | None:
        tries = [await play_once(task, draw) for draw in range(settings.demos.best_of)]
        # Else an outage would settle the seed with its worse tries, or as a failure.
        failed = [episode for episode in tries if episode.error not in (None, LOST)]
        demos.offer(failed or tries)
        return failed[0].error if failed else None

    missing = demos.missing(tasks)
    at_once = episodes_at_once(policy, settings.eval.concurrency)
    await work_through(missing, play_and_keep, at_once, len(tasks) - len(missing))


def best_in_log(path: Path, levels: list[str] | None, demo_filter: DemoFilter) -> dict[Task, int]:
    """For each task, the place in the log of its best episode. The episodes themselves are not held."""
    best: dict[Task, tuple[Any, ...]] = {}
    for place, (_, episode) in enumerate(read_log(path)):
        if levels is None or episode.task.level in levels:
            entry = (*demo_filter.merit(episode), -place)
            best[episode.task] = max(best.get(episode.task, entry), entry)
    if not best:
        raise ConfigError(f"{path} holds no episode{' of these levels' if levels else ''}.")
    return {task: -entry[-1] for task, entry in best.items()}
