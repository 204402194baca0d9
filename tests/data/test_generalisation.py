"""Other levels, other missions and other sizes than those of training."""

import json
import os

import gymnasium
import pytest

from minigrid_agentloop import read_episodes
from minigrid_agentloop.data.task_files import read_starts, task_file
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.server.levels import register_levels, start_level
from tests.support.commands import command, evaluate
from tests.support.servers import ROOT

PAIRS = ["red box", "green key"]
SPLIT = ["minigrid.levels=GoToObj", f"minigrid.missions.held_out=[{','.join(PAIRS)}]"]


@pytest.fixture
def own_levels_are_forgotten():
    yield
    gymnasium.registry.pop("BabyAI-Mine-v0", None)
    register_levels(os.devnull)


def names_a_pair(mission):
    return any(mission.endswith(pair) for pair in PAIRS)


def missions_in(folder, split):
    starts = read_starts(task_file(folder, "GoToObj", split))
    return [start_level("GoToObj", start.task.seed).mission for start in starts]


@pytest.mark.slow
def test_no_training_task_names_a_held_out_pair_and_each_held_out_task_does(tmp_path, capsys):
    sizes = ["minigrid.rows.train=300", "minigrid.rows.val=20"]
    assert command("prepare", "minigrid.levels=GoToObj", *sizes, f"minigrid.out_dir={tmp_path}/plain") == 0
    assert any(map(names_a_pair, missions_in(tmp_path / "plain", "train")))
    assert command("prepare", *SPLIT, *sizes, f"minigrid.out_dir={tmp_path}") == 0
    training, held_out = missions_in(tmp_path, "train"), missions_in(tmp_path, "val")
    assert (len(training), len(held_out)) == (300, 20)
    assert not any(map(names_a_pair, training)) and all(map(names_a_pair, held_out))

    own = f"data.train_files=[{task_file(tmp_path / 'plain', 'GoToObj', 'train')}]"
    assert command("prepare", *SPLIT, *sizes, own, f"minigrid.out_dir={tmp_path}") == 2
    assert "its mission names a held-out pair" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.long
def test_demonstrations_keep_the_split_and_eval_plays_either_side(tmp_path, capsys):
    sizes = ["minigrid.demos.episodes=60", "minigrid.rows.val=8"]
    assert command("demos", *SPLIT, *sizes, f"minigrid.out_dir={tmp_path}/demos") == 0
    shown = [episode.mission for episode in read_episodes(tmp_path / "demos/episodes.jsonl")]
    assert len(shown) == 60 and not any(map(names_a_pair, shown))
    for side in ("seen", "unseen"):
        _, episodes = evaluate(
            tmp_path / side, *SPLIT, *sizes, "minigrid.eval.policy=bot", f"minigrid.missions.play={side}"
        )
        assert {names_a_pair(episode["mission"]) for episode in episodes} == {side == "unseen"}
    assert (
        command(
            "report", tmp_path / "seen", tmp_path / "unseen", "-o", tmp_path / "r.html", "--table", tmp_path / "t.md"
        )
        == 0
    )
    assert "missions without red box or green key | GoToObj, missions with red" in (tmp_path / "t.md").read_text()

    assert command("sft", f"minigrid.sft.demos={tmp_path}/demos", "minigrid.missions.held_out=[blue ball]") == 2
    assert "may name the blue ball" in capsys.readouterr().err
    evaluate(tmp_path / "seen", *SPLIT, *sizes, "minigrid.eval.policy=bot", status=2)
    assert "minigrid.missions.play was seen" in capsys.readouterr().err
    assert command("eval", *SPLIT, "minigrid.levels=GoToRedBall", "minigrid.eval.policy=bot") == 2
    assert "Hardly any missions of GoToRedBall name a held-out pair" in capsys.readouterr().err


@pytest.mark.slow
def test_only_val_levels_are_validated_on(tmp_path, capsys):
    levels = [
        "minigrid.levels=gotoobj",
        "minigrid.val_levels=[pickuploc]",
        "minigrid.rows.train=4",
        "minigrid.rows.val=4",
    ]
    assert command("prepare", *levels, f"minigrid.out_dir={tmp_path}") == 0
    files = [task_file(tmp_path, "GoToObj", "train"), task_file(tmp_path, "PickupLoc", "val")]
    assert sorted(tmp_path.rglob("*.parquet")) == files and capsys.readouterr().out.split() == [*map(str, files)]


@pytest.mark.slow
@pytest.mark.usefixtures("own_levels_are_forgotten")
def test_level_kwargs_and_a_levels_file_change_the_game_and_the_identity(tmp_path, capsys):
    (tmp_path / "levels.py").write_text((ROOT / "examples/levels.py").read_text().replace("GoToCrowded", "Mine"))
    shared = [f"minigrid.env.levels_file={tmp_path}/levels.py", "minigrid.levels=mine", "minigrid.eval.policy=bot"]
    shared += ["minigrid.eval.episodes=4", "+minigrid.env.level_kwargs.num_dists=1"]
    _, episodes = evaluate(tmp_path / "eval", *shared, "+minigrid.env.level_kwargs.room_size=4")
    assert all(episode["level"] == "Mine" and len(episode["turns"]) <= 5 for episode in episodes)
    assert json.dumps(episodes).count("3 ahead") == 0  # the room is two cells wide

    evaluate(tmp_path / "eval", *shared, "+minigrid.env.level_kwargs.room_size=5", status=2)
    assert "level_kwargs.room_size was 4" in capsys.readouterr().err
    (tmp_path / "levels.py").write_text((tmp_path / "levels.py").read_text().replace("20", "21"))
    evaluate(tmp_path / "eval", *shared, "+minigrid.env.level_kwargs.room_size=4", status=2)
    assert "minigrid.env.levels_file was" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"room_sise": 5}, "unexpected keyword argument 'room_sise'"),
        ({"room_size": 1}, "cannot be built"),
        ({"room_size": "big"}, "cannot be built"),
        ({"room_size": 10**6}, "numbers up to 64"),
        ({"room_size": 64}, "4,096 cells"),
        ({"render_mode": "human"}, "cannot set render_mode"),
        ([1], "must map names"),
    ],
)
def test_level_kwargs_that_cannot_work_are_refused(kwargs, cause):
    with pytest.raises(ConfigError, match=cause):
        start_level("GoTo", 0, kwargs=kwargs)
