"""What `doctor` and the launchers say of a GPU, which a script stands in for where `nvidia-smi` would be."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict

import pytest
from transformers import Qwen3Config, Qwen3VLConfig, ViTConfig

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.evaluation.players import load_for_play
from minigrid_agentloop.files import is_installed
from minigrid_agentloop.launcher.checks import machine
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.launcher.smoke import forecast
from minigrid_agentloop.models.memory_fit import GIB, Workload, check_fit, workload_to_check
from minigrid_agentloop.models.shape import ModelShape
from tests.support.servers import ROOT

HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
QWEN3 = {"num_hidden_layers": 36, "vocab_size": 151936, **HEADS}
QWEN3_4B = Qwen3Config(hidden_size=2560, intermediate_size=9728, tie_word_embeddings=True, **QWEN3)
QWEN3_8B = Qwen3Config(hidden_size=4096, intermediate_size=12288, tie_word_embeddings=False, **QWEN3)
L40S, T4 = "GPU-aa, 580.65, 8.9, 46068, 1, NVIDIA L40S", "GPU-bb, 580.65, 7.5, 15360, 1, Tesla T4"


@pytest.fixture
def cards(tmp_path, monkeypatch):
    def install(*lines):
        (tmp_path / "listing").write_text("\n".join(lines) + "\n")
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncat '{tmp_path}/listing'\n")
        (tmp_path / "nvidia-smi").chmod(0o700)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


def workload(architecture, *overrides):
    return workload_to_check(resolve(overrides), ModelShape.of(architecture))


def test_the_shape_has_the_published_sizes():
    small, large = ModelShape.of(QWEN3_4B), ModelShape.of(QWEN3_8B)
    assert (small.parameters, small.is_tied) == (4_022_468_096, True)
    assert (large.parameters, large.is_tied) == (8_190_735_360, False)
    assert 32 * small.adapter_per_rank == 66_060_288 and 2 * small.cached_per_token == 144 * 1024


def test_a_model_that_writes_no_text_is_named():
    with pytest.raises(ConfigError, match="A vit model cannot be built as a language model"):
        ModelShape.of(ViTConfig())


def test_pinned_weights_take_a_power_of_two_each():
    """In MiB of bf16, a layer's maps of 20, 5, 5, 20 and three times 47.5 grow, and so do the embedding's 742."""
    shape = ModelShape.of(QWEN3_4B)
    pinned = 36 * (32 + 8 + 8 + 32 + 3 * 64) + 1024
    assert 2 * shape.parameters * shape.pinned_growth / 2**20 == pytest.approx(pinned, abs=1)


@pytest.mark.parametrize("host", [32 * 10**9, 31 * GIB], ids=["32 GB", "what Linux leaves of 32 GiB"])
def test_a_32_gb_host_holds_l40s_only_if_the_trainer_stays_on_the_gpu(host):
    staying = "actor_rollout_ref.actor.fsdp_config.param_offload=false"
    with pytest.raises(ConfigError, match=rf"about 31\.\d GiB of host memory.* fit with: {staying}\. "):
        check_fit(workload(QWEN3_4B, "recipe=l40s"), 45 * GIB, host)
    assert "and 25 of" in check_fit(workload(QWEN3_4B, "recipe=l40s", staying), 45 * GIB, host)


def test_the_vision_recipe_counts_its_tower_and_fits():
    tower = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560}
    architecture = Qwen3VLConfig(text_config=QWEN3_4B.to_dict(), vision_config=tower, tie_word_embeddings=True)
    assert ModelShape.of(architecture).parameters == pytest.approx(4.44e9, rel=2e-3)
    assert "of 45 GiB on a GPU" in check_fit(workload(architecture, "recipe=l40s_vision"), 45 * GIB, 48 * GIB)


def test_each_recipe_fits_the_machine_that_it_is_named_for():
    assert "of 45 GiB on a GPU" in check_fit(workload(QWEN3_4B, "recipe=l40s"), 45 * GIB, 48 * GIB)
    assert "of 79 GiB on a GPU" in check_fit(workload(QWEN3_8B, "recipe=node8"), 79 * GIB, 256 * GIB)
    assert workload(QWEN3_4B, "recipe=l40s", "minigrid.check_memory_fit=false") is None


@pytest.mark.parametrize(
    ("architecture", "overrides", "card", "host", "cause", "setting"),
    [
        (QWEN3_8B, ["recipe=l40s", "minigrid.context.max_tokens=32768"], 45, 64, "update needs", "max_tokens=8192"),
        (QWEN3_4B, ["recipe=l40s", "actor_rollout_ref.model.lora_rank=0"], 45, 64, "rollout needs", "lora_rank=32"),
        (QWEN3_8B, ["recipe=l40s", "actor_rollout_ref.rollout.gpu_memory_utilization=0.3"], 45, 64, "share", "n=0.4"),
        (QWEN3_8B, ["recipe=node8", "trainer.n_gpus_per_node=4"], 45, 256, "rollout needs", "utilization=0.4"),
    ],
)
@pytest.mark.slow
def test_the_settings_that_are_named_do_make_it_fit(architecture, overrides, card, host, cause, setting):
    with pytest.raises(ConfigError, match=cause) as refusal:
        check_fit(workload(architecture, *overrides), card * GIB, host * GIB)
    advice = re.search(r"It would fit with: (.+)\. This is", str(refusal.value))[1]
    assert setting in advice
    check_fit(workload(architecture, *overrides, *advice.split()), card * GIB, host * GIB)


@pytest.mark.parametrize(("card", "host", "cause"), [(15, 64, "on each GPU"), (45, 16, "host memory")])
def test_a_machine_that_no_setting_suits(card, host, cause):
    with pytest.raises(ConfigError, match=f"{cause}.*No setting makes it fit"):
        check_fit(workload(QWEN3_4B, "recipe=l40s"), card * GIB, host * GIB)


def test_the_visible_card_and_slurms_allotment_are_what_is_weighed(cards, monkeypatch):
    cards(T4, L40S)
    needs = Workload.from_json(asdict(workload(QWEN3_4B, "recipe=l40s")))
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "65536")
    with pytest.raises(ConfigError, match="which has 15"):
        machine.check_memory(needs)
    for entry in ("1", "GPU-aa"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", entry)
        assert "of 64 on the host" in machine.check_memory(needs)
    monkeypatch.delenv("SLURM_MEM_PER_NODE")
    assert "on the host" in machine.check_memory(workload(Qwen3Config(hidden_size=64, **HEADS), "recipe=l40s"))


def test_an_old_card_is_refused_or_given_fp16(cards):
    cards("GPU-cc, 580.65, 7.0, 32768, 1, Tesla V100")
    with pytest.raises(ConfigError, match="does not run on a Tesla V100"):
        machine.check_gpus(resolve(["recipe=l40s"]))
    cards(T4)
    with pytest.raises(ConfigError, match="has no bf16") as refusal:
        machine.check_gpus(resolve(["recipe=l40s"]))
    advice = str(refusal.value).partition("add: ")[2].split()
    assert machine.check_gpus(resolve(["recipe=l40s", *advice])) == "1 x Tesla T4, 15 GiB, driver 580.65"


def test_an_old_driver_is_refused_before_the_install(cards, tmp_path):
    cards("550.54")
    shutil.copytree(ROOT / "launch", tmp_path / "checkout/launch")
    refused = subprocess.run(["bash", tmp_path / "checkout/launch/grpo_l40s.sh"], capture_output=True, text=True)
    assert refused.returncode == 2 and "Driver 550.54 is too old" in refused.stderr
    assert [path.name for path in (tmp_path / "checkout").iterdir()] == ["launch"]


def test_eval_takes_vllm_by_default_only_beside_a_gpu(cards):
    def policy(*overrides):
        return load_for_play(["minigrid.eval.model=some/model", *overrides], print)[1].eval.policy

    cards()
    assert policy() == "hf"
    cards(L40S)
    assert (policy(), policy("minigrid.eval.policy=hf")) == ("vllm" if is_installed("vllm") else "hf", "hf")


def test_the_forecast_adds_up_the_whole_run():
    first = {"timing_s/step": 90}
    second = {"timing_s/step": 65, "timing_s/save_checkpoint": 5, "timing_s/testing": 48, "val/episodes": 32}
    # 200 s to start, 40 steps of 60, 3 validations of 200 / 32 x 48 = 300, and 8 checkpoints of 5.
    assert forecast(resolve(["recipe=l40s"]), [first, second], 403).startswith(f"about {3540 // 60} min in all")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "ready"), [({}, False), ({"WANDB_MODE": "offline"}, True), ({"WANDB_API_KEY": "a" * 40}, True)]
)
def test_a_missing_wandb_login_is_found_early(tmp_path, variables, ready):
    code = "from minigrid_agentloop.launcher.tracking import check_wandb_login; check_wandb_login()"
    env = {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:1"} | variables
    done = subprocess.run([sys.executable, "-c", code], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode == 0, "Run `wandb login`" in done.stderr) == (ready, not ready)
