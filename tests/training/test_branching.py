"""Going on from another run's checkpoint with new settings."""

import shutil
from pathlib import Path

import pytest

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.launcher.branching import check_branch
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.models.shards import read_shards, read_weights
from minigrid_agentloop.storage.run_folder import check_same_run, describe_run, read_run
from minigrid_agentloop.storage.trained import find_checkpoint, read_layouts
from tests.support.runs import Run

pytestmark = pytest.mark.slow
A = "actor_rollout_ref"
STORED = Path(__file__).parents[1] / "stored/release-0.2/train"
FROM_STORED = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={STORED}/checkpoints/global_step_2"]


def test_a_branch_has_its_sources_base_and_its_own_rate_and_keeps_its_best_checkpoint(tmp_path, quick_start):
    run = Run(tmp_path, quick_start, sizes=["trainer.test_freq=1", "trainer.max_actor_ckpt_to_keep=1"])
    run.finish(*FROM_STORED, f"{A}.actor.optim.lr=1e-5", "trainer.total_training_steps=4", "trainer.save_freq=100")
    assert run.steps == [2, 3, 4] and {line["actor/lr"] for line in run.metrics[1:]} == {1e-5}
    assert "val/success" in run.metrics[0]
    base = "tiny-model/model.safetensors"
    assert (run.out_dir / base).read_bytes() == (STORED / base).read_bytes()
    assert read_layouts(run.out_dir)["UnlockLocal"] >= read_layouts(STORED)["UnlockLocal"]

    moments = read_shards(run.checkpoint(4) / "actor/optim_world_size_1_rank_0.pt")["state"]
    assert {int(each["step"]) for each in moments.values()} == {4}
    before = read_weights(STORED / "checkpoints/global_step_2/actor")
    after = read_weights(run.checkpoint(4) / "actor")
    assert 1e-6 < max((after[name] - before[name]).abs().max() for name in before) < 5e-5  # two updates at 1e-5

    best = max(run.metrics, key=lambda line: (line["val/success"], line["val/reward"], line["step"]))["step"]
    assert find_checkpoint(run.out_dir, read_run(run.out_dir), "best").step == best
    assert {step for step in (2, 3, 4) if (run.checkpoint(step) / "actor").exists()} == {best, 4}

    resumed = resolve([f"minigrid.out_dir={run.out_dir}"])
    check_same_run(run.out_dir, describe_run("train", resumed))
    assert resumed.get(f"{A}.actor.optim.lr") == 1e-5


def test_a_branch_takes_a_base_that_is_not_the_recipes_and_refuses_what_does_not_fit(tmp_path):
    source = shutil.copytree(STORED, tmp_path / "source")
    base = (source / "tiny-model").rename(tmp_path / "base")
    text = (source / "config.yaml").read_text()
    (source / "config.yaml").write_text(text.replace("path: tiny", f"path: {base}"))
    chosen = [f"trainer.resume_from_path={source}/checkpoints/global_step_2", f"minigrid.out_dir={tmp_path}/new"]
    config = resolve([*chosen, "minigrid.seed=5", "minigrid.context.max_tokens=2000"])
    assert (config.get(f"{A}.model.path"), config.settings.env.actions) == (str(base), "skills")
    assert (config.get(f"{A}.rollout.seed"), config.get("data.max_prompt_length")) == (5, 2000)
    run = describe_run("train", config)
    with pytest.raises(ConfigError, match="steps count on from 2"):
        check_branch(config, run)
    run[A]["model"]["lora_alpha"] = 1
    with pytest.raises(ConfigError, match="lora_alpha was 64, and is now 1"):
        check_branch(config, run)
