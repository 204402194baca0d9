"""Rehearsals of published models through real vLLM: a small one as it is, and a larger one shrunk."""

import json

import pytest
from transformers import AutoTokenizer

from minigrid_agentloop.storage.run_folder import read_run
from tests.support.commands import command
from tests.support.runs import Run
from tests.support.vllm import needs_vllm

pytestmark = [pytest.mark.slow, pytest.mark.long, needs_vllm]
A = "actor_rollout_ref"
GAP = "rollout_corr/log_ppl_abs_diff"
SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def rehearsal(folder, quick_start, model):
    return Run(folder, quick_start, "--rehearse", f"{A}.model.path={model}", launcher="grpo_l40s.sh", sizes=[])


def test_a_small_model_trains_with_its_own_weights(tmp_path, quick_start):
    run = rehearsal(tmp_path, quick_start, SMALL)
    run.finish("trainer.total_training_steps=2")
    assert read_run(run.out_dir)[A]["model"]["path"] == SMALL and not (run.out_dir / "tiny-model").exists()
    assert run.steps == [0, 1, 2]
    assert all(line[GAP] < 1e-4 for line in run.metrics[1:])
    assert all(line["actor/grad_norm"] > 0 for line in run.metrics[1:])


def test_a_large_model_is_shrunk_and_its_rehearsal_resumes_exports_and_evaluates(tmp_path, quick_start):
    run = rehearsal(tmp_path, quick_start, LARGE)
    run.finish("trainer.total_training_steps=2")
    run.finish("trainer.total_training_steps=3")
    assert "Resuming from step 2" in run.output and run.steps == [0, 1, 2, 3]
    assert all(line[GAP] < 0.1 for line in run.metrics[1:]) and "no step had a gradient" not in run.output

    exported = tmp_path / "exported"
    assert command("export", f"minigrid.export.run={run.out_dir}", f"minigrid.out_dir={exported}") == 0
    config = json.loads((exported / "config.json").read_text())
    assert (config["model_type"], config["vocab_size"], config["hidden_size"]) == ("llama", 49152, 64)
    assert AutoTokenizer.from_pretrained(exported).chat_template == AutoTokenizer.from_pretrained(LARGE).chat_template
    assert "base_model" not in (exported / "README.md").read_text()  # it has none of that model's weights
    assert (
        command(
            "eval",
            f"minigrid.eval.model={run.out_dir}",
            "minigrid.eval.episodes=4",
            f"minigrid.out_dir={tmp_path}/eval",
        )
        == 0
    )
