"""Runs of the first release, two steps each, as two versions of torch wrote them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.models.shards import read_shards
from tests.support.commands import command

STORED = Path(__file__).parents[1] / "stored"
VERSIONS = ["torch-2.11", "torch-2.13"]


@pytest.mark.parametrize("version", VERSIONS)
def test_each_exports_its_trained_adapter(version, tmp_path):
    options = [f"minigrid.export.run={STORED / version}", "minigrid.export.format=adapter"]
    assert command("export", *options, f"minigrid.out_dir={tmp_path}/adapter") == 0
    adapter = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert len(adapter) == 28 and all(tensor.abs().max() > 1e-4 for tensor in adapter.values())


def test_a_torn_file_is_named(tmp_path):
    path = tmp_path / "model.pt"
    torch.save({"weight": torch.ones(4096)}, path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ConfigError, match=r"model\.pt cannot be read"):
        read_shards(path)
