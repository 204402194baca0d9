import cProfile
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from minigrid_agentloop.cli.main import main
from minigrid_agentloop.config.compose import CONFIG_DIR, _spell, load_config
from minigrid_agentloop.config.dotted_keys import flatten
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.launcher.checks.consistency import check_consistency
from minigrid_agentloop.launcher.ray import cpus_needed, driver_environment
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.storage.run_folder import check_same_run, claim, describe_run
from tests.support.servers import ROOT

A = "actor_rollout_ref"
GROUPS = ("recipe", "game", "experiment", "memory")
CHOICES = [f"{path.parent.name}={path.stem}" for group in GROUPS for path in CONFIG_DIR.glob(f"{group}/*")]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MINIGRID_HOME", raising=False)


@pytest.mark.parametrize("choice", [*sorted(CHOICES), f"{A}.model.path=some/model"])
@pytest.mark.slow
def test_every_shipped_config_passes_our_checks_and_verls(choice):
    from verl.utils.config import omega_conf_to_dataclass, validate_config

    config = resolve([choice, "minigrid.env.url=localhost:1"])
    check_consistency(config)
    assert omega_conf_to_dataclass(config.tree.actor_rollout_ref.rollout).agent.default_agent_loop == "minigrid"
    if config.get(f"{A}.model.lora_rank"):  # verl imports vLLM to check a rank; test_loop does that where it can
        config = config.with_values({f"{A}.rollout.name": "cpu"})
    validate_config(config.tree, use_reference_policy=False, use_critic=False)


def test_the_l40s_recipe():
    config = resolve(["recipe=l40s"])
    expected = {"model.path": "Qwen/Qwen3-4B", "model.lora_rank": 32, "model.lora_alpha": 64, "rollout.n": 8}
    expected |= {"actor.optim.lr": 2e-5, "actor.optim.lr_scheduler_type": "cosine", "actor.optim.lr_warmup_steps": 3}
    assert {key: config.get(f"{A}.{key}") for key in expected} == expected
    assert (config.settings.rows.val, config.settings.prompt.thinking) == (200, False)
    assert cpus_needed(config) <= 8


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        (["minigrid.levels=GoToOb"], "Did you mean GoToObj?"),
        (["minigrid.level=GoToObj"], "Did you mean minigrid.levels?"),
        (["levels=GoToObj"], "Did you mean minigrid.levels?"),
        (["+minigrid.env.ulr=x"], "Did you mean url?"),
        (["recipe=l4os"], "Did you mean l40s?"),
        (["minigrid.prompt.format=thoughts"], "'action', 'thought' or 'tool'"),
        (["minigrid.rows.train=2000000"], "less than or equal to 1000000"),
        (["minigrid.levels"], "key=value"),
        (["minigrid.env.url=http://me:sesame@localhost"], "token_env"),
        (["data.train_batch_size=6", f"{A}.actor.ppo_mini_batch_size=4"], "nearest that does is 3"),
        (["recipe=l40s", "trainer.n_gpus_per_node=3"], "rollout.n that does is 9"),
        ([f"{A}.actor.ppo_max_token_len_per_gpu=100"], "Set it to 1024 or more"),
        (["minigrid.rows.train=3"], "3 tasks, which is fewer than one batch. Raise minigrid.rows.train"),
        (["ray_kwargs.ray_init.num_cpus=4"], "Set 6 or more"),
        (["trainer.v1.trainer_mode=seperate_async"], "Did you mean separate_async?"),
        (["trainer.v1.trainer_mode=separate_async", f"{A}.rollout.load_format=dummy"], "must read its base"),
        (["trainer.v1.trainer_mode=colocate_async", "memory=branch"], "Use memory=shared"),
        (["trainer.v1.trainer_mode=colocate_async", "algorithm.rollout_correction.rollout_is=null"], "older weights"),
        (["algorithm.adv_estimator=gae", "minigrid.credit.step_weight=1"], "gae has a critic for that"),
        ([f"{A}.model.lora.rank=8"], "model.lora_rank"),
        ([f"{A}.actor.policy_loss.loss_mode=gspo"], "must be one sequence"),
        (["+seed=1"], "Did you mean minigrid.seed?"),
        (["+prompt.format=thought"], "Did you mean minigrid.prompt.format?"),
        (["+minigrid.env.reset_args.door=${oc.env:HOME}"], "may hold a secret"),
        (["+ray_kwargs.ray_init.runtime_env.env_vars.HF_TOKEN=sesame"], "may hold a secret"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_refused_with_the_nearest_valid_value(overrides, complaint, capsys, tmp_path):
    with pytest.raises(SystemExit) as exit:
        main(["train", "--dry-run", *overrides])
    said = capsys.readouterr()
    assert exit.value.code == 2 and complaint in said.err and "sesame" not in said.err + said.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["dr_grpo", "dapo", "gspo"])
