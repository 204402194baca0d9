"""What `--rehearse` changes, and when the log-prob check is on."""

import os
import subprocess
import sys

import pytest

from minigrid_agentloop.config.dotted_keys import flatten
from minigrid_agentloop.errors import ConfigError, RunError
from minigrid_agentloop.launcher.checks.model_files import inspect_model
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.rl.agreement import LOGPROB_GAP, check_gap, check_versions
from minigrid_agentloop.storage.run_folder import claim, describe_run
from tests.support.servers import ROOT

pytestmark = pytest.mark.usefixtures("hub")  # so that none depends on what the real one has
A = "actor_rollout_ref"
QWEN = {"config.json": b"{}", "tokenizer_config.json": b"{}", "model.safetensors.index.json": b"{}"}
OBSTACLES = [
    f"{A}.rollout.calculate_log_probs=false",
    "algorithm.rollout_correction.bypass_mode=true",
    f"{A}.rollout.top_p=0.9",
    f"{A}.rollout.top_k=20",
    f"{A}.rollout.logprobs_mode=raw_logprobs",
]


@pytest.mark.parametrize("recipe", ["l40s", "node8"])
@pytest.mark.slow
def test_every_difference_from_the_gpu_run_is_printed(recipe, capsys, tmp_path):
    overrides = [f"recipe={recipe}", f"minigrid.out_dir={tmp_path}", "minigrid.prompt.format=thought"]
    real = dict(flatten(resolve(overrides).resolved()))
    rehearsal = resolve(overrides, rehearsing=True)
    printed = {line.split(":")[0].strip() for line in capsys.readouterr().err.splitlines() if line.startswith(" ")}
    printed = {key.replace("$", "ray_kwargs.ray_init.runtime_env.env_vars.") for key in printed}
    rehearsal = rehearsal.with_values({key: real.get(key) for key in printed})
    assert {key: value for key, value in flatten(rehearsal.resolved()) if value != real.get(key)} == {}
    assert len(printed) <= 15


def test_typed_sizes_are_kept_and_the_real_runs_files_are_out_of_reach(tmp_path):
    typed = ["trainer.total_training_steps=7", f"{A}.model.path=Qwen/Qwen3-32B", f"minigrid.memory.dir={tmp_path}"]
    typed += ["trainer.n_gpus_per_node=4", f"trainer.default_local_dir={tmp_path}/saved"]
    config = resolve(["recipe=l40s", "experiment=curriculum", *typed], rehearsing=True)
    assert (config.get("trainer.total_training_steps"), config.get("trainer.n_gpus_per_node")) == (7, 2)
    assert (config.get(f"{A}.model.path"), config.settings.rows.val, config.settings.memory.dir) == ("tiny", 8, None)
    assert config.get("trainer.default_local_dir") == f"{tmp_path}/saved-rehearsal"
    assert "/rehearsal_l40s_Qwen3-32B-shrunk_" in config.settings.out_dir


def rehearsed_model(*overrides):
    config = resolve(["recipe=l40s", *overrides], rehearsing=True)
    return [config.get(f"{A}.model.{key}") for key in ("path", "hf_config_path", "tokenizer_path")]


@pytest.mark.slow
def test_a_small_model_is_rehearsed_itself_and_a_large_one_is_shrunk(tmp_path, hub):
    with pytest.raises(ConfigError, match="holds no weights"):
        rehearsed_model(f"{A}.model.path={tmp_path}")
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    assert rehearsed_model(f"{A}.model.path={tmp_path}") == [str(tmp_path), None, None]
    os.truncate(tmp_path / "model.safetensors", 2**30 + 1)
    assert rehearsed_model(f"{A}.model.path={tmp_path}") == ["tiny", str(tmp_path), str(tmp_path)]

    hub.publish("some/model", {"model.safetensors": 2**30})
    assert rehearsed_model(f"{A}.model.path=some/model") == ["some/model", None, None]
    hub.publish("some/model", {"model.safetensors": 2**30 + 1})
    assert rehearsed_model(f"{A}.model.path=some/model") == ["tiny", "some/model", "some/model"]
    assert hub.downloads == []


@pytest.mark.slow
def test_only_the_recipes_own_model_gives_way_to_the_tiny_one(hub, capsys):
    assert rehearsed_model() == ["tiny", None, None]
    assert "The hub does not answer for Qwen/Qwen3-4B" in capsys.readouterr().err
    typed = resolve(["recipe=l40s", f"{A}.model.path=Qwen/Qwen3-4B"], rehearsing=True)
    with pytest.raises(ConfigError, match="Cannot load the model Qwen/Qwen3-4B"):
        inspect_model(typed, typed.get(f"{A}.model.path"))
    hub.publish("Qwen/Qwen3-4B", QWEN)
    assert rehearsed_model() == ["tiny", "Qwen/Qwen3-4B", "Qwen/Qwen3-4B"]


