import json
import subprocess
import sys

import pandas as pd
import pyarrow.parquet as pq
import pytest

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.compose import load_config
from minigrid_agentloop.data import splits
from minigrid_agentloop.data.task_files import SPLITS, read_starts, task_file
from minigrid_agentloop.episode.types import Task
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.launcher.tasks import check_own_task_files, provide_tasks
from tests.support.playing import make_settings
from tests.support.servers import ROOT
from tests.support.tasks import first_seeds


def seeds(folder, level, split):
    return [info["seed"] for info in pd.read_parquet(task_file(folder, level, split))["extra_info"]]


async def prepare(url, folder, level, train, val, *more):
    """Return the warnings."""
    config = resolve(["recipe=l40s"]).with_values(
        {
            "minigrid.levels": [level],
            "minigrid.rows.train": train,
            "minigrid.rows.val": val,
            "minigrid.out_dir": str(folder),
        }
        | {f"data.{split}_files": [str(task_file(folder, level, split))] for split in SPLITS}
    )
    return (await provide_tasks(config.with_values(dict(more)), url))[1]


@pytest.mark.slow
def test_the_script_writes_a_file_for_each_level_and_split(tmp_path):
    arguments = ["minigrid.levels=[gotolocal,BabyAI-PickupLoc-v0]", "minigrid.rows={train:9,val:3}"]
    script = ROOT / "data_prep/prepare_minigrid.py"
    subprocess.run([sys.executable, script, *arguments, f"minigrid.out_dir={tmp_path}"], check=True)
    for level in ("GoToLocal", "PickupLoc"):
        assert seeds(tmp_path, level, "train") == first_seeds(level, "train", 9)
        assert seeds(tmp_path, level, "val") == first_seeds(level, "val", 3)
        assert set(pd.read_parquet(task_file(tmp_path, level, "val"))["data_source"]) == {level}


@pytest.mark.slow
async def test_tasks_are_deterministic_and_only_stale_ones_are_rewritten(server_url, tmp_path):
    train, val = (task_file(tmp_path / "a", "GoToObj", split) for split in SPLITS)
    for folder in ("a", "b"):
        await prepare(server_url, tmp_path / folder, "GoToObj", 5, 2)
    assert train.read_bytes() == task_file(tmp_path / "b", "GoToObj", "train").read_bytes()
    written = train.stat().st_mtime_ns
    await prepare(server_url, tmp_path / "a", "GoToObj", 5, 2)
    assert train.stat().st_mtime_ns == written
    await prepare(server_url, tmp_path / "a", "GoToObj", 5, 4)
    assert len(pd.read_parquet(val)) == 4
    train.write_bytes(train.read_bytes()[:100])
    await prepare(server_url, tmp_path / "a", "GoToObj", 5, 4)
    assert len(pd.read_parquet(train)) == 5


@pytest.mark.parametrize("tool", ["pandas", "pyarrow"])
@pytest.mark.slow
async def test_an_edited_file_is_used_and_never_written_over(server_url, tmp_path, capsys, tool):
    await prepare(server_url, tmp_path, "GoToLocal", 6, 2)
    path = task_file(tmp_path, "GoToLocal", "train")
    pd.read_parquet(path)[::2].to_parquet(path) if tool == "pandas" else pq.write_table(pq.read_table(path)[::2], path)
    await prepare(server_url, tmp_path, "GoToLocal", 6, 3)
    assert seeds(tmp_path, "GoToLocal", "train") == first_seeds("GoToLocal", "train", 6)[::2]
    assert "was edited" in capsys.readouterr().out


@pytest.mark.parametrize(("level", "kind"), [("GoToLocal", int), ("BabyAI-GoToLocal-v0", int), ("GoToLocal", float)])
async def test_the_users_own_tasks_get_the_same_check(server_url, tmp_path, level, kind):
    chosen = [5, first_seeds("GoToLocal", "val", 2)[1]]
    own = [{"level": level, "seed": kind(seed), "split": "train", "layout_hash": "made up"} for seed in chosen]
    pd.DataFrame({"extra_info": own}).to_parquet(tmp_path / "own.parquet")
    (warning,) = await prepare(server_url, tmp_path, "GoToLocal", 4, 3, ("data.train_files", f"{tmp_path}/own.parquet"))
    assert "1 of GoToLocal's 3 held-out tasks" in warning


async def test_a_seed_that_cannot_be_built_is_passed_over(server_url, monkeypatch):
    monkeypatch.setitem(splits.FIRST_SEED, "train", 1740)
    async with EnvServer(server_url, make_settings().env) as server:
        starts = await splits.TaskPool(server, "SynthS5R2", "train").take(2, by_hash=False)
    assert [start.task.seed for start in starts] == [1740, 1742]


def own_row(**changes):
    return {"prompt": [], "extra_info": {"level": "GoToObj", "seed": 7, "split": "train"} | changes}


@pytest.mark.parametrize("text", [json.dumps, lambda row: json.dumps([row], indent=2)], ids=["lines", "array"])
@pytest.mark.parametrize("changes", [{"level": " babyai-gotoobj-v0"}, {"seed": 7.0}, {"seed": "7"}])
def test_a_task_is_the_same_however_it_is_spelt(tmp_path, text, changes):
    (tmp_path / "own.json").write_text(text(own_row(**changes)))
    (start,) = read_starts(tmp_path / "own.json")
    assert start.task == Task("GoToObj", 7, "train") and type(start.task.seed) is int


@pytest.mark.parametrize(
    ("name", "row", "complaint"),
    [
        ("own.jsonl", own_row(seed=5.5), "row 1, is not a task: extra_info.seed is 5.5"),
        ("own.jsonl", own_row(seed=-1), "extra_info.seed is -1"),
        ("own.jsonl", own_row(split="validation"), "extra_info.split is 'validation'"),
        ("own.jsonl", {"level": "GoToObj", "seed": 7}, "extra_info is None"),
        ("own.jsonl", {"extra_info": own_row()["extra_info"]}, "no column `prompt`"),
        ("own.csv", own_row(), "Save the tasks as .parquet"),
        ("own.parquet", own_row(), "must be a parquet file"),
    ],
)
def test_a_file_that_verl_would_misread_is_refused(tmp_path, name, row, complaint):
    (tmp_path / name).write_text(json.dumps(row))
    config = load_config(["recipe=l40s"]).with_values(
        {"data.train_files": [str(tmp_path / name)], "data.val_files": [], "minigrid.out_dir": str(tmp_path)}
    )
    with pytest.raises(ConfigError, match=complaint):
        list(check_own_task_files(config))


async def test_a_level_that_the_server_lacks_is_refused(server_url, tmp_path):
    (tmp_path / "own.jsonl").write_text(json.dumps(own_row(level="GoToOjb")))
    with pytest.raises(ConfigError, match="refuses every task of 'GoToOjb'"):
        await prepare(server_url, tmp_path, "GoToObj", 1, 1, ("data.train_files", f"{tmp_path}/own.jsonl"))
