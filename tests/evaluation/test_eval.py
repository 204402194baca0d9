import subprocess
import sys

import pytest
from PIL import Image

from minigrid_agentloop.cli import eval as eval_command
from tests.support.commands import command, evaluate
from tests.support.servers import other_server
from tests.support.tasks import first_seeds

BOT, RANDOM = "minigrid.eval.policy=bot", "minigrid.eval.policy=random"


@pytest.fixture
def at(server_url, monkeypatch):
    """The override for the shared server. Reports are left out, for speed; test_report.py covers them."""
    monkeypatch.setattr(eval_command, "leave_report", lambda _: None)
    return f"minigrid.env.url={server_url}"


@pytest.mark.parametrize("wording", ["minigrid.prompt.format=action", "minigrid.prompt.format=thought"])
@pytest.mark.slow
def test_the_bot_and_its_summary(tmp_path, at, capsys, wording):
    levels, episodes = evaluate(tmp_path, at, BOT, wording, "minigrid.levels=balrog", "minigrid.eval.episodes=4")
    expected = {(name, seed) for name in levels for seed in first_seeds(name, "val", 4)}
    assert len(levels) == 5 and {(each["level"], each["seed"]) for each in episodes} == expected
    for level in levels.values():
        assert [level[key] for key in ("episodes", "successes", "errors", "success_rate")] == [4, 4, 0, 1]
        assert level["ci95"] == pytest.approx([0.510, 1], abs=1e-3) and level["steps"] == level["bot_steps"]
    assert "51.0% to 100.0%" in capsys.readouterr().out


def test_the_test_split_has_seeds_and_a_folder_of_its_own(tmp_path, at, capsys):
    shared = [at, BOT, "minigrid.levels=PutNext", "minigrid.eval.episodes=3"]
    levels, episodes = evaluate(tmp_path, *shared, "minigrid.eval.split=test")
    expected = {("test", seed) for seed in first_seeds("PutNext", "test", 3)}
    assert {(each["split"], each["seed"]) for each in episodes} == expected
    assert levels["PutNext"]["successes"] == 3 and all(" next to " in each["mission"] for each in episodes)
    assert command("eval", *shared, f"minigrid.out_dir={tmp_path}") == 2
    assert "minigrid.eval.split was" in capsys.readouterr().err


def test_a_level_that_the_bot_cannot_play(tmp_path, at, capsys):
    assert command("eval", at, BOT, "minigrid.levels=Playground", f"minigrid.out_dir={tmp_path}") == 2
    assert "Error: The bot cannot play Playground: it has no mission" in capsys.readouterr().err


def test_the_bot_plays_classic_levels_and_a_shared_name_is_spelled_out(tmp_path, at, capsys):
    names = "[DoorKey-8x8,GoToDoor-5x5,MemoryS7,KeyCorridorS3R1,MiniGrid-Unlock]"
    levels, _ = evaluate(tmp_path, at, BOT, f"minigrid.levels={names}", "minigrid.eval.episodes=2")
    assert [level["successes"] for level in levels.values()] == [2] * 5
    said = capsys.readouterr().out
    assert "KeyCorridorS3R1 means BabyAI-KeyCorridorS3R1-v0." in said and said.count(" means ") == 1


@pytest.mark.slow
def test_an_interrupted_evaluation_plays_only_what_is_missing(tmp_path, at, capsys):
    overrides = (
        at,
        RANDOM,
        "minigrid.levels=GoToLocalS5N2",
        "minigrid.eval.episodes=12",
        "minigrid.episode.max_turns=20",
    )
    whole_summary, whole = evaluate(tmp_path, *overrides)
    log = tmp_path / "episodes.jsonl"
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join(lines[:5]) + lines[5][:40])
    summary, resumed = evaluate(tmp_path, *overrides)
    assert "7 of 12 episodes to play" in capsys.readouterr().out
    assert resumed[:5] == whole[:5] and summary == whole_summary
    assert sorted(resumed, key=lambda e: e["seed"]) == sorted(whole, key=lambda e: e["seed"])
    assert summary["GoToLocalS5N2"]["steps"] > summary["GoToLocalS5N2"]["bot_steps"]

    assert command("eval", f"minigrid.out_dir={tmp_path}", *overrides, "minigrid.episode.max_turns=21") == 2
    assert "max_turns was 20, and is now 21" in capsys.readouterr().err


def test_a_key_given_as_its_variables_name_is_refused_and_stored_nowhere(tmp_path, capsys):
    endpoint = "minigrid.eval={policy:openai,model:m,base_url:'localhost:1',api_key_env:sk-sesame}"
    assert command("eval", endpoint, f"minigrid.out_dir={tmp_path}") == 2
    assert "sesame" not in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_it_asks_who_plays(tmp_path, capsys):
    assert command("eval", f"minigrid.out_dir={tmp_path}") == 2
    assert "minigrid.eval.model=" in capsys.readouterr().err


@pytest.mark.slow
def test_another_server_has_no_bot(tmp_path, capsys):
    with other_server("grid") as server:
        where = [f"minigrid.env.url={server.url}", f"minigrid.out_dir={tmp_path}", "minigrid.eval.episodes=1"]
        assert command("eval", BOT, *where) == 2
    assert "has no bot" in capsys.readouterr().err


@pytest.mark.slow
def test_eval_and_report_need_neither_torch_nor_verl(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(dict.fromkeys(['torch', 'verl', 'transformers', 'ray', 'peft']))"
    )
    arguments = ["eval", BOT, "minigrid.eval.episodes=2"]
    env = {"PYTHONPATH": str(tmp_path), "HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-m", "minigrid_agentloop", *arguments], cwd=tmp_path, env=env, check=True)
    assert "100%" in (tmp_path / "runs/eval_bot_GoToRedBall_seed0/report.html").read_text()


@pytest.mark.slow
def test_a_person_plays_and_sees_what_the_model_would(tmp_path, at, capsys, monkeypatch):
    typed = iter(["w", "fly", "Go forward!", "d", "w", "w"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    monkeypatch.setenv("COLUMNS", "200")
    assert command("play", at, "minigrid.levels=Empty-5x5", f"minigrid.play.gif={tmp_path}/a game.gif") == 0
    screen = capsys.readouterr().out
    for expected in ("You are in a grid world.", "##>>. . ##", "green goal 2 ahead, 2 right", "so nothing happened"):
        assert expected in screen
    assert "success after 6 turns" in screen
    assert Image.open(tmp_path / "a game.gif").n_frames == 7


def test_a_logged_episode_is_stepped_through_as_plain_text(tmp_path, at, capsys):
    evaluate(tmp_path, at, BOT, "minigrid.levels=GoToObj", "minigrid.eval.episodes=2")
    log = tmp_path / "episodes.jsonl"
    log.write_text(log.read_text().replace('"reply":"', '"reply":"[red]\\u001b[2J'))
    capsys.readouterr()
    (seed,) = first_seeds("GoToObj", "val", 1)
    assert command("play", at, f"minigrid.play.log={tmp_path}", f"minigrid.play.seed={seed}") == 0
    screen = capsys.readouterr().out
    assert f"seed {seed}" in screen and "################" in screen and "success after" in screen
    assert "> [red] [2J" in screen and "\x1b" not in screen
