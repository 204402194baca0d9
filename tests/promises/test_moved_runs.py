"""A fine-tuned model and the run that started from it, as an earlier release stored them and as this one does."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.storage.identity import method_of
from minigrid_agentloop.storage.run_folder import check_same_run, claim, describe_run, read_run
from minigrid_agentloop.storage.trained import find_checkpoint
from tests.support.commands import command, evaluate

pytestmark = pytest.mark.slow
RELEASE = Path(__file__).parents[1] / "stored/release-0.1"


def resumed(root):
    return resolve([f"actor_rollout_ref.model.path={root}/sft", f"minigrid.out_dir={root}/grpo"])


@pytest.fixture(params=["stored", "current"])
def pair(request, tmp_path):
    """The stored run's base becomes the result of the stored `sft`."""
    root = tmp_path / "rented"
    shutil.copytree(RELEASE / "sft", root / "sft")
    shutil.copytree(RELEASE / "train", root / "grpo", ignore=shutil.ignore_patterns("tiny-model"))
    shutil.copytree(RELEASE / "train/tiny-model", root / "sft/model", dirs_exist_ok=True)
    for name, old in {"sft": "sft", "grpo": "train"}.items():
        path = root / name / "config.yaml"
        config = yaml.load(path.read_text().replace(f"/stored/{old}", str(root / name)), yaml.CSafeLoader)
        if name == "grpo":
            config["actor_rollout_ref"]["model"]["path"] = str(root / "sft/model")
        path.write_text(yaml.dump(config, Dumper=yaml.CSafeDumper))
    if request.param == "current":
        with claim(root / "grpo", describe_run("train", resumed(root))):
            assert "actor_rollout_ref.model.path" in read_run(root / "grpo")["digests"]
    return root


def replace_weights(model):
    weights = load_file(model / "model.safetensors")
    save_file({name: tensor + 1 for name, tensor in weights.items()}, model / "model.safetensors", {"format": "pt"})


def test_a_moved_pair_evaluates_exports_and_resumes(pair, tmp_path, server_url):
    method = method_of(read_run(pair / "grpo"))
    home = pair.rename(tmp_path / "home")
    assert method_of(read_run(home / "grpo")) == method
    options = [f"minigrid.env.url={server_url}", "minigrid.eval.episodes=1"]
    levels, _ = evaluate(tmp_path / "eval", f"minigrid.eval.model={home}/grpo", *options)
    assert levels["GoToObjS4"]["episodes"] == 1
    assert command("export", f"minigrid.export.run={home}/grpo", "minigrid.export.step=best") == 0
    ours, theirs = (load_file(each / "model.safetensors") for each in (home / "grpo/merged-step2", RELEASE / "merged"))
    torch.testing.assert_close(ours, theirs)
    check_same_run(home / "grpo", describe_run("train", resumed(home)))


def test_a_copy_takes_the_base_beside_it_only_if_that_is_the_same(pair, tmp_path):
    def base(root):
        return Path(find_checkpoint(root / "grpo", read_run(root / "grpo"), None).base_model)

    home = shutil.copytree(pair, tmp_path / "home")
    assert base(home) == home / "sft/model"
    replace_weights(home / "sft/model")
    assert base(home) == pair / "sft/model"
    shutil.rmtree(pair)
    shutil.rmtree(home / "sft")
    with pytest.raises(ConfigError, match="move the two folders together"):
        base(home)


@pytest.mark.parametrize("pair", ["current"], indirect=True)
def test_a_replaced_base_is_refused(pair, capsys):
    assert command("export", f"minigrid.export.run={pair}/grpo", "minigrid.export.format=adapter") == 0
    replace_weights(pair / "sft/model")
    for words in (
        ["export", f"minigrid.export.run={pair}/grpo"],
        ["eval", f"minigrid.eval.model={pair}/grpo"],
        ["eval", f"minigrid.eval.model={pair}/grpo/adapter-step2"],
    ):
        assert command(*words, f"minigrid.out_dir={pair}/new") == 2
        assert "other weights than those now in" in capsys.readouterr().err
    with pytest.raises(ConfigError, match=r"model\.path was model with the digest"):
        check_same_run(pair / "grpo", describe_run("train", resumed(pair)))


def test_a_finished_run_is_untouched_by_a_repeat_with_fewer_steps_and_by_a_warm_start(tmp_path, capsys):
    run = shutil.copytree(RELEASE / "train", tmp_path / "run")
    (run / "report.html").write_text("as it was")

    def files():
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in run.rglob("*") if path.is_file()}

    before = files()
    assert command("train", f"minigrid.out_dir={run}", "trainer.total_training_steps=1") == 0
    assert "has finished its 2 steps" in capsys.readouterr().out
    assert command("warm-start", f"minigrid.out_dir={run}") == 2
    assert "holds a training run" in capsys.readouterr().err
    assert files() == before
