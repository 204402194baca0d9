"""Which weights a run begins with, when it is given a merged export of a LoRA run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from minigrid_agentloop.config.compose import MODEL
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.storage.run_folder import METRICS, check_same_run, claim, describe_run
from minigrid_agentloop.storage.trained import inherited_layouts, read_layouts
from tests.support.commands import command

pytestmark = pytest.mark.slow
A = "actor_rollout_ref"
ADAPTER = f"{A}.model.lora_adapter_path"
STORED = Path(__file__).resolve().parents[1] / "stored/torch-2.13"


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "mine"
    assert command("export", f"minigrid.export.run={STORED}", f"minigrid.out_dir={folder}") == 0
    return folder


def start(export, *overrides):
    return resolve(["recipe=l40s", f"{MODEL}={export}", *overrides])


def weights_of(config):
    return config.get(MODEL), config.get(ADAPTER)


def test_a_run_in_16_bits_takes_the_base_and_the_adapter(export):
    config = start(export)
    base, adapter = weights_of(config)
    assert (base, adapter) == (str(STORED / "tiny-model"), str(export / "adapter"))
    assert config.get("critic.model.path") == str(export)
    assert config.began_as == "RL" and "_mine_" in config.out_dir.name
    assert inherited_layouts(config.resolved()[A]["model"]) == read_layouts(export) != {}

    rebuilt = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter).merge_and_unload()
    torch.testing.assert_close(rebuilt.state_dict(), AutoModelForCausalLM.from_pretrained(export).state_dict())


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("precision=fp32", None),
        (f"{A}.model.lora_rank=0", None),
        (f"{A}.model.lora_rank=8", "lora_rank=32"),
        (f"{A}.model.target_modules=[q_proj]", "target_modules=all-linear"),
        (f"{A}.actor.use_kl_loss=true", "the KL reference would then be the base"),
    ],
)
def test_other_runs_take_the_merged_weights_and_are_told_of_a_loss(export, override, reason, capsys):
    assert weights_of(start(export, override)) == (str(export), None)
    said = capsys.readouterr().err
    assert ("loses some of their training" in said) == bool(reason)
    assert reason is None or reason in said


def test_an_export_serves_without_its_base(export, tmp_path, capsys):
    moved = shutil.copytree(export, tmp_path / "moved")
    file = moved / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "/on/another/machine"}))
    assert weights_of(start(moved)) == (str(moved), None)
    assert "/on/another/machine, is not there" in capsys.readouterr().err


@pytest.mark.parametrize("first", [[], ["precision=fp32"]])
def test_a_resume_keeps_the_weights_that_the_run_began_with(export, tmp_path, first):
    begun = start(export, f"minigrid.out_dir={tmp_path}", *first)
    with claim(tmp_path, describe_run("train", begun)):
        (tmp_path / METRICS).write_text('{"step": 0}\n')
    resumed = start(export, f"minigrid.out_dir={tmp_path}")
    assert weights_of(resumed) == weights_of(begun)
    check_same_run(tmp_path, describe_run("train", resumed))