@pytest.mark.slow
def test_each_method_passes_the_checks_and_wins_over_the_model(method):
    config = resolve([f"method={method}"])
    check_consistency(config)
    stated = yaml.safe_load((CONFIG_DIR / f"method/{method}.yaml").read_text())
    assert all(config.get(key) == value for key, value in flatten(stated))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("minigrid.context.max_tokens=40", "minigrid.context.max_tokens is 40. Set it to"),
        ("minigrid.prompt.max_reply_tokens=1", "Set it to 2 or more"),
        ("minigrid.env.token_env=NOT_SET_ANYWHERE", "is not set"),
    ],
)
def test_doctor_checks_against_real_observations(override, complaint, capsys):
    with pytest.raises(SystemExit):
        main(["doctor", override])
    assert complaint in capsys.readouterr().err


def test_tasks_and_out_dir_follow_recipe_model_and_levels(tmp_path):
    config = resolve(
        ["recipe=l40s", "minigrid.levels=gotolocal,PickupLoc,GoToLocal", f"{A}.model.path=Qwen/Qwen2.5-1.5B"]
    )
    out_dir = tmp_path / "runs/l40s_Qwen2.5-1.5B_GoToLocal+PickupLoc_seed0"
    assert config.get("data.val_files") == [f"{out_dir}/rows/{name}/val.parquet" for name in ("GoToLocal", "PickupLoc")]
    assert load_config(config.overrides).resolved() == config.resolved()


@given(st.text(st.characters(codec="utf-8", exclude_characters="$")) | st.sampled_from(["null", "1e3", "a\\", "\\'"]))
def test_any_text_survives_as_an_override(text):
    assert OverridesParser.create().parse_override(f"key={_spell([text])}").value() == [text]


@pytest.mark.slow
def test_a_folder_that_holds_a_different_run_is_refused(tmp_path):
    def run(*overrides, folder="a run"):
        return tmp_path / folder, describe_run("train", resolve([f"minigrid.out_dir={folder}", *overrides]))

    first, other = run(), run("minigrid.levels=GoTo")
    with claim(*first), pytest.raises(ConfigError, match="Another run is using"), claim(*first):
        pass
    check_same_run(*other)  # nothing was trained yet
    (tmp_path / "a run/metrics.jsonl").touch()
    with pytest.raises(ConfigError, match=r"minigrid.levels was \['GoToObj'\], and is now \['GoTo'\]"):
        check_same_run(*other)
    with pytest.raises(ConfigError, match=r"reset_args\.hard was None"):
        check_same_run(*run("+minigrid.env.reset_args.hard=true"))
    (tmp_path / "a run").rename(tmp_path / "moved")
    check_same_run(*run("trainer.total_training_steps=500", "minigrid.env.url=localhost:1", folder="moved"))


def test_ray_is_given_a_quoted_python_where_its_path_has_a_space(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my envs/bin/python")
    config = load_config(resolve([]).overrides)
    assert shlex.split(config.get("ray_kwargs.ray_init.runtime_env.py_executable")) == [sys.executable]


def test_ray_is_given_no_reason_to_ask_a_metadata_address(tmp_path, monkeypatch):
    from ray._common.usage import usage_lib

    asked = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append(True))
    usage_lib.get_cluster_config_to_report(str(tmp_path / "ray_bootstrap_config.yaml"))
    assert asked == [True]
    home = driver_environment(resolve([]), tmp_path)["HOME"]
    usage_lib.get_cluster_config_to_report(f"{home}/ray_bootstrap_config.yaml")
    assert asked == [True]


def launcher(root, name, *arguments, **env):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = ["bash", root / "launch" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path} | env)


@pytest.mark.slow
@pytest.mark.parametrize(("script", "recipe"), [("cpu", "cpu"), ("l40s", "l40s"), ("cluster", "node8")])
def test_a_launcher_runs_what_its_recipe_says(script, recipe):
    shown = launcher(ROOT, f"grpo_{script}.sh", "--dry-run")
    words = shlex.split(shown.stdout.replace("\\\n", ""))
    assert "Warning" not in shown.stderr and "again without --dry-run" in shown.stderr
    assert words[1:3] == ["-m", "verl.trainer.main_ppo"] and "algorithm.adv_estimator=grpo" in words
    listed = re.findall(r"#   ([\w.]+=\S+)$", (ROOT / f"launch/grpo_{script}.sh").read_text(), re.MULTILINE)
    assert len(listed) >= 3 and set(listed) <= {word.lower() for word in words}
    launched, plain = load_config(words[5:]).resolved(), resolve([f"recipe={recipe}"]).resolved()
    assert launched[A]["rollout"]["engine_kwargs"]["vllm"].pop("language_model_only", False) == (script != "cpu")
    for each in (launched, plain):
        del each["ray_kwargs"], each[A]["model"]["path"], each[A]["rollout"]["prometheus"], each["critic"]["model"]
    assert launched == plain


