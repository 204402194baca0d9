"""GRPO through real vLLM, and then `export` and `eval`, for the families of models that differ from a plain decoder."""

import pytest

from tests.support.commands import command
from tests.support.families import logits, save_family, with_random_adapter
from tests.support.runs import Run
from tests.support.vllm import needs_vllm, vllm_eval

pytestmark = [pytest.mark.slow, pytest.mark.long, needs_vllm]
A = "actor_rollout_ref"
GAP = "rollout_corr/log_ppl_abs_diff"
SHORT = ["minigrid.prompt.instructions=Play.", "minigrid.episode.max_turns=3", "minigrid.context.max_tokens=1024"]
# Large updates, so that a part of the adapter that vLLM lacked would show in the gap.
TWO_STEPS = ["trainer.total_training_steps=2", f"{A}.actor.optim.lr=1e-2", f"{A}.actor.optim.lr_warmup_steps=0"]
CASES = {
    "hybrid": ("hybrid", []),
    "experts": ("experts", []),
    "trained experts": ("hybrid with experts", [f"{A}.model.lora_rank=0"]),
    "tied": ("tied", [f"{A}.model.target_modules=[q_proj,lm_head]"]),
}


@pytest.mark.parametrize("case", CASES)
def test_vllm_keeps_up_with_the_trainer_and_the_export_plays_alike(case, tmp_path, quick_start):
    family, overrides = CASES[case]
    base = save_family(family, tmp_path / "base")
    overrides = ["--rehearse", f"{A}.model.path={tmp_path / 'base'}", *SHORT, *TWO_STEPS, *overrides]
    run = Run(tmp_path, quick_start, *overrides, launcher="grpo_l40s.sh", sizes=[])
    run.finish()
    assert run.steps == [0, 1, 2]
    assert all(line[GAP] < 1e-5 < line["actor/grad_norm"] for line in run.metrics[1:])

    exported = tmp_path / "exported"
    assert command("export", f"minigrid.export.run={run.out_dir}", f"minigrid.out_dir={exported}") == 0
    assert (logits(type(base).from_pretrained(exported)) - logits(base)).abs().max() > 0.1
    run.assert_eval_repeats_validation(2, tmp_path / "eval")


def test_eval_with_vllm_refuses_an_adapter_that_vllm_would_pass_over(tmp_path, quick_start):
    from transformers import AutoModelForCausalLM

    save_family("hybrid", tmp_path / "base")
    text_only = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    with_random_adapter(text_only, ["q_proj"]).save_pretrained(tmp_path / "adapter")
    player = [f"minigrid.eval.model={tmp_path / 'base'}", f"minigrid.eval.adapter={tmp_path / 'adapter'}"]
    with vllm_eval(tmp_path, quick_start, *player, *SHORT, "minigrid.eval.episodes=1") as run:
        run.expect_exit(2)
    assert "it has no place for model.layers.1" in run.output and "Traceback" not in run.output
