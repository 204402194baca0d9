"""GRPO through real vLLM, and then `export` and `eval`, for the families of models that differ from a plain decoder."""

import os
import re

import pytest
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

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
    "shared experts": ("hybrid with experts", []),
    "all weights": ("hybrid with experts", [f"{A}.model.lora_rank=0"]),
    "merged": ("experts", [f"{A}.model.target_modules=[gate_proj,up_proj,down_proj]", f"{A}.model.lora.merge=true"]),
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


def test_a_model_shaped_like_qwen3_5_4b_is_shrunk_and_rehearsed_in_16_bits(tmp_path, templates, quick_start):
    """With its processor and its real template. Only the size of its weights is looked at."""
    folder = tmp_path / "published"
    small = save_family("hybrid", folder).config
    tokenizer = AutoTokenizer.from_pretrained(folder, eos_token="<|im_end|>")
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = (templates / "qwen3_5_think.jinja").read_text()
    pictures = transformers.Qwen2VLImageProcessor(patch_size=16)
    videos = transformers.Qwen3VLVideoProcessor()
    processor = transformers.Qwen3VLProcessor(pictures, tokenizer, videos, chat_template=tokenizer.chat_template)
    processor.save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
    text = {"hidden_size": 2560, "vocab_size": len(tokenizer), "rope_parameters": rope, "tie_word_embeddings": True}
    ids = {name: value for name, value in vars(small).items() if name.endswith("_token_id")}
    transformers.Qwen3_5Config(text_config=text, tie_word_embeddings=True, dtype="bfloat16", **ids).save_pretrained(
        folder
    )
    os.truncate(folder / "model.safetensors", 2**31)

    overrides = ["--rehearse", f"{A}.model.path={folder}", *SHORT, "trainer.total_training_steps=2"]
    run = Run(tmp_path, quick_start, *overrides, launcher="grpo_l40s.sh", sizes=[])
    run.finish()
    assert run.steps == [0, 1, 2] and all(line[GAP] < 0.02 for line in run.metrics[1:])
    assert "they are padded" in (run.out_dir / "train.log").read_text()
    assert command("export", f"minigrid.export.run={run.out_dir}", f"minigrid.out_dir={tmp_path / 'exported'}") == 0
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "exported").chat_template == tokenizer.chat_template
    with vllm_eval(
        tmp_path / "exported", quick_start, f"minigrid.eval.model={run.out_dir}", "minigrid.eval.episodes=2"
    ) as played:
        played.expect_exit(0)


@pytest.mark.parametrize(
    ("family", "loader", "target"),
    [
        ("hybrid", AutoModelForCausalLM, "q_proj"),  # whose names lack `language_model`
        ("hybrid with experts", AutoModelForImageTextToText, "shared_expert_gate"),
    ],
)
def test_eval_with_vllm_refuses_an_adapter_that_vllm_would_pass_over(family, loader, target, tmp_path, quick_start):
    save_family(family, tmp_path / "base")
    with_random_adapter(loader.from_pretrained(tmp_path / "base"), [target]).save_pretrained(tmp_path / "adapter")
    player = [f"minigrid.eval.model={tmp_path / 'base'}", f"minigrid.eval.adapter={tmp_path / 'adapter'}"]
    with vllm_eval(tmp_path, quick_start, *player, *SHORT, "minigrid.eval.episodes=1") as run:
        run.expect_exit(2)
    assert re.search(f"it has no place for .*{target}", run.output) and "Traceback" not in run.output
