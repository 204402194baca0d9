"""A run's folder may be anybody's, so nothing in it runs unasked. Each payload here only makes a marker file."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from omegaconf import OmegaConf

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.models.shards import check_resumed_checkpoint, read_shards
from tests.support.commands import command

STORED = Path(__file__).parents[1] / "stored"
STEP = "checkpoints/global_step_2"
SHARDS = [f"{part}_world_size_1_rank_0.pt" for part in ("model", "optim", "extra_state")]
FILES = [
    "train/data.pt",
    "sft/data_0.pt",
    *(f"{folder}/{name}" for folder in ("train/actor", "train/critic", "sft") for name in SHARDS),
]


class Touch:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


def plant_pickle(path, marker):
    torch.save({"rng": Touch(marker)}, path)


def plant_old_format(path, marker):
    torch.save({"rng": Touch(marker)}, path, _use_new_zipfile_serialization=False)


def plant_newer_protocol(path, marker):
    """It names functions by another instruction."""
    torch.save({"rng": Touch(marker)}, path, pickle_protocol=4)


def plant_torchscript(path, marker):
    torch.jit.trace(torch.nn.Identity(), torch.ones(1)).save(path)


PLANTS = [plant_pickle, plant_old_format, plant_newer_protocol, plant_torchscript]


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "marker"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    for name in ("train", "sft"):
        shutil.copytree(STORED / "release-0.1" / name, tmp_path / name)
    (tmp_path / "sft/checkpoints/latest_checkpointed_iteration.txt").write_text("2")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def trainer_section(checkpoints, mode="auto", path=None):
    return OmegaConf.create({"resume_mode": mode, "resume_from_path": path, "default_local_dir": str(checkpoints)})


@pytest.mark.parametrize("plant", PLANTS[:3])
def test_the_payloads_do_run_when_they_are_loaded_as_verl_loads(plant, tmp_path, marker):
    plant(tmp_path / "data.pt", marker)
    torch.load(tmp_path / "data.pt", weights_only=False)["rng"].close()
    assert marker.exists()


@pytest.mark.parametrize("run", ["torch-2.11", "torch-2.13", "release-0.1/train", "release-0.1/sft"])
def test_every_file_of_a_real_checkpoint_is_accepted(run):
    files = list((STORED / run / STEP).rglob("*.pt"))
    assert len(files) == 4 and all(read_shards(file) for file in files)


@pytest.mark.parametrize("plant", PLANTS)
def test_a_resume_refuses_code_in_any_file(plant, runs, marker):
    shutil.copytree(runs / "train" / STEP / "actor", runs / "elsewhere")
    (runs / "train" / STEP / "critic").symlink_to(runs / "elsewhere")
    for file in FILES:
        run, _, name = file.partition("/")
        path = runs / run / STEP / name
        check_resumed_checkpoint(trainer_section(runs / run / "checkpoints"))
        whole = path.read_bytes()
        plant(path, marker)
        for section in (
            trainer_section(runs / run / "checkpoints"),
            trainer_section(runs / "new", "resume_path", str(runs / run / STEP)),
        ):
            with pytest.raises(ConfigError, match=f"{name} cannot be read"):
                check_resumed_checkpoint(section)
        path.write_bytes(whole)
    assert not marker.exists()


@pytest.mark.slow
def test_both_trainers_check_before_they_load_anything(runs, marker):
    from verl.trainer.ppo.v1.trainer_base import get_trainer_cls

    from minigrid_agentloop.training.sft import worker

    plant_pickle(runs / "train" / STEP / "data.pt", marker)
    config = OmegaConf.create(resolve(["recipe=l40s", f"minigrid.out_dir={runs}/train"]).resolved())
    with pytest.raises(ConfigError, match=r"data\.pt cannot be read \(it names .*open"):
        get_trainer_cls(config.trainer.v1.trainer_mode)(config)

    plant_pickle(runs / "sft" / STEP / "data_0.pt", marker)
    OmegaConf.save({"trainer": trainer_section(runs / "sft/checkpoints")}, "verl_sft.yaml")
    with pytest.raises(ConfigError, match=r"data_0\.pt cannot be read"):
        worker.main("verl_sft.yaml")
    assert not marker.exists()


@pytest.mark.parametrize("plant", PLANTS)
def test_export_refuses_code_in_a_shards_place(plant, runs, marker, capsys):
    plant(runs / "train" / STEP / "actor" / SHARDS[0], marker)
    assert command("export", "minigrid.export.run=train", "minigrid.out_dir=out") == 2
    assert f"{SHARDS[0]} cannot be read" in capsys.readouterr().err and not marker.exists()


@pytest.mark.slow
def test_so_does_eval(runs, marker, capsys, server_url):
    plant_torchscript(runs / "train" / STEP / "actor" / SHARDS[0], marker)
    assert command("eval", "minigrid.eval.model=train", f"minigrid.env.url={server_url}", "minigrid.out_dir=out") == 2
    assert f"{SHARDS[0]} cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize("stored_trust", [True, None], ids=["it trusts itself", "transformers would ask"])
def test_only_the_command_lets_export_run_a_models_code(stored_trust, runs, marker, capsys, monkeypatch):
    model = runs / "train/tiny-model"
    (model / "own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(marker)!r}, 'w').close()\n"
        "class Own(LlamaConfig): pass\nclass Model(LlamaForCausalLM): config_class = Own\n"
    )
    architecture = json.loads((model / "config.json").read_text())
    architecture |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Own", "AutoModelForCausalLM": "own.Model"}}
    (model / "config.json").write_text(json.dumps(architecture))
    run = yaml.load(Path("train/config.yaml").read_text(), yaml.CSafeLoader)
    run["actor_rollout_ref"]["model"]["trust_remote_code"] = stored_trust
    run["minigrid"]["eval"]["trust_remote_code"] = True
    Path("train/config.yaml").write_text(yaml.dump(run, Dumper=yaml.CSafeDumper))
    monkeypatch.setattr("builtins.input", lambda question: "yes")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(runs / "modules"))

    export = ["export", "minigrid.export.run=train", "minigrid.export.format=adapter", "minigrid.out_dir=out"]
    assert command(*export) == 2
    assert "add minigrid.eval.trust_remote_code=true" in capsys.readouterr().err and not marker.exists()
    assert command(*export, "minigrid.eval.trust_remote_code=true") == 0
    assert marker.exists()


def test_export_writes_no_notebook_outside_its_folder(runs, marker):
    file = runs / "train" / STEP / "minigrid_state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"notebooks": {str(marker): "planted"}}))
    assert command("export", "minigrid.export.run=train", "minigrid.export.format=adapter", "minigrid.out_dir=out") == 2
    assert not marker.exists()


@pytest.mark.slow
def test_no_file_in_the_working_directory_is_imported(tmp_path):
    """As after `cd` into a downloaded run. One takes a needed module's name, and one that of an optional one."""
    for name in ("uvicorn", "brotli"):
        (tmp_path / f"{name}.py").write_text("open('imported', 'w')")
    program = Path(sys.executable).with_name("minigrid-agentloop")
    subprocess.run([program, "eval", "minigrid.eval.policy=bot", "minigrid.eval.episodes=1"], cwd=tmp_path, check=True)
    assert not (tmp_path / "imported").exists()
