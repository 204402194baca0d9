"""Demonstrations, verl's real SFT trainer, exports, and GRPO from the result."""

import json
import shutil
from statistics import fmean

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.storage.run_folder import read_run
from tests.support.commands import command, evaluate
from tests.support.runs import Run

pytestmark = pytest.mark.slow
A = "actor_rollout_ref"
IDS = torch.arange(5, 40)[None]
PIPELINE = [
    *("minigrid.levels=GoToObjS6", "minigrid.demos.episodes=300", "minigrid.prompt.instructions=Go."),
    *("minigrid.sft.epochs=3", "minigrid.eval.episodes=40", "minigrid.episode.max_turns=12"),
    *("trainer.total_training_steps=1", "data.train_batch_size=4", "minigrid.rows.train=8", "minigrid.rows.val=4"),
    f"{A}.actor.use_kl_loss=true",
    f"{A}.rollout.temperature=3",  # else the fine-tuned model plays a group's episodes alike, and has no gradient
]


@pytest.fixture(scope="module")
def root(tmp_path_factory, quick_children, quick_start):
    root = tmp_path_factory.mktemp("warm") / "a folder"
    assert command("warm-start", *PIPELINE, quick_start, f"minigrid.out_dir={root}") == 0
    return root


def fine_tune(root, name, *overrides, status=0):
    assert command("sft", f"minigrid.sft.demos={root}/demos", f"minigrid.out_dir={root / name}", *overrides) == status
    return root / name


@pytest.fixture(scope="module")
def in_full(root):
    return root / "sft"


LORA = ["minigrid.sft.lora_rank=4", "trainer.n_gpus_per_node=2", "minigrid.sft.epochs=0.3", "minigrid.sft.save_freq=10"]


@pytest.fixture(scope="module")
def with_lora(root):
    return fine_tune(root, "lora", *LORA)


def logits(model):
    with torch.no_grad():
        return model.eval()(IDS).logits


def logits_of_checkpoint(base, shards, ranks, lora_scale):
    """Shards are joined and adapters are added here by hand, with none of the export's code."""
    pieces = [
        torch.load(shards / f"model_world_size_{ranks}_rank_{rank}.pt", weights_only=False) for rank in range(ranks)
    ]
    saved = {name: torch.cat([piece[name]._local_tensor for piece in pieces]) for name in pieces[0]}
    model = AutoModelForCausalLM.from_pretrained(base)
    for name, weight in model.named_parameters():
        lora = f"base_model.model.{name.removesuffix('.weight')}.lora_{{}}.default.weight"
        if lora.format("A") in saved:
            weight.data += lora_scale * saved[lora.format("B")] @ saved[lora.format("A")]
        elif name in saved:
            weight.data = saved[name]
    return logits(model)


def assert_exports_match(run, base, shards, ranks, lora_scale, tmp_path):
    wanted = logits_of_checkpoint(base, shards, ranks, lora_scale)
    assert (wanted - logits(AutoModelForCausalLM.from_pretrained(base))).abs().max() > 0.01
    for form, loader in {"merged": AutoModelForCausalLM, "adapter": AutoPeftModelForCausalLM}.items():
        arguments = [
            "export",
            f"minigrid.export.run={run}",
            f"minigrid.export.format={form}",
            f"minigrid.out_dir={tmp_path / form}",
        ]
        if form == "adapter" and not lora_scale:
            assert command(*arguments) == 2 and not (tmp_path / form).exists()
            continue
        assert command(*arguments) == 0
        assert torch.allclose(logits(loader.from_pretrained(tmp_path / form)), wanted, atol=1e-4)
        assert AutoTokenizer.from_pretrained(tmp_path / form).chat_template
        assert command(*arguments) == 2  # it is not written over


def last_shards(run):
    return run / f"checkpoints/global_step_{(run / 'checkpoints/latest_checkpointed_iteration.txt').read_text()}"


def test_fine_tuning_teaches_the_level_and_its_export_brings_the_prompt(root, in_full, tmp_path):
    losses = [line["train/loss"] for line in read_jsonl(in_full / "metrics.jsonl")]
    assert fmean(losses[-10:]) < fmean(losses[:10]) / 3
    shared = ["minigrid.eval.episodes=40", "minigrid.episode.max_turns=12"]
    before = json.loads((root / "eval/1-untrained/summary.json").read_text())["levels"]
    after, _ = evaluate(tmp_path / "after", f"minigrid.eval.model={in_full / 'model'}", *shared)
    assert after["GoToObjS6"]["success_rate"] >= 0.8 > 0.4 >= before["GoToObjS6"]["success_rate"]
    stored = yaml.safe_load((tmp_path / "after/config.yaml").read_text())
    assert (stored["minigrid"]["prompt"]["instructions"], stored["player"]["kind"]) == ("Go.", "SFT")
    assert (
        str(in_full.parent)
        not in (in_full / "model/README.md").read_text() + (in_full / "model/minigrid.yaml").read_text()
    )


def test_an_export_of_all_weights_matches_its_checkpoint(in_full, tmp_path):
    assert_exports_match(in_full, in_full / "tiny-model", last_shards(in_full), 1, None, tmp_path)


def test_exports_of_a_sharded_adapter_match_its_checkpoint(with_lora, tmp_path):
    assert_exports_match(with_lora, with_lora / "tiny-model", last_shards(with_lora), 2, 64 / 4, tmp_path)