@pytest.mark.slow
def test_an_edited_recipe_an_experiment_and_an_override_take_effect_through_a_launcher(tmp_path):
    recipe = shutil.copytree(CONFIG_DIR, tmp_path / "configs") / "recipe/l40s.yaml"
    recipe.write_text(recipe.read_text().replace("lora_alpha: 64", "lora_alpha: 8"))
    chosen = ["--config-dir=configs", "experiment=putnext", "algorithm.adv_estimator=rloo"]
    shown = launcher(ROOT, "grpo_l40s.sh", "--dry-run", *chosen).stdout
    assert re.findall(r"(?:estimator|lora_rank|lora_alpha)=(\w+)", shown) == ["0", "8", "rloo"]


@pytest.mark.slow
def test_a_bare_main_ppo_has_our_keys():
    program = [sys.executable, "-m", "verl.trainer.main_ppo", f"--config-dir={CONFIG_DIR}", "--config-name=config"]
    overrides = ["minigrid.levels=GoTo", "minigrid.prompt.format=thought", "minigrid.prompt.formt=thought"]
    refused = subprocess.run([*program, "--cfg=job", *overrides], capture_output=True, text=True)
    assert "Could not override 'minigrid.prompt.formt'" in refused.stderr  # Hydra stops at the first unknown key


@pytest.mark.slow
def test_the_tiny_sizes_follow_the_models_path_in_one_composition(tmp_path):
    configs = shutil.copytree(CONFIG_DIR, tmp_path / "configs")
    (configs / "recipe/own.yaml").write_text("# @package _global_\ndefaults: [cpu]")

    def load(*overrides):
        with cProfile.Profile() as profile:
            config = load_config(overrides, configs)
        compositions = sum(each.callcount for each in profile.getstats() if each.code is hydra.compose.__code__)
        return config.settings.context.max_tokens == 1024, compositions

    assert load() == load("recipe=l40s", f"{A}.model.path=tiny") == (True, 1)
    assert load("experiment=smollm2_skills") == load(f"{A}.model.path=some/model") == (False, 1)
    assert load("recipe=own") == (True, 2)


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="needs a machine without a GPU")
def test_without_a_gpu_the_launcher_says_so_before_installing(tmp_path):
    checkout = tmp_path / "a checkout"
    shutil.copytree(ROOT / "launch", checkout / "launch")
    refused = launcher(checkout, "grpo_l40s.sh")
    assert refused.returncode == 2 and "launch/grpo_cpu.sh" in refused.stderr
    shown = launcher(checkout, "grpo_l40s.sh", "--dry-run", "minigrid.out_dir=$(touch x) y")
    assert shlex.split(shown.stdout, comments=True)[-1] == "minigrid.out_dir=$(touch x) y"
    assert [path.name for path in checkout.iterdir()] == ["launch"]


@pytest.mark.slow
def test_one_variable_moves_the_environment_and_the_runs(tmp_path):
    home = tmp_path / "persistent disk"
    home.mkdir()
    (home / "venv").symlink_to(sys.prefix)
    shown = launcher(ROOT, "grpo_cpu.sh", "--dry-run", MINIGRID_HOME=str(home), PATH="/usr/bin:/bin").stdout
    assert shlex.split(shown, comments=True)[0] == f"{home}/venv/bin/python" and f"{home}/runs/cpu_tiny" in shown


@pytest.mark.slow
def test_a_warm_model_brings_its_settings_unless_an_experiment_or_an_override_chooses_others(tmp_path):
    settings = resolve(["minigrid.levels=PickupLoc", "minigrid.prompt.format=thought"]).settings.model_dump(mode="json")
    note = {"command": "export", "kind": "SFT", "origin": None, "minigrid": settings}
    (tmp_path / "minigrid.yaml").write_text(yaml.safe_dump(note))
    plain, climbing, other = (
        resolve([f"{A}.model.path={tmp_path}", *more]).settings
        for more in ([], ["experiment=curriculum"], ["minigrid.prompt.format=action"])
    )
    assert (plain.levels, len(climbing.levels), other.levels) == (["PickupLoc"], 10, ["PickupLoc"])
    assert [each.prompt.format for each in (plain, climbing, other)] == ["thought", "thought", "action"]


@pytest.mark.slow
def test_the_other_launchers_show_their_commands():
    assert "experiment=curriculum" in launcher(ROOT, "curriculum.sh", "--dry-run").stdout
    stages = launcher(ROOT, "balrog_cpu.sh", "--dry-run", "minigrid.eval.policy=openai").stdout.splitlines()
    assert [line.split()[1] for line in stages] == ["demos", "sft", "train", *["eval"] * 5]
    assert ["policy=openai" in line for line in stages] == [True, *[False] * 7]
    for name, experiment, count in [("putnext_cpu.sh", "putnext", 8), ("ladder_cpu.sh", "ladder_skills", 7)]:
        assert launcher(ROOT, name, "--dry-run").stdout.count(f" experiment={experiment} ") == count
