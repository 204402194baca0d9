"""The held-out tasks that a player gets.

They are the same for everybody, except for what a player has been trained on all the same: through a task file of the
user's, on a level that is not split, or under a release that did not yet split by hash.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.splits import Start, TaskPool, count_seen, find_starts, hashes_of, states_in
from minigrid_agentloop.data.task_files import read_starts, task_file
from minigrid_agentloop.evaluation.setup import Player
from minigrid_agentloop.storage.run_folder import read_run
from minigrid_agentloop.storage.trained import predates_hash_split


@dataclass(frozen=True)
class HeldOut:
    starts: list[Start]
    is_split: bool
    seen: int | None  # the tasks whose layout was trained on, if that is known


async def held_out_tasks(
    server: EnvServer, settings: Settings, player: Player, level: str, by_hash: bool = True
) -> HeldOut:
    """Without `by_hash`, they are the tasks of an evaluation that an earlier release began."""
    count = settings.eval.episodes or settings.rows.val
    pool = TaskPool(server, level, settings.eval.split, settings.missions)
    is_split = await pool.can_be_split()
    by_level = player.trained_layouts()
    trained = set().union(*by_level.values())
    trained_here = by_level.get(level, set())

    # Old weights have seen most of what the hash holds out, so they get whatever they have not seen, as they used to.
    weights = player.run or player.adapter or player.model or ""
    is_old = not by_hash or (bool(trained_here) and predates_hash_split(weights))
    avoid = [trained] if is_split else []
    if is_old:
        avoid = [trained_here, states_in(trained_here)]

    async def validation(count: int) -> list[Start]:
        starts = await _validated_by(player.run, server, settings, level) if player.run else []
        if len(starts) < count:
            starts += await replace(pool, split="val").take(count, is_split and not is_old, avoid)
        return list(dict.fromkeys(starts))[:count]

    if not by_hash:
        starts = await pool.take(count, False, avoid)
    elif pool.split == "val":
        starts = await validation(count)
    else:
        if is_split and (is_old or player.run):  # its validation need not have followed the hash
            avoid = [trained | hashes_of(await validation(settings.rows.val)), *avoid]
        starts = await pool.take(count, is_split and not is_old, avoid)

    # The first release kept only states, which say nothing of the layouts that were seen.
    is_known = starts[0].layout and not (trained_here and trained_here == states_in(trained_here))
    return HeldOut(starts, is_split, count_seen(starts, trained) if is_known else None)


async def _validated_by(run: Path, server: EnvServer, settings: Settings, level: str) -> list[Start]:
    """The run's own validation tasks, unless these settings or this server make other tasks of them."""
    path = task_file(run, level, "val")
    config = read_run(run)
    if not config or not path.exists() or config["minigrid"]["missions"] != settings.missions.model_dump():
        return []
    stored = {start.task: start.state for start in read_starts(path) if start.task.level == level}
    starts = await find_starts(server, list(stored))
    return starts if all(stored[start.task] in (None, start.state) for start in starts) else []
