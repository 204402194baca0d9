"""Both asynchronous modes with real vLLM, whose requests are cut short and taken up again around each update."""

import re
from pathlib import Path

import pytest
from safetensors.torch import load_file

from minigrid_agentloop.storage.run_folder import read_run
from minigrid_agentloop.storage.trained import read_note
from tests.support.commands import command
from tests.support.runs import Run
from tests.support.servers import bundled_server
from tests.support.sockets import beyond_loopback, listeners_of
from tests.support.vllm import TINY_REHEARSAL, needs_vllm

pytestmark = [pytest.mark.slow, pytest.mark.long, needs_vllm]
A = "actor_rollout_ref"
STALENESS, GAP = "training/off_policy/trajectory_staleness_worst/max", "train/logprob_gap"
SMALL = [
    *TINY_REHEARSAL,
    *("precision=fp32", f"{A}.actor.optim.lr=1e-3", "minigrid.reward.weights.wasted=0.3"),
    *("data.train_batch_size=4", f"{A}.rollout.n=4", "minigrid.prompt.instructions=Play.", "minigrid.rows.val=2"),
    *("minigrid.levels=[GoToObjS4,GoToObj]", "minigrid.episode.max_turns=6", "trainer.save_freq=1"),
    *("minigrid.env.outage_timeout=15", "trainer.v1.sampler.max_off_policy_threshold=3"),
    "minigrid.log.train_share=1",
]


@pytest.mark.parametrize("mode", ["colocate_async", "separate_async"])
def test_a_run_outlives_a_restart_stops_on_an_outage_and_resumes(mode, tmp_path, quick_start):
    with bundled_server() as server:
        overrides = [quick_start, f"trainer.v1.trainer_mode={mode}", f"minigrid.env.url={server.url}"]
        run = Run(tmp_path, *overrides, launcher="grpo_l40s.sh", sizes=SMALL)
        with run.started("trainer.total_training_steps=50"):
            run.wait_for_step(1)
            assert beyond_loopback(listeners_of(run)) == set()
            server.kill()
            server.start()
            run.wait_for_step(max(run.steps) + 3)
            server.kill()
            run.expect_exit(1)
        assert f"{server.url} has been unreachable for 15 s" in run.output
        last = int((run.out_dir / "checkpoints/latest_checkpointed_iteration.txt").read_text())
        server.start()
        run.finish(f"trainer.total_training_steps={last + 2}")

    # vLLM keeps its weights through a sleep only where it is sent an adapter for them.
    assert set(re.findall(r"sleep at level (\d)", (run.out_dir / "train.log").read_text())) == {"1"}
    assert f"Resuming from step {last}" in run.output and run.steps == list(range(last + 3))
    trained = [episode for episode in run.episodes if episode["phase"] == "train"]
    assert len(trained) == 16 * (last + 2) and not any(episode["error"] for episode in trained)
    assert len({(episode["level"], episode["seed"]) for episode in trained}) == 4 * (last + 2)  # no task came twice
    steps = run.metrics[1:]
    assert all(line["actor/grad_norm"] > 0 and "rollout_corr/rollout_is_mean" in line for line in steps)
    assert 1 <= max(line[STALENESS] for line in steps) <= 2
    assert steps[-2][GAP] < 1e-4 < max(line["rollout_corr/log_ppl_abs_diff"] for line in steps)
    run.assert_eval_repeats_validation(last + 2, tmp_path / "eval", "minigrid.env.url=null")


def test_in_bf16_an_exports_adapter_is_trained_on_and_reaches_a_separate_sampler(tmp_path, quick_start):
    stored = Path(__file__).resolve().parents[1] / "stored/torch-2.13"
    assert command("export", f"minigrid.export.run={stored}", f"minigrid.out_dir={tmp_path}/first") == 0
    overrides = [
        *("--rehearse", "trainer.v1.trainer_mode=separate_async", f"{A}.model.path={tmp_path}/first"),
        *(f"{A}.rollout.dtype=bfloat16", f"{A}.rollout.n_gpus_per_node=1", "trainer.total_training_steps=2"),
        *("data.train_batch_size=2", f"{A}.rollout.n=4", "minigrid.rows.val=2", "minigrid.reward.weights.wasted=0.3"),
        *(f"{A}.actor.ppo_mini_batch_size=2", f"{A}.actor.optim.lr=2e-5", "minigrid.episode.train_max_turns=4"),
    ]
    run = Run(tmp_path, quick_start, *overrides, launcher="grpo_l40s.sh", sizes=[], env={"ROCR_VISIBLE_DEVICES": "0"})
    with run.started():
        run.wait_for_step(0)
        found = listeners_of(run)
        run.expect_exit(0)
    assert beyond_loopback(found) == set()
    assert read_run(run.out_dir)[A]["model"]["path"] == str(stored / "tiny-model")
    assert run.metrics[1][GAP] < 0.01

    assert command("export", f"minigrid.export.run={run.out_dir}", f"minigrid.out_dir={tmp_path}/second") == 0
    assert read_note(f"{tmp_path}/second")["origin"] == "tiny"
    first, second = (load_file(tmp_path / name / "adapter/adapter_model.safetensors") for name in ("first", "second"))
    # Two steps at the recipe's rate. A new adapter would be much further away.
    assert 0 < max((second[name] - first[name]).abs().max() for name in first) < 1e-4
