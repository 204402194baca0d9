"""Nothing that a user wrote is lost or silently ignored, and no mishap ends in a traceback."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from minigrid_agentloop import read_episodes
from minigrid_agentloop.client import probe
from minigrid_agentloop.config.compose import CONFIG_DIR, load_config
from minigrid_agentloop.config.mistakes import SECTIONS
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.launcher.resolve import resolve
from tests.support.commands import command
from tests.support.servers import ROOT, free_port

RELEASE = ROOT / "tests/stored/release-0.1"
HEADER, BODY = "# @package _global_\n", "minigrid:\n  levels: PickupLoc\n"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["config.yaml", "summary.json"])
def test_a_file_of_the_users_is_not_written_over(name, server_url, capsys):
    Path(name).write_text("mine: 1")
    assert command("eval", "minigrid.eval.policy=bot", f"minigrid.env.url={server_url}", "minigrid.out_dir=.") == 2
    assert Path(name).read_text() == "mine: 1" and name in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (BODY, "@package _global_"),
        (f"---\n{HEADER}{BODY}", "@package _global_"),
        (HEADER + BODY.replace("  ", "\t"), r"mine\.yaml.*line 3"),
        (f"{HEADER}levels: PickupLoc", "Did you mean minigrid.levels"),
    ],
)
@pytest.mark.slow
def test_an_experiment_that_would_change_nothing_is_refused(tmp_path, text, complaint):
    configs = shutil.copytree(CONFIG_DIR, tmp_path / "configs")
    (configs / "experiment/mine.yaml").write_text(text)
    with pytest.raises(ConfigError, match=complaint):
        load_config(["recipe=l40s", "experiment=mine"], configs)


def test_a_new_key_that_something_reads_is_taken():
    assert load_config(["recipe=l40s"]).resolved().keys() == SECTIONS
    config = load_config(["recipe=l40s", "+seed=3", "minigrid.seed=${seed}", "+minigrid.env.reset_args.seed=1"])
    assert config.settings.seed == 3


def test_a_placeholder_that_is_not_filled_in_is_pointed_out(capsys):
    Path("say.txt").write_text('Do {mission}. Reply as {"action": "drop"}. {reply_format}')
    resolve(["recipe=l40s", "minigrid.prompt.instructions_file=say.txt"])
    (warning,) = capsys.readouterr().err.splitlines()
    assert "{mission}" in warning


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda log: log.rstrip() + b",", "line 4, is not JSON"),
        (lambda log: log.rstrip()[:-1] + b",}", "line 4, is not JSON"),
        (lambda log: log.replace(b"Facing", b"Fa\xe7ing"), "not UTF-8"),
        (lambda log: log.replace(b'"reward":', b'"reward":NaN,"was":', 1), "line 1, is not JSON"),
        (lambda log: log.replace(b'"reward":', b'"reward":null,"was":', 1), "neither a reward nor an error"),
        (lambda log: log.replace(b'"seed":', b'"seed":"seven","was":', 1), "line 1, is not an episode. seed"),
    ],
)
def test_a_damaged_log_is_named_with_its_line(edit, complaint):
    Path("log").write_bytes(edit((RELEASE / "eval-random/episodes.jsonl").read_bytes()))
    with pytest.raises(ConfigError, match=complaint):
        list(read_episodes("log"))


def test_a_line_that_is_cut_anywhere_does_no_harm():
    first, second, *_ = (RELEASE / "eval-random/episodes.jsonl").read_text().splitlines(keepends=True)
    for length in range(len(second) - 1):
        Path("log").write_text(first + second[:length])
        assert len(list(read_episodes("log"))) == 1


def test_a_level_has_one_name_however_the_log_spells_it():
    log = (RELEASE / "demos/episodes.jsonl").read_text()
    Path("log").write_text(log.replace('"GoToObjS4"', '"gotoobjs4"', 2))
    assert command("demos", "minigrid.demos.source=log", "minigrid.levels=GoToObjS4", "minigrid.out_dir=kept") == 0
    assert json.loads(Path("kept/demos.json").read_text())["levels"]["GoToObjS4"]["kept"] == log.count("\n")


@pytest.mark.slow
def test_a_report_passes_over_an_export_and_does_not_rank_an_unfinished_evaluation(capsys):
    stopped = shutil.copytree(RELEASE / "eval-random", Path("stopped")) / "episodes.jsonl"
    stopped.write_text(stopped.read_text().partition("\n")[0] + "\n")
    assert command("report", "stopped", RELEASE / "merged") == 0
    page = Path("report.html").read_text()
    assert "has stopped: 1 of 4" in page and "Leaderboard" not in page and "Passed over" in capsys.readouterr().out
    assert command("report", "stopped", "--output", "stopped/config.yaml/report.html") == 1
    assert "config.yaml" in capsys.readouterr().err
    Path("report.html").write_text("mine")
    assert command("report", "stopped", RELEASE / "sft") == 2 and Path("report.html").read_text() == "mine"


@pytest.mark.slow
def test_output_that_nobody_reads_ends_quietly():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-m", "minigrid_agentloop", "train", "--dry-run", "recipe=l40s"], **pipes
    ) as run:
        run.stdout.close()
        assert (run.stderr.read(), run.wait()) == (b"", 141)


@pytest.mark.parametrize(
    ("override", "complaint"),
    [("data.train_files=gone.parquet", "no file gone.parquet"), ("minigrid.env.url=localhost:{}", "Cannot connect")],
)
@pytest.mark.slow
def test_doctor_names_a_missing_file_and_a_server_that_is_not_there(override, complaint, monkeypatch, capsys):
    monkeypatch.setattr(probe, "_SECONDS_TO_LISTEN", 0.2)
    assert command("doctor", override.format(free_port())) == 2 and complaint in capsys.readouterr().err


def test_demos_names_the_key_that_cuts_them_off(server_url, capsys):
    options = ["minigrid.episode.train_max_turns=50", "minigrid.demos.episodes=1", "minigrid.rows.val=1"]
    assert command("demos", f"minigrid.env.url={server_url}", *options) == 0
    assert "train_max_turns=50 cuts" in capsys.readouterr().out
