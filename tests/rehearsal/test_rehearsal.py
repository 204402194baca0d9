"""The GPU launchers with real vLLM on a CPU: its server, its cache, sleep and wake, and both kinds of weight sync."""

import json
import re
import shutil

import pytest
import torch

from minigrid_agentloop.launcher import smoke
from minigrid_agentloop.models.shards import read_weights
from tests.support.commands import command, evaluate
from tests.support.forking import stand_in_of
from tests.support.runs import Run
from tests.support.sockets import beyond_loopback, listeners_of, outer_interface
from tests.support.vllm import TINY_REHEARSAL, least_prefill, needs_vllm, vllm_eval

pytestmark = [pytest.mark.slow, needs_vllm]
A = "actor_rollout_ref"
GAP = "rollout_corr/log_ppl_abs_diff"
CACHE_BLOCKS, VALIDATED, TURNS = 64, 16, 6
# Large updates, so that weights which are a step behind differ by far more than the limit.
EXACT = [*TINY_REHEARSAL, "precision=fp32", f"{A}.actor.optim.lr=3e-3", "minigrid.reward.weights.wasted=0.3"]
SHORT_PROMPT = "minigrid.prompt.instructions=Play."
DROP_THE_FOURTH_SYNC = """
from verl.workers.rollout.vllm_rollout import ServerAdapter

send = ServerAdapter.update_weights

async def drop_one(self, weights, global_steps, **options):
    if global_steps == 4:  # vLLM counts the sync and forgets its cache, as if it had the weights
        await self.server_handle.clear_kv_cache.remote()
        await self.server_handle.set_global_steps.remote(global_steps)
    else:
        await send(self, weights, global_steps=global_steps, **options)

ServerAdapter.update_weights = drop_one
"""


def assert_the_sampler_kept_up(run, steps):
    assert run.steps == list(range(steps + 1))
    for line in run.metrics[1:]:
        assert line[GAP] < 1e-4 < line["actor/grad_norm"]


@pytest.fixture(scope="module")
def l40s(tmp_path_factory, quick_start):
    """Three steps, and then a resume in which one sync is lost."""
    folder = tmp_path_factory.mktemp("l40s")
    (folder / "trl").mkdir()  # verl would take it for the package
    (folder / "drop_sync.py").write_text(DROP_THE_FOURTH_SYNC)
    # As in a shell that Slurm started, on a cluster that names its interface.
    site = {"ROCR_VISIBLE_DEVICES": "0", "GLOO_SOCKET_IFNAME": outer_interface() or "lo"}
    run = Run(
        folder,
        quick_start,
        *EXACT,
        SHORT_PROMPT,
        *(f"minigrid.rows.val={VALIDATED}", f"minigrid.episode.max_turns={TURNS}", "minigrid.context.max_tokens=256"),
        f"+{A}.rollout.engine_kwargs.vllm.num_gpu_blocks_override={CACHE_BLOCKS}",
        f"{A}.rollout.max_num_batched_tokens=64",  # so that prompts are read in pieces
        f"{A}.rollout.max_num_seqs=64",
        "trainer.logger=[console,wandb]",
        f"{A}.model.external_lib=drop_sync",
        launcher="grpo_l40s.sh",
        sizes=[],
        env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **site},
    )
    with run.started():
        run.wait_for_step(0)
        run.listeners = listeners_of(run)
        run.expect_exit(0)
    run.first_output = run.output
    with run.started("trainer.total_training_steps=6"):
        run.expect_exit(1)
    return run


def test_the_l40s_launcher_trains_through_vllm_and_resumes(l40s):
    assert_the_sampler_kept_up(l40s, steps=4)
    assert "Resuming from step 3" in l40s.output
    assert [line["step"] for line in l40s.metrics if line.get("val/episodes") == VALIDATED] == [0, 3]
    assert "model.path: Qwen/Qwen3-4B -> tiny" in l40s.first_output
    assert json.loads((l40s.out_dir / "tiny-model/config.json").read_text())["architectures"] == ["Qwen3ForCausalLM"]
    log = (l40s.out_dir / "train.log").read_text()
    assert set(re.findall(r"vLLM on a CPU: ([\w ]+\d)", log)) == {"model runner V2", "sleep at level 1"}


def test_a_run_on_one_machine_listens_on_loopback_only(l40s):
    assert beyond_loopback(l40s.listeners) == set()
    names = " ".join(name for name, _, _ in l40s.listeners)
    for part in ("gcs_server", "raylet", "TransferQ", "SimpleStor", "ray::Worker", "ray::Server"):
        assert part in names
    if not outer_interface():
        pytest.skip("this machine has only a loopback address, so a socket on the node's own would pass")


def test_vllms_compile_cache_is_on(l40s):
    started_with = re.search(r"ray init kwargs: .*", (l40s.out_dir / "train.log").read_text())[0]
    assert "'VLLM_DISABLE_COMPILE_CACHE': '0'" in started_with


def test_one_dropped_sync_stops_the_run_before_the_update(l40s):
    gap = re.search(r"log-probs differ by (\S+), over minigrid.max_logprob_gap", l40s.output)
    assert float(gap[1]) > 1e-3 and max(l40s.steps) == 4


def test_a_resume_goes_on_in_the_same_wandb_run(l40s):
    started = [folder.name.split("-", 3)[-1] for folder in l40s.out_dir.glob("wandb/offline-run-*")]
    assert started == [(l40s.out_dir / "wandb-id").read_text()] * 2


def test_validation_keeps_its_episodes_in_a_small_cache(l40s):
    least = least_prefill(l40s, step=0)
    assert least > 1.5 * 16 * CACHE_BLOCKS  # they do not all fit
    assert least <= l40s.metrics[0]["val/prefilled_tokens"] <= 1.5 * least


