"""Real runs with the four imitation methods."""

import re
import shutil

import pytest
import torch

from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.models.shards import read_weights
from tests.support.browser import needs_chromium, opened
from tests.support.runs import Run
from tests.support.vllm import TINY_REHEARSAL, needs_vllm

pytestmark = pytest.mark.slow
A = "actor_rollout_ref"
METHODS = ("shortcut", "frontier", "hindsight", "teacher")
ALL_FOUR = [
    *(f"minigrid.imitation.weights.{method}=1" for method in METHODS),
    *("minigrid.levels=GoToLocalS6N4", "minigrid.rows.train=32", "data.train_batch_size=8"),
    *("minigrid.episode.max_turns=8", "minigrid.episode.train_max_turns=8", "minigrid.log.tokens_every=1"),
]
THREE_STEPS = [*ALL_FOUR, "minigrid.prompt.constrained=true", "trainer.total_training_steps=3"]


def assert_each_method_was_trained_on(run):
    lines = [line for line in run.metrics if line["step"]]
    for method in METHODS:
        for count in ("found", "steps", "tokens"):
            assert sum(line[f"imitation/{method}/{count}"] for line in lines) > 0, (method, count)
    gaps = [line["train/logprob_gap"] for line in lines if "train/logprob_gap" in line]  # a stale batch has none
    assert max(gaps) < 1e-4 < min(line["actor/grad_norm"] for line in lines)


@pytest.fixture(scope="module")
def clean(tmp_path_factory, quick_start):
    """It would go on for longer, if its second step did not reach the target."""
    run = Run(tmp_path_factory.mktemp("clean"), quick_start, *THREE_STEPS, "minigrid.rows.val=20")
    run.finish("minigrid.stop_at=0.01")
    return run


def test_each_method_finds_episodes_which_are_imitated_again_in_the_next_step(clean):
    assert_each_method_was_trained_on(clean)
    _, first, second = clean.metrics[:3]
    for method in METHODS:
        found = first[f"imitation/{method}/found"] + second[f"imitation/{method}/found"]
        assert second[f"imitation/{method}/episodes"] == found


def test_a_run_ends_at_its_target_and_stays_ended(clean):
    assert clean.steps == [0, 1, 2] and clean.checkpoint(2).exists()
    clean.finish("minigrid.stop_at=0.01")
    assert "Raise minigrid.stop_at" in clean.output


def test_a_run_without_checkpoints_stays_ended_at_its_target_too(clean, tmp_path, quick_start):
    run = Run(tmp_path, quick_start, *THREE_STEPS, "minigrid.rows.val=20", "trainer.save_freq=-1")
    shutil.copytree(clean.out_dir, run.out_dir, ignore=shutil.ignore_patterns("checkpoints"))
    config = run.out_dir / "config.yaml"
    config.write_text(re.sub(r"(?m)^  save_freq: .*", "  save_freq: -1", config.read_text()))
    run.finish("minigrid.stop_at=0.01")
    assert "Raise minigrid.stop_at" in run.output and run.metrics == clean.metrics


@needs_chromium
def test_the_report_shows_an_imitated_episode_beside_its_source(clean):
    assert {group.get("imitation") for group in read_jsonl(clean.out_dir / "groups.jsonl")} == {None, *METHODS}
    with opened((clean.out_dir / "report.html").as_uri(), 1280) as page:
        label = next(text for text in page.locator("#group option").all_text_contents() if "hindsight" in text)
        page.select_option("#group", label=label)
        played, imitated = page.locator(".member").all_text_contents()
        assert played.startswith("Played.") and imitated.startswith("Imitated by hindsight.")


@pytest.mark.long
def test_a_killed_and_resumed_run_equals_a_clean_one(tmp_path_factory, quick_start):
    whole, killed = (Run(tmp_path_factory.mktemp(name), quick_start, *THREE_STEPS) for name in ("whole", "killed"))
    whole.finish()
    with killed.started():
        killed.wait_for_step(1)
    killed.finish()
    assert "Resuming from step" in killed.output and killed.episodes == whole.episodes
    weights = [read_weights(run.checkpoint(3) / "actor") for run in (whole, killed)]
    assert all(torch.equal(weights[0][name], weights[1][name]) for name in weights[0])


@needs_vllm
@pytest.mark.long
@pytest.mark.parametrize("mode", [[], ["trainer.v1.trainer_mode=colocate_async", "minigrid.prompt.constrained=true"]])
def test_the_l40s_recipe_trains_with_all_four(tmp_path, quick_start, mode):
    overrides = [*TINY_REHEARSAL, "precision=fp32", "minigrid.prompt.instructions=Play.", *ALL_FOUR, *mode]
    run = Run(tmp_path, quick_start, *overrides, launcher="grpo_l40s.sh", sizes=[])
    run.finish()
    assert_each_method_was_trained_on(run)