@pytest.mark.slow
def test_a_stored_rehearsal_goes_on_with_the_model_that_it_began_with(tmp_path, hub, monkeypatch):
    monkeypatch.setenv("MINIGRID_HOME", str(tmp_path))
    began = resolve(["recipe=l40s"], rehearsing=True)
    with claim(began.out_dir, describe_run("train", began)):
        (began.out_dir / "metrics.jsonl").touch()
    hub.publish("Qwen/Qwen3-4B", QWEN)
    assert resolve(["recipe=l40s"], rehearsing=True).resolved() == began.resolved()

    another = ["recipe=l40s", f"{A}.model.path=Qwen/Qwen3-8B"]
    assert resolve(another, rehearsing=True).out_dir.name.startswith("rehearsal_l40s_Qwen3-8B-shrunk_")
    with pytest.raises(ConfigError, match=r"To resume that one, add minigrid\.tiny\.architecture=qwen3"):
        resolve([*another, f"minigrid.out_dir={began.out_dir}"], rehearsing=True)
    resumed = resolve([*another, "minigrid.tiny.architecture=qwen3"], rehearsing=True)
    assert resumed.resolved() == began.resolved()


@pytest.mark.slow
def test_real_weights_get_a_small_batch_in_fp32_unless_the_user_or_a_stored_run_says_otherwise(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    overrides = ["recipe=l40s", f"{A}.model.path={tmp_path}", f"minigrid.out_dir={tmp_path}/run"]
    keys = ("data.train_batch_size", f"{A}.rollout.n", f"{A}.rollout.dtype", f"{A}.rollout.agent.num_workers")
    assert [*map(resolve(overrides, rehearsing=True).get, keys)] == [2, 4, "float32", 1]
    chosen = resolve([*overrides, f"{A}.rollout.n=6", f"{A}.rollout.dtype=bfloat16"], rehearsing=True)
    assert [*map(chosen.get, keys)] == [4, 6, "bfloat16", 1]
    with claim(chosen.out_dir, describe_run("train", chosen)):
        (chosen.out_dir / "metrics.jsonl").touch()
    assert [*map(resolve(overrides, rehearsing=True).get, keys[:2])] == [4, 6]


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [(["recipe=cpu"], "recipes that use vLLM"), (["recipe=l40s", "trainer.n_gpus_per_node=3"], "among 3 GPUs")],
)
def test_a_rehearsal_refuses_what_the_real_run_would(overrides, complaint):
    with pytest.raises(ConfigError, match=complaint):
        resolve(overrides, rehearsing=True)


@pytest.mark.parametrize("obstacle", OBSTACLES)
@pytest.mark.slow
def test_a_limit_that_cannot_work_is_an_error_if_asked_for_and_else_a_warning(obstacle, capsys):
    with pytest.raises(ConfigError, match="max_logprob_gap cannot be checked"):
        resolve(["recipe=l40s", obstacle, "minigrid.max_logprob_gap=0.1"])
    assert resolve(["recipe=l40s", obstacle]).settings.max_logprob_gap is None
    assert "Warning: the log-prob gap is not checked" in capsys.readouterr().err


def test_the_checks_stop_on_a_wide_gap_a_nan_and_a_lost_sync():
    assert [resolve([f"recipe={name}"]).settings.max_logprob_gap for name in ("l40s", "node8")] == [0.1, 0.1]
    check_gap({LOGPROB_GAP: 0.09}, 0.1)
    for gap in (0.11, float("nan")):
        with pytest.raises(RunError, match="log-probs differ"):
            check_gap({LOGPROB_GAP: gap}, 0.1)
    check_versions([4, 4], updates=4)
    with pytest.raises(RunError, match="weights of step 3"):
        check_versions([4, 3], updates=4)


@pytest.mark.parametrize(("variables", "asked"), [({}, False), ({"MINIGRID_VLLM_ON_CPU": "1"}, True)])
def test_the_platform_plugin_does_nothing_unless_asked(variables, asked):
    code = "import minigrid_vllm_on_cpu as plugin; print(plugin.platform_class() is not None)"
    done = subprocess.run([sys.executable, "-c", code], env=variables, cwd=ROOT / "vllm_on_cpu", capture_output=True)
    assert done.stdout.decode().strip() == str(asked)
