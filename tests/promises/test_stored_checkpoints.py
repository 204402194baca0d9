"""Runs of the first release, two steps each, as written under the CPU constraints' torch and under the GPU ones'."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.models.shards import read_shards, read_weights
from tests.support.commands import command
from tests.support.runs import Run

STORED = Path(__file__).parents[1] / "stored"
VERSIONS = ["torch-2.11", "torch-2.13"]
AS_STORED = [
    *("data.train_batch_size=4", "actor_rollout_ref.actor.ppo_mini_batch_size=2", "trainer.save_freq=1"),
    *("minigrid.rows.train=8", "minigrid.rows.val=5", "minigrid.reward.weights.wasted=0.3"),
    *("minigrid.episode.max_turns=6", "minigrid.episode.train_max_turns=6"),
]


@pytest.mark.parametrize("version", VERSIONS)
def test_each_exports_its_trained_adapter(version, tmp_path):
    options = [f"minigrid.export.run={STORED / version}", "minigrid.export.format=adapter"]
    assert command("export", *options, f"minigrid.out_dir={tmp_path}/adapter") == 0
    adapter = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert len(adapter) == 28 and all(tensor.abs().max() > 1e-4 for tensor in adapter.values())


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__.startswith("2.11"), reason="test_stored_runs.py resumes a run of torch 2.13")
def test_the_one_from_the_other_torch_resumes_with_its_weights_and_moments(tmp_path, quick_start):
    other = next(version for version in VERSIONS if version not in f"torch-{torch.__version__}")
    run = Run(tmp_path, quick_start, sizes=AS_STORED)
    shutil.copytree(STORED / other, run.out_dir)
    run.finish("trainer.total_training_steps=3")
    assert "Resuming from step 2" in run.output and run.steps == [0, 1, 2, 3]
    before, after = (read_weights(run.checkpoint(step) / "actor") for step in (2, 3))
    # Two updates of Adam at a rate of 7e-4 move a weight about this far. Other initial weights would be much further.
    assert 1e-4 < max((after[name] - before[name]).abs().max() for name in before) < 2e-3
    moments = read_shards(run.checkpoint(3) / "actor/optim_world_size_1_rank_0.pt")["state"]
    assert {int(each["step"]) for each in moments.values()} == {6}


def test_a_torn_file_is_named(tmp_path):
    path = tmp_path / "model.pt"
    torch.save({"weight": torch.ones(4096)}, path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ConfigError, match=r"model\.pt cannot be read"):
        read_shards(path)