def test_the_export_plays_in_vllm_as_it_was_validated(l40s, tmp_path, quick_start):
    """In fp32, as it was exported, and on the same small cache."""
    assert command("export", f"minigrid.export.run={l40s.out_dir}", f"minigrid.out_dir={tmp_path}/model") == 0
    overrides = [f"minigrid.eval.model={tmp_path}/model", f"minigrid.eval.episodes={VALIDATED}"]
    cache = f"+minigrid.eval.vllm_args.num_gpu_blocks_override={CACHE_BLOCKS}"
    with vllm_eval(tmp_path, quick_start, *overrides, cache) as played:
        played.expect_exit(0)
    turns = [{e["seed"]: e["turns"] for e in episodes} for episodes in (played.episodes, l40s.played(3, "val"))]
    assert turns[0] == turns[1]
    prefilled = int(re.search(r"vLLM prefilled ([\d,]+)", played.output)[1].replace(",", ""))
    assert prefilled <= 1.5 * least_prefill(l40s, step=3)


def test_a_reply_that_ends_with_a_second_end_token_is_whole(l40s, tmp_path):
    from transformers import AutoTokenizer

    model = shutil.copytree(l40s.out_dir / "tiny-model", tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    ends = [tokenizer.encode(action)[-1] for action in ("turn right", "go forward", "pickup", "toggle")]
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokenizer.eos_token_id, *ends]}))
    overrides = ["minigrid.eval.episodes=8", "minigrid.episode.max_turns=4", "minigrid.eval.temperature=1"]
    _, episodes = evaluate(tmp_path / "eval", f"minigrid.eval.model={model}", SHORT_PROMPT, *overrides)
    ended_early = [turn for episode in episodes for turn in episode["turns"] if turn["reply"] in ("", "turn", "go")]
    assert len(ended_early) > 4 and not any(turn["cut_off"] for turn in ended_early)


@pytest.mark.long
def test_node8_syncs_all_weights_to_vllm_over_two_ranks(tmp_path, quick_start):
    smaller = ["data.train_batch_size=4", f"{A}.actor.ppo_mini_batch_size=2", "minigrid.rows.val=2", SHORT_PROMPT]
    run = Run(tmp_path, quick_start, *EXACT, *smaller, launcher="grpo_cluster.sh", sizes=[])
    with run.started():
        run.wait_for_step(0)
        assert beyond_loopback(listeners_of(run)) == set()
        run.expect_exit(0)
    assert_the_sampler_kept_up(run, steps=3)
    assert "sleep at level 2" in (run.out_dir / "train.log").read_text()
    assert len(list(run.checkpoint(3).glob("actor/model_world_size_2_rank_*.pt"))) == 2
    weights = read_weights(run.checkpoint(3) / "actor")
    assert not any("lora" in name for name in weights) and {each.dtype for each in weights.values()} == {torch.float32}
    run.assert_eval_repeats_validation(3, tmp_path / "eval")


@pytest.mark.long
def test_constrained_choice_among_skills_is_the_same_in_vllm_and_the_trainer(tmp_path, quick_start):
    game = ["minigrid.env.actions=skills", "minigrid.levels=PutNextLocal", "minigrid.prompt.constrained=true"]
    smaller = ["data.train_batch_size=2", "minigrid.rows.val=4", "minigrid.episode.max_turns=4", SHORT_PROMPT]
    entropy = f"{A}.actor.entropy_coeff=0.01"  # a gradient even in a step whose rewards are all equal
    run = Run(tmp_path, quick_start, *EXACT, *game, *smaller, entropy, launcher="grpo_l40s.sh", sizes=[])
    run.finish()
    assert_the_sampler_kept_up(run, steps=3)
    assert {line["train/unreadable"] for line in run.metrics[1:]} == {0}

    assert command("export", f"minigrid.export.run={run.out_dir}", f"minigrid.out_dir={tmp_path}/model") == 0
    overrides = [f"minigrid.eval.model={tmp_path}/model", "minigrid.eval.episodes=4"]
    (tmp_path / "vllm").mkdir()
    with vllm_eval(tmp_path / "vllm", quick_start, *overrides) as played:
        played.expect_exit(0)
    first_turns = [
        {episode["seed"]: episode["turns"][0]["probabilities"] for episode in episodes}
        for episodes in (played.episodes, evaluate(tmp_path / "hf", *overrides)[1])
    ]
    for seed, by_vllm in first_turns[0].items():
        assert len(by_vllm) > 1 and by_vllm == pytest.approx(first_turns[1][seed], abs=2e-4)


@pytest.mark.long
def test_a_smoke_test_in_the_recipes_own_bf16_reports_and_leaves_nothing(tmp_path, quick_start, capsys, monkeypatch):
    monkeypatch.setattr(smoke, "MAIN_PPO", [stand_in_of([quick_start]), *smoke.MAIN_PPO[1:]])
    overrides = ["recipe=l40s", f"minigrid.out_dir={tmp_path}/run", "trainer.total_training_steps=40", SHORT_PROMPT]
    overrides += ["data.train_batch_size=2", "actor_rollout_ref.rollout.n=4"]
    assert command("doctor", "--smoke", *TINY_REHEARSAL, quick_start, *overrides) == 0
    said = capsys.readouterr().out
    assert 1 < float(re.search(r"peak +(\S+) GiB on the host", said)[1]) < 20
    gaps = re.search(r"gap +(\S+), then (\S+); the limit is 0.1", said).groups()
    assert all(1e-5 < float(gap) < 0.02 for gap in gaps)
    assert re.search(r"time +about .* 40 x .* for steps, 3 x .* for validation and 8 x", said)
    assert not list(tmp_path.iterdir())
