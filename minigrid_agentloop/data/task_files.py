"""The tasks that verl reads: a parquet file for each level and split. A file that the user has edited is never lost."""

import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.json import read_json
from pydantic import BaseModel, Field, ValidationError

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.splits import Start, TaskPool, find_starts, first_start, hashes_of
from minigrid_agentloop.episode.types import Task
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.files import replacing

FORMAT_VERSION = 1
SPLITS = ("train", "val")
LOOP = "minigrid"  # the name under which verl knows our agent loop
_ABOUT = b"minigrid_agentloop"


def task_file(out_dir: Path, level: str, split: str) -> Path:
    return out_dir / "rows" / quote(level, safe="") / f"{split}.parquet"


async def prepare_tasks(
    server: EnvServer,
    settings: Settings,
    out_dir: Path,
    say: Callable[[str], None],
    inherited: Mapping[str, set[str]],
    trained_on: Collection[str],
) -> None:
    """Write the files of each level that are missing, damaged, or made from other settings or by another server.

    New validation tasks avoid `trained_on`. Of those hashes, only the ones `inherited` with the starting model make a
    file stale, since a branch's grow as it trains. Files from a release that split otherwise are kept.
    """
    rows = settings.rows
    missions = settings.missions
    for level in settings.all_levels:
        first = await first_start(server, level)
        seen = inherited.get(level, set())
        source = {"format_version": FORMAT_VERSION, "level": level, "first_layout": first.state}
        source |= rows.model_dump() | {"avoided": zlib.crc32(" ".join(sorted(seen)).encode())}
        if missions.held_out:
            source["missions"] = missions.model_dump()
        for split in SPLITS:
            if level not in settings.levels_for(split):
                continue
            path = task_file(out_dir, level, split)
            if _was_edited(path, split):
                say(f"{path} was edited, and is used as it is. Delete it to have it made anew.")
            elif _about(path).get("source") != source:
                pool = TaskPool(server, level, split, missions)
                is_split = await pool.can_be_split()
                avoid = [trained_on] if is_split and split == "val" else []
                _write(path, await pool.take(getattr(rows, split), is_split, avoid), source, is_split)


def is_marked_unsplit(out_dir: Path, level: str) -> bool:
    """Whether a run's validation tasks are of a level that could not be split."""
    return _about(task_file(out_dir, level, "val")).get("is_split") is False


def is_our_task(row: Mapping[str, Any]) -> bool:
    """A row in an older file names no agent loop."""
    if row.get("agent_name"):
        return row["agent_name"] == LOOP
    return isinstance(row.get("extra_info"), dict) and None not in map(row["extra_info"].get, ("level", "seed"))


class _Info(BaseModel):
    """A row's `extra_info`. pandas turns a column of seeds into floats as soon as one row has none."""

    level: Annotated[str, Field(min_length=1)]
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    split: Literal["train", "val", "test"]
    layout: str | None = None
    layout_hash: str | None = None


def start_in(extra_info: Any) -> Start:
    """The level has its one name, however the row spells it."""
    from minigrid_agentloop.data.levels import logged_level_name  # imports the environments

    info = _Info.model_validate(extra_info)
    task = Task(logged_level_name(info.level.strip()), info.seed, info.split)
    return Start(task, info.layout or None, info.layout_hash or None)


def read_tasks(path: str | Path) -> tuple[list[Start], Counter[str]]:
    """Return our tasks, and the number of other agent loops' tasks by their data source."""
    starts = []
    others = Counter[str]()
    table = read_table(Path(path).expanduser())
    columns = {"agent_name", "data_source", "extra_info", "reward_model"} & {*table.column_names}
    for number, row in enumerate(table.select(columns).to_pylist(), start=1):
        if not is_our_task(row) and row.get("data_source") and (row.get("agent_name") or row.get("reward_model")):
            others[row["data_source"]] += 1
            continue
        try:
            starts.append(start_in(row.get("extra_info")))
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(["extra_info", *map(str, first["loc"])])
            found = "is missing" if first["type"] == "missing" else f"is {one_line(repr(first['input']), 40)}"
            raise ConfigError(
                f"{path}, row {number}, is not a task: {field} {found}. `extra_info` must hold a level, a whole seed "
                "from 0 up and a split (train, val or test), as in the files of `minigrid-agentloop prepare`. Another "
                "agent loop's tasks need a `data_source`, and an `agent_name` or a `reward_model`."
            ) from None
    return starts, others