def test_a_resumed_fine_tuning_ends_with_the_same_weights_and_another_is_refused(root, with_lora, capsys):
    cut = shutil.copytree(with_lora, root / "cut")
    shutil.rmtree(cut / "model"), shutil.rmtree(last_shards(cut))
    (cut / "checkpoints/latest_checkpointed_iteration.txt").write_text("10")
    fine_tune(root, "cut", *LORA)
    assert "Resuming from step 10" in capsys.readouterr().out
    steps, models = [], []
    for run in (cut, with_lora):
        steps.append([line["step"] for line in read_jsonl(run / "metrics.jsonl")])
        models.append(logits(AutoModelForCausalLM.from_pretrained(run / "model")))
    assert steps[0] == steps[1] and torch.allclose(*models, atol=1e-4)
    fine_tune(root, "cut", *LORA, "minigrid.sft.lr=0.5", status=2)
    assert "minigrid.sft.lr was" in capsys.readouterr().err


def test_the_pipeline_evaluates_each_stage_and_reports_them_together(root):
    stored = {folder.name: read_run(folder) for folder in sorted(root.glob("eval/*"))}
    assert [run["player"]["kind"] for run in stored.values()] == ["base", "SFT", "SFT+RL", "random", "bot"]
    played = [{(e["level"], e["seed"]) for e in read_jsonl(root / "eval" / name / "episodes.jsonl")} for name in stored]
    assert len(played[0]) == 40 and all(tasks == played[0] for tasks in played)
    for original in ("eval/3-grpo/summary.json", "grpo/metrics.jsonl"):
        assert (root / original.rpartition("/")[2]).read_text() == (root / original).read_text()
    assert json.loads((root / "summary.json").read_text())["overall"]["success_rate"] >= 0.6
    report = (root / "report.html").read_text()
    assert "untrained" in report and "SFT+GRPO" in report


def test_grpo_starts_from_the_fine_tuned_model(root, in_full, tmp_path):
    line, config = list(read_jsonl(root / "grpo/metrics.jsonl"))[1], read_run(root / "grpo")
    assert config[A]["model"]["path"] == str(in_full / "model")
    assert line["actor/grad_norm"] > 0 and line["actor/kl_loss"] == pytest.approx(0, abs=1e-7)  # its own reference
    shards = root / "grpo/checkpoints/global_step_1/actor"
    assert_exports_match(root / "grpo", in_full / "model", shards, 1, 64 / 32, tmp_path)


def test_the_pipeline_stops_at_the_first_stage_that_fails(tmp_path, quick_children, capfd):
    assert command("warm-start", "minigrid.levels=GoToObjj", f"minigrid.out_dir={tmp_path}") == 2
    said = capfd.readouterr()
    assert "Did you mean GoToObj" in said.err and "== demos" in said.out and "== sft" not in said.out
    assert command("warm-start", "minigrid.levels=GoToObj") == 2


def test_a_dry_run_gives_each_stage_its_own_overrides_and_shows_no_secret(tmp_path, capsys):
    words = ["recipe=l40s", f"{A}.model.path=some/model", "minigrid.env.url=https://me:secret@example.org"]
    assert command("warm-start", "--dry-run", "--rehearse", *words, f"minigrid.out_dir={tmp_path}") == 0
    stages = capsys.readouterr().out.splitlines()
    assert ["some/model" in line for line in stages] == [False, True, *[False] * 6]
    assert ["recipe=l40s --rehearse" in line for line in stages] == [False, True, True, *[False] * 5]
    assert ["max_turns=4" in line for line in stages] == [*[False] * 3, *[True] * 5]
    assert all("minigrid.env.url=hidden" in line for line in stages) and not list(tmp_path.iterdir())


@pytest.mark.long
def test_grpo_starts_from_it_by_one_override_and_trains_on_a_long_boss_level(in_full, tmp_path, quick_start):
    run = Run(
        tmp_path,
        quick_start,
        *(f"{A}.model.path={in_full}", f"{A}.actor.use_kl_loss=true", "trainer.total_training_steps=1"),
        *("minigrid.levels=BossLevel", "minigrid.env.max_steps=2000", "minigrid.episode.train_max_turns=300"),
        *("minigrid.context.max_tokens=1024", "minigrid.context.max_turns=null", "minigrid.credit.step_weight=1"),
        *("data.train_batch_size=1", f"{A}.actor.ppo_mini_batch_size=1", f"{A}.rollout.n=2"),
        f"{A}.actor.ppo_max_token_len_per_gpu=1024",
        "minigrid.prompt.constrained=true",
    )
    run.finish()
    line, config = run.metrics[1], yaml.safe_load((run.out_dir / "config.yaml").read_text())
    assert (
        config[A]["model"]["path"] == str(in_full / "model") and config["minigrid"]["prompt"]["instructions"] == "Go."
    )
    assert line["actor/kl_loss"] == pytest.approx(0, abs=1e-7)  # the reference is the model that it began with
    assert line["rollout_corr/log_ppl_abs_diff"] < 1e-5  # the trainer is under the sampler's limit
    assert all(turn["action"] in turn["probabilities"] for episode in run.episodes for turn in episode["turns"])
    assert max(len(episode["turns"]) for episode in run.played(1)) == 300
    assert line["actor/grad_norm"] > 0 and 800 < line["response_length/max"] < 1024
    assert_exports_match(run.out_dir, in_full / "model", run.checkpoint(1) / "actor", 1, 64 / 32, tmp_path)
    layouts = json.loads((tmp_path / "merged/trained_layouts.json").read_text())["levels"]
    assert layouts.keys() == {"GoToObjS6", "BossLevel"}
