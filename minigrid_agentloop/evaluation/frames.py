"""A run's logs for a user's program: as episodes, or as pandas frames."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from minigrid_agentloop.data.logs import read_log
from minigrid_agentloop.episode.record import read_records
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.storage.run_folder import EPISODES, METRICS

_FIRST_COLUMNS = ["step", "phase", "group", "rollout", "level", "seed", "success", "reward", "stop_reason", "error"]


def read_episodes(path: str | PathLike[str]) -> Iterator[Episode]:
    """Yield the episodes of an `episodes.jsonl`, or of the one in a folder, one at a time."""
    return (episode for _, episode in read_records(_find(path, EPISODES)))


def load_episodes(path: str | PathLike[str]) -> pd.DataFrame:
    """Read an `episodes.jsonl`, or the one in a folder, into a frame with a row for each episode.

    The columns are the log's fields, with `num_turns`, `num_moves` and a `reward/<part>` for each part of the reward.
    `step`, `phase` and `group` together name the episodes that GRPO compared. Outside a training run, `step` is
    missing, `phase` is the task's split, and each episode is a group of its own. An error's reward is NaN.

    >>> episodes = load_episodes("runs/cpu_tiny_GoToObj_seed0")
    >>> episodes[episodes.phase == "val"].groupby("step").success.mean()

    The whole log is held in memory. `read_episodes` yields one episode at a time.
    """
    rows: list[dict[str, Any]] = []
    for record, episode in read_log(_find(path, EPISODES)):
        row = {"step": None, "phase": episode.task.split, "rollout": 0, **record}
        row.setdefault("group", _group_after(rows[-1], row) if rows else 0)
        row |= {"num_turns": len(episode.turns), "num_moves": len(episode.moves)}
        row |= {f"reward/{name}": value for name, value in row.pop("reward_parts").items()}
        rows.append(row)
    columns = dict.fromkeys([*_FIRST_COLUMNS, *(name for row in rows for name in row)])
    return pd.DataFrame(rows, columns=list(columns)).astype({"step": "Int64", "reward": float})


def load_metrics(path: str | PathLike[str]) -> pd.DataFrame:
    """Read a `metrics.jsonl`, or the one in a folder, into a frame with a row for each step.

    There is a column `step`, and one for each metric. A metric is NaN at the steps that did not log it.

    >>> load_metrics("runs/cpu_tiny_GoToObj_seed0").plot(x="step", y="train/success")
    """
    file = _find(path, METRICS)
    lines = list(read_jsonl(file))
    if any("step" not in line or "turns" in line for line in lines):
        raise ConfigError(f"{file} is not a log of metrics. Give a {METRICS}, or the folder of one.")
    return pd.DataFrame(lines) if lines else pd.DataFrame(columns=["step"])


def _group_after(previous: dict[str, Any], row: dict[str, Any]) -> int:
    """For a log that does not number its groups. A group's episodes stand together, in the order of their rollouts."""
    if (row["step"], row["phase"]) != (previous["step"], previous["phase"]):
        return 0
    same_task = (row["level"], row["seed"]) == (previous["level"], previous["seed"])
    return previous["group"] if same_task and row["rollout"] > previous["rollout"] else previous["group"] + 1


def _find(path: str | PathLike[str], name: str) -> Path:
    given = Path(path).expanduser()
    file = given / name if given.is_dir() else given
    if not file.is_file():
        raise ConfigError(f"There is no {file}. Give a {name}, or the folder of one.")
    return file
