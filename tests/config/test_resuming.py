"""A resume takes from the stored run what the user does not set, unless it is code, private or of another machine."""

import shutil
from pathlib import Path

import pytest
import yaml

from minigrid_agentloop.config.compose import CONFIG_DIR, load_config
from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.dotted_keys import flatten, nest
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.storage.run_folder import check_same_run, claim, describe_run, read_run

pytestmark = pytest.mark.slow
A = "actor_rollout_ref"
HERE = "minigrid.out_dir=run"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store(*overrides):
    config = resolve([HERE, *overrides])
    with claim(config.out_dir, describe_run("train", config)):
        (config.out_dir / "metrics.jsonl").touch()
    return config


def check(config):
    check_same_run(config.out_dir, describe_run("train", config))


def test_the_plain_command_resumes_a_variant_and_says_so_in_one_line(capsys):
    Path("words.txt").write_text("Win.\nIt's easy.")
    variant = ["experiment=unlock", "method=dapo", "minigrid.seed=3", "trainer.v1.trainer_mode=colocate_async"]
    store(*variant, "minigrid.prompt.instructions_file=words.txt")
    check(resolve([HERE, *variant, "minigrid.prompt.instructions_file=words.txt"]))
    assert capsys.readouterr().err == ""

    config = resolve([HERE, "trainer.test_freq=7"])
    check(config)
    (line,) = capsys.readouterr().err.splitlines()
    assert "minigrid.env.actions=skills" in line and "clip_ratio_high=0.28" in line and "test_freq" not in line
    assert [config.get(f"trainer.{key}") for key in ("total_training_steps", "test_freq")] == [15, 7]
    assert config.get("trainer.v1.trainer_mode") == "minigrid_colocate_async"
    assert load_config(config.overrides).resolved() == config.resolved()


def test_a_recipe_may_change_under_a_run(capsys):
    store()
    configs = shutil.copytree(CONFIG_DIR, Path("configs"))
    changes = {f"{A}.actor.optim.lr": 0.5, "minigrid.env.view": "image", "minigrid.env.reset_args.hard": True}
    changes[f"{A}.actor.optim.override_optimizer_config.amsgrad"] = True
    sizes = nest(changes, into=yaml.safe_load((configs / "model/tiny.yaml").read_text()))
    (configs / "model/tiny.yaml").write_text(f"# @package _global_\n{yaml.safe_dump(sizes)}")
    config = resolve([HERE], configs)
    check(config)
    assert "optim.lr=0.0007" in capsys.readouterr().err
    assert load_config(config.overrides, configs).settings.env == Settings().env


def test_what_the_user_sets_is_still_refused():
    store("data.max_prompt_length=256")
    complaints = {
        f"{A}.actor.optim.lr=0.5": "optim.lr was 0.0007, and is now 0.5",
        "method=dr_grpo": "loss_agg_mode was token-mean",
        "recipe=l40s": "holds a different run",
        "data.max_prompt_length=512": "max_prompt_tokens was 256, and is now 512",
    }
    for override, complaint in complaints.items():
        with pytest.raises(ConfigError, match=complaint):
            check(resolve([HERE, override]))


def test_nothing_that_runs_or_is_private_is_taken():
    plain = store()
    stored = read_run(plain.out_dir)
    planted = {f"minigrid.{key}": "planted" for key in Settings.keys_with(Role.PRIVATE)}
    for key, _ in flatten(stored):
        if key.endswith(("path", "_dir", "_files", "_target_", "_lib", "_impl", "_class", "executable", "_template")):
            planted[key] = "planted"
    planted |= {
        "minigrid.env.level_template": "${oc.env:HOME}planted",
        "minigrid.env.reset_args.planted=1": 1,
        "minigrid.prompt.parser": "planted.py:run",
        "minigrid.reward.functions.own": "planted.py:run",
        "minigrid.reward.weights.own": 1,
        "minigrid.eval.trust_remote_code": True,
        f"{A}.model.trust_remote_code": True,
        f"{A}.model.override_config.planted": 1,
        f"{A}.actor.optim.optimizer": "planted",
        f"{A}.actor.optim.betas": [{"_target_": "planted"}],
        "ray_kwargs.ray_init.address": "planted",
        "ray_kwargs.ray_init.runtime_env.env_vars.LD_PRELOAD": "planted",
        "trainer.nnodes": 2,
        "trainer.resume_from_path": None,
        "trainer.checkpoint_callback_class": "planted",
        "reward.reward_manager.name": "planted",
        "skip.rollout.enable": True,
        "trainer.test_freq": 7,  # the one that may be taken
    }
    (plain.out_dir / "config.yaml").write_text(yaml.safe_dump(nest(planted, into=stored)))
    with pytest.raises(ConfigError, match="had its own server"):
        resolve([HERE])
    config = resolve([HERE, "minigrid.env.url=null"])
    assert config.resolved() == plain.with_values({"trainer.test_freq": 7}).resolved()
    with pytest.raises(ConfigError, match="holds a different run"):
        check(config)
