"""A tiny vision model that acts by tool calls, from demonstrations to an export."""

import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

from minigrid_agentloop.files import read_jsonl
from tests.support.commands import command
from tests.support.runs import Run
from tests.support.vllm import needs_vllm, vllm_eval

pytestmark = pytest.mark.slow
GAP = "train/logprob_gap"
SPLIT = ["minigrid.context.max_turns=2", "minigrid.context.keep_turns=1"]


@pytest.mark.long
def test_pictures_and_tool_calls_go_through_every_stage(tmp_path, quick_start, quick_children):
    demos, sft, exported = (tmp_path / name for name in ("demos", "sft", "exported"))
    game = ["minigrid.levels=GoToObjS4", "minigrid.env.view=image", "minigrid.prompt.format=tool"]
    wanted = ["minigrid.demos.episodes=20", "minigrid.rows.val=5", "minigrid.demos.chat=messages"]
    assert command("demos", *game, *wanted, f"minigrid.out_dir={demos}") == 0
    chat = next(read_jsonl(demos / "chat.jsonl"))
    assert chat["tools"] and "image_url" in chat["messages"][1]["content"][0] and chat["messages"][2]["tool_calls"]
    assert "base64" not in (demos / "episodes.jsonl").read_text()
    assert command("sft", f"minigrid.sft.demos={demos}", "minigrid.sft.lr=1e-4", *SPLIT, f"minigrid.out_dir={sft}") == 0

    run = Run(tmp_path, quick_start, f"actor_rollout_ref.model.path={sft}", "trainer.total_training_steps=2")
    run.finish()
    for line in run.metrics[1:]:
        assert line[GAP] < 1e-4 < line["actor/grad_norm"] and line["train/unreadable"] < 0.5
    assert max(len(episode["turns"]) for episode in run.played(2)) > 2
    run.assert_eval_repeats_validation(2, tmp_path / "eval")

    assert command("export", f"minigrid.export.run={run.out_dir}", f"minigrid.out_dir={exported}") == 0
    assert AutoModelForImageTextToText.from_pretrained(exported).config.model_type == "qwen3_vl"
    assert AutoProcessor.from_pretrained(exported).image_processor.patch_size == 4


def test_doctor_refuses_a_text_model(smollm_folder, capsys):
    assert command("doctor", "minigrid.env.view=image", f"actor_rollout_ref.model.path={smollm_folder}") == 2
    assert "this is llama" in capsys.readouterr().err


@needs_vllm
@pytest.mark.long
@pytest.mark.parametrize("architecture", ["qwen3_vl", "qwen2_5_vl"])
def test_vllm_and_the_trainer_agree_on_pictures(tmp_path, quick_start, architecture):
    overrides = ["recipe=l40s_vision", "--rehearse", "precision=fp32", f"minigrid.tiny.architecture={architecture}"]
    overrides += ["actor_rollout_ref.actor.optim.lr=3e-3", "minigrid.prompt.instructions=Play.", *SPLIT]
    overrides += [f"actor_rollout_ref.model.use_remove_padding={architecture == 'qwen3_vl'}"]
    run = Run(tmp_path, quick_start, *overrides, "trainer.total_training_steps=2", launcher="grpo_l40s.sh")
    run.finish()
    assert all(line[GAP] < 1e-4 < line["actor/grad_norm"] for line in run.metrics[1:]) and run.steps == [0, 1, 2]
    (tmp_path / "eval").mkdir()
    in_fp32 = "+minigrid.eval.vllm_args.dtype=float32"
    with vllm_eval(tmp_path / "eval", quick_start, f"minigrid.eval.model={run.out_dir}", in_fp32) as evaluation:
        evaluation.expect_exit(0)
    turns = [{each["seed"]: each["turns"] for each in played} for played in (evaluation.episodes, run.played(2, "val"))]
    assert turns[0] == turns[1]
