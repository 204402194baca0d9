import json
import subprocess

import pytest
import yaml

from tests.support.commands import command
from tests.support.runs import Run
from tests.support.servers import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_a_failed_arm_ends_no_other_and_the_same_command_finishes_what_is_missing(tmp_path, capfd):
    sweep = ["eval", "-m", "minigrid.levels=Empty-5x5,GoToObjS4", "minigrid.eval.policy=bot"]
    sweep += ["minigrid.eval.episodes=3", f"minigrid.out_dir={tmp_path}/a sweep"]
    for missing in (3, 0):
        assert command(*sweep) == 1
        said = capfd.readouterr()
        assert "1 of 2 arms failed: levels-Empty-5x5" in said.err and f"{missing} of 3 episodes to play" in said.out
    summary = json.loads((tmp_path / "a sweep/levels-GoToObjS4/summary.json").read_text())
    assert summary["overall"]["successes"] == 3 and "levels-GoToObjS4" in (tmp_path / "a sweep/report.html").read_text()


def launcher(name, *words):
    return subprocess.run(["bash", ROOT / "launch" / name, *words], capture_output=True, text=True, check=True).stdout


def test_launchers_sweep_and_print_their_config(tmp_path):
    said = launcher(
        "grpo_cpu.sh", "-m", "--cfg", "job", "algorithm.adv_estimator=opo,rloo", f"minigrid.out_dir={tmp_path}"
    )
    configs = [yaml.safe_load(part.partition("\n")[2]) for part in said.split("== adv_estimator")[1:]]
    assert [(each["algorithm"]["adv_estimator"], each["minigrid"]["out_dir"]) for each in configs] == [
        (name, f"{tmp_path}/adv_estimator-{name}") for name in ("opo", "rloo")
    ]
    stages = launcher("balrog_cpu.sh", "--dry-run", "-m", "minigrid.seed=0,1", f"minigrid.out_dir={tmp_path}")
    assert f"minigrid.sft.demos={tmp_path}/seed-1/demos" in stages and not list(tmp_path.iterdir())


@pytest.mark.long
def test_two_methods_over_three_seeds_are_killed_finished_and_tabled(tmp_path, quick_start):
    arms = ["-m", "algorithm.adv_estimator=grpo,rloo", "minigrid.seed=0,1,2", "trainer.total_training_steps=2"]
    run = Run(tmp_path, quick_start, *arms)
    with run.started():
        run.wait_for((run.out_dir / "adv_estimator-grpo_seed-1/checkpoints/latest_checkpointed_iteration.txt").exists)
    run.finish()
    assert "has finished its 2 steps" in run.output and "Resuming from step" in run.output
    assert command("report", run.out_dir, "--table", tmp_path / "t.tex", "--figure", tmp_path / "f.pdf") == 0
    assert all(rf"adv\_estimator-{name} & 3 &" in (tmp_path / "t.tex").read_text() for name in ("grpo", "rloo"))
    assert (tmp_path / "f.pdf").read_bytes().startswith(b"%PDF")