def read_starts(path: str | Path) -> list[Start]:
    return read_tasks(path)[0]


def read_table(path: Path) -> pa.Table:
    """In the forms that verl reads."""
    if path.suffix not in (".parquet", ".jsonl", ".json"):
        raise ConfigError(f"verl cannot read {path}. Save the tasks as .parquet or .jsonl.")
    try:
        if path.suffix == ".parquet":
            table = pq.read_table(path)
        elif path.read_bytes().lstrip().startswith(b"["):
            table = pa.Table.from_struct_array(pa.array(json.loads(path.read_bytes())))
        else:
            table = read_json(path)
    except FileNotFoundError:
        raise ConfigError(f"There is no file {path}. Check data.train_files and data.val_files.") from None
    except (OSError, ValueError, TypeError) as error:
        form = "a parquet file" if path.suffix == ".parquet" else "UTF-8 text with a JSON object on each line"
        raise ConfigError(f"{path} is not a file of tasks ({one_line(error, 120)}). It must be {form}.") from None
    return table


async def starts_by_level(server: EnvServer, paths: Iterable[str | Path], ask: bool = False) -> dict[str, list[Start]]:
    """The hashes are asked of the server, unless the file is just as we wrote it. With `ask`, they always are."""
    levels = defaultdict(list)
    for path in paths:
        starts = read_starts(path)
        if ask or _about(Path(path)).get("digest") != _digest(starts):
            starts = await _ask_for(server, starts, path)
        for start in starts:
            levels[start.task.level].append(start)
    return levels


async def _ask_for(server: EnvServer, listed: list[Start], path: str | Path) -> list[Start]:
    starts = await find_starts(server, [start.task for start in listed])
    unplayable = {start.task.level for start in listed} - {start.task.level for start in starts}
    if unplayable:
        raise ConfigError(
            f"The server refuses every task of {one_line(min(unplayable), 60)!r} in {path}. Check the level's name."
        )
    return starts


def training_layouts(out_dir: Path) -> dict[str, set[str]]:
    """For a run of the first release, which kept no list of its own."""
    files = [read_starts(path) for path in out_dir.glob("rows/*/train.parquet")]
    return {starts[0].task.level: hashes_of(starts) for starts in files if starts}


def _was_edited(path: Path, split: str) -> bool:
    """pandas drops our metadata when it saves a file, and pyarrow keeps it."""
    try:
        rows = pq.read_metadata(path).num_rows
    except (OSError, ValueError):
        return False  # missing or torn
    about = _about(path)
    if "digest" in about:
        return about["digest"] != _digest(read_starts(path))
    return about.get("source", {}).get(split) != rows


def _digest(starts: list[Start]) -> int:
    return zlib.crc32(json.dumps([(each.task.level, each.task.seed, each.task.split) for each in starts]).encode())


def _about(path: Path) -> dict[str, Any]:
    try:
        return json.loads((pq.read_schema(path).metadata or {}).get(_ABOUT, "{}"))
    except (OSError, ValueError):
        return {}


def _write(path: Path, starts: list[Start], source: dict[str, Any], is_split: bool) -> None:
    frame = pd.DataFrame(
        {
            "data_source": start.task.level,  # names the validation metrics
            # verl demands a prompt. The real one is built from the server's first observation.
            "prompt": [{"role": "user", "content": start.task.level}],
            "agent_name": LOOP,
            "reward_model": {"style": "rule", "ground_truth": None},  # beside other data, verl reads it in each row
            "extra_info": {
                "index": index,
                "level": start.task.level,
                "seed": start.task.seed,
                "split": start.task.split,
                "layout": start.state or "",
                "layout_hash": start.layout or "",
            },
        }
        for index, start in enumerate(starts)
    )
    about = json.dumps({"source": source, "digest": _digest(starts), "is_split": is_split})
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata({_ABOUT: about})
    with replacing(path) as scratch:
        pq.write_table(table, scratch)
