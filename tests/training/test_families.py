"""`sft`, its export and `eval`, for the families of models that differ from a plain decoder."""

import pyarrow.parquet as pq
import pytest
import torch
from peft import PeftModel

from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.sampler.allowed import rule_out
from minigrid_agentloop.sampler.loading import placeholder_ids
from tests.support.commands import command, evaluate
from tests.support.families import logits, save_family

pytestmark = pytest.mark.slow
A = "actor_rollout_ref"
RATE = 0.01


def loss_of_each_alone(model, rows):
    losses = []
    for row in rows:
        ids = torch.tensor(row["input_ids"])
        scores = rule_out(logits(model, ids[None])[0, :-1], placeholder_ids(model.config))
        each = torch.nn.functional.cross_entropy(scores, ids[1:], reduction="none")
        losses.append(each[torch.tensor(row["loss_mask"][1:]).bool()])
    return torch.cat(losses).mean().item()


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("hybrid", "all-linear"),
        pytest.param("experts", "all-linear", marks=pytest.mark.long),
        pytest.param("experts", "[q_proj,gate_proj,up_proj,down_proj]", marks=pytest.mark.long),
        pytest.param("tied", "[q_proj,lm_head]", marks=pytest.mark.long),
    ],
)
def test_one_packed_step_of_sft_is_exact_and_is_exported(family, targets, tmp_path, quick_children):
    base = save_family(family, tmp_path / "base")
    task = ["minigrid.levels=GoToObj", "minigrid.prompt.instructions=Go."]
    assert command("demos", *task, "minigrid.demos.episodes=4", f"minigrid.out_dir={tmp_path / 'demos'}") == 0
    run = tmp_path / "sft"
    overrides = [f"{A}.model.path={tmp_path / 'base'}", f"{A}.model.target_modules={targets}"]
    overrides += [f"{A}.model.use_remove_padding=true", "minigrid.sft.batch_size=4", "minigrid.sft.epochs=1"]
    overrides += [f"minigrid.sft.lr={RATE}", f"minigrid.sft.demos={tmp_path / 'demos'}", f"minigrid.out_dir={run}"]
    assert command("sft", *task, *overrides) == 0

    (step,) = read_jsonl(run / "metrics.jsonl")
    assert step["train/lr"] == pytest.approx(RATE)
    alone = loss_of_each_alone(base, pq.read_table(run / "rows.parquet").to_pylist())
    assert step["train/loss"] == pytest.approx(alone, abs=2e-6)

    before = logits(base)
    merged = logits(type(base).from_pretrained(run / "model"))
    assert (merged - before).abs().max() > 0.1
    assert torch.allclose(merged, logits(PeftModel.from_pretrained(base, run / "model/adapter")), atol=1e-4)

    short = ["minigrid.eval.episodes=2", "minigrid.episode.max_turns=2"]
    _, episodes = evaluate(tmp_path / "eval", f"minigrid.eval.model={run}", *short)
    assert len(episodes) == 2
