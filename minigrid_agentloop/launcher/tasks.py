"""A run's tasks, whoever made the files, and how far the held-out ones are unseen."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.compose import Config
from minigrid_agentloop.data.splits import Start, hashes_of
from minigrid_agentloop.data.task_files import (
    SPLITS,
    is_marked_unsplit,
    prepare_tasks,
    read_table,
    read_tasks,
    starts_by_level,
    task_file,
)
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.launcher.console import say
from minigrid_agentloop.storage.trained import inherited_layouts, read_layouts


def files_of(config: Config, split: str) -> list[Path]:
    given = config.get(f"data.{split}_files")
    if isinstance(given, str):
        given = [given]
    return [Path(path).expanduser() for path in given]


def check_own_task_files(config: Config) -> Iterator[str]:
    """Yield a finding for each file that the user has named."""
    for split in SPLITS:
        for path in _users_files(config, split):
            starts, others = read_tasks(path)
            if not starts and not others:
                raise ConfigError(f"{path} holds no task. Leave it out of data.{split}_files.")
            prompt = config.get("data.prompt_key")
            if prompt not in read_table(path).column_names and not config.get("data.custom_cls.path"):
                raise ConfigError(
                    f"{path} has no column `{prompt}`, which verl demands. The model never reads it for our tasks, so "
                    '[{"role": "user", "content": ""}] will do in each row.'
                )
            of_others = f", {others.total():,} of them for other agent loops" if others else ""
            yield f"{path} holds {len(starts) + others.total():,} tasks{of_others}"


def other_sources(config: Config, splits: Sequence[str] = ("train",)) -> list[str]:
    """The data sources of other agent loops' tasks. A file that is missing is left to the checks."""
    paths = [path for split in splits for path in _users_files(config, split) if path.exists()]
    return list(dict.fromkeys(source for path in paths for source in read_tasks(path)[1]))


def count_training_tasks(config: Config) -> int | None:
    """None if one of the user's files is missing, which is left to the checks."""
    users = _users_files(config, "train")
    if not all(path.exists() for path in users):
        return None
    ours = config.settings.rows.train * (len(files_of(config, "train")) - len(users))
    return ours + sum(len(starts) + others.total() for starts, others in map(read_tasks, users))


def _users_files(config: Config, split: str) -> list[Path]:
    ours = {task_file(config.out_dir, level, split) for level in config.settings.levels_for(split)}
    return [path for path in files_of(config, split) if path.resolve() not in ours]


async def provide_tasks(config: Config, url: str) -> tuple[dict[str, set[str]], list[str]]:
    """Return the hashes of what will be trained on, by level, and what has to be said beside the held-out scores."""
    inherited = inherited_layouts(config.get("actor_rollout_ref.model"))
    trained_before = set().union(*inherited.values())
    if config.get("trainer.resume_from_path"):  # a branch begins with its source's list
        trained_before.update(*read_layouts(config.out_dir).values())
    missions = config.settings.missions
    async with EnvServer(url, config.settings.env) as server:
        await prepare_tasks(server, config.settings, config.out_dir, say, inherited, trained_before)
        training = await starts_by_level(server, files_of(config, "train"), ask=bool(missions.held_out))
        held_out = await starts_by_level(server, files_of(config, "val"))
    for start in chain(*training.values()):
        if missions.is_held_out(start.mission):
            raise ConfigError(
                f"Seed {start.task.seed} of {start.task.level} is a training task, and its mission names a held-out "
                f"pair: {one_line(start.mission, 80)}. "
                "Make the file with `prepare` and this minigrid.missions.held_out."
            )
    trained_on = {level: hashes_of(starts) for level, starts in training.items()}
    trained_hashes = trained_before.union(*trained_on.values())
    trained_seeds = {(start.task.level, start.task.seed) for start in chain(*training.values())}  # need no hashes
    caveats = []
    for level, starts in held_out.items():
        seen = sum(bool(start.hashes & trained_hashes) or (level, start.task.seed) in trained_seeds for start in starts)
        if said := _caveat(level, starts, not is_marked_unsplit(config.out_dir, level), seen):
            caveats.append(said)
    return trained_on, caveats


def _caveat(level: str, held_out: Sequence[Start], is_split: bool, seen: int) -> str | None:
    """What has to be said beside a score on these tasks, of which `seen` were trained on."""
    trained = f"{seen} of {level}'s {len(held_out)} held-out tasks have the mission and grid of a training task."
    if is_split:
        return trained if seen else None
    cause = "it has too few layouts" if held_out[0].layout else "the server gives no layout_hash"
    label = f"{level} is not split, because {cause}, so its splits may share layouts."
    return f"{label} {trained}" if seen else label
