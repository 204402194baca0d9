"""The training step in real runs: the examples' methods, stale groups, a dead worker, and that it learns."""

import asyncio
from collections import defaultdict
from statistics import fmean

import pytest
import torch

from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.models.shards import read_weights
from tests.support.gradients import gradient
from tests.support.proxy import Proxy
from tests.support.runs import Run, adam
from tests.support.servers import ROOT

pytestmark = pytest.mark.slow
A = "actor_rollout_ref"


@pytest.fixture(scope="module")
def with_methods(tmp_path_factory, quick_start):
    """One update with the examples' estimator and imitation. It is then resumed for another."""
    overrides = [
        *("minigrid.levels=GoToObjS4", "minigrid.episode.train_max_turns=16", f"{A}.actor.ppo_mini_batch_size=4"),
        f"{A}.rollout.temperature=0.5",  # at 1 some replies are garbled, and their text does not give back their tokens
        f"{A}.actor.optim.clip_grad=1e6",
        f"minigrid.credit.function={ROOT}/examples/turn_credit.py:credit",
        f"+minigrid.imitation.functions.best={ROOT}/examples/imitate_best.py:best",
        *("+minigrid.imitation.weights.best=0.2", "trainer.val_before_train=false", "trainer.test_freq=-1"),
        *("algorithm.rollout_correction.rollout_is=token", "minigrid.log.tokens_every=1"),
        # These add columns to the batch. At the first step they change no gradient.
        f"{A}.actor.use_kl_loss=true",
        "algorithm.rollout_correction.rollout_rs=token_k1",
        "algorithm.rollout_correction.rollout_rs_threshold=0.5_2.0",
        f"{A}.model.external_lib=json",  # which must not take our engine's place
        "trainer.rollout_data_dir=dumps",
    ]
    run = Run(tmp_path_factory.mktemp("methods"), quick_start, *overrides)
    run.finish("trainer.total_training_steps=1")
    run.finish("trainer.total_training_steps=2")
    return run


def credit_on_paper(episodes):
    """The example's estimator: a turn's return, less the mean of the earlier ones at that turn."""
    earlier, weighted = defaultdict(list), []
    for episode in episodes:
        rewards, weights = [turn["reward"] for turn in episode["turns"]], []
        for index in range(len(rewards)):
            value = sum(0.9**later * reward for later, reward in enumerate(rewards[index:]))
            weights.append(value - fmean(earlier[index] or [0]))
            earlier[index].append(value)
        weighted.append((episode, weights))
    return weighted


def test_the_gradient_is_the_estimators_mean_plus_the_weight_times_the_imitations(with_methods):
    run, played = with_methods, with_methods.played(1)
    leaders = [max(played[start : start + 4], key=lambda each: each["reward"]) for start in range(0, 16, 4)]
    best = [(episode, [0.2] * len(episode["turns"])) for episode in leaders if episode["success"]]
    assert run.metrics[0]["imitation/best/episodes"] == len(best) > 0

    saved, terms = read_weights(run.checkpoint(1) / "actor"), []
    for weighted in (credit_on_paper(played), best):
        whole, tokens = gradient(run.out_dir / "tiny-model", "Complete the mission.", weighted, temperature=0.5)
        pieces = []
        for name in (name for name in saved if "lora_B" in name):  # B starts at 0, so A has no gradient yet
            base = name.removeprefix("base_model.model.").replace(".lora_B.default", "")
            pieces.append((64 / 32 * whole[base] @ saved[name.replace("lora_B", "lora_A")].T / tokens).flatten())
        terms.append(torch.cat(pieces))
    moments = [each["exp_avg"].to_local().flatten() for each in adam(run, 1).values()]
    found = -10 * torch.cat([each for each in moments if each.any()])
    assert torch.dist(found, sum(terms)) < 0.01 * min(term.norm() for term in terms)
    assert run.metrics[0]["train/logprob_gap"] < 1e-5
    assert run.metrics[0]["rollout_corr/rollout_is_min"] > 0.999


def test_verls_dump_and_metrics_describe_the_batch(with_methods):
    line, dumped = with_methods.metrics[0], list(read_jsonl(with_methods.out_dir.parent / "dumps/1.jsonl"))
    assert len(dumped) == line["train/rows"] and all("Mission: go to" in row["input"] for row in dumped)
    assert max(row["score"] for row in dumped) == pytest.approx(line["critic/score/max"])
    mean_length = line["prompt_length/mean"] + line["response_length/mean"]
    assert line["perf/total_num_tokens"] == pytest.approx(len(dumped) * mean_length, abs=1)


def test_a_resume_keeps_what_the_estimator_has_counted(with_methods):
    run = with_methods
    group = next(group for group in read_jsonl(run.out_dir / "groups.jsonl") if group["step"] == 2)
    logged = [each["advantages"][-1] for member in group["episodes"] for each in member["sequences"]]
    wanted = [value for _, weights in credit_on_paper(run.played(1) + run.played(2))[16:20] for value in weights]
    logged, wanted = torch.tensor(logged), torch.tensor(wanted)
    assert "Resuming from step 1" in run.output and "UserWarning" not in run.output  # of a chart with no curve
    assert torch.allclose(logged / logged.norm(), wanted / wanted.norm(), atol=1e-3)


def test_a_late_group_is_dropped_and_a_dead_worker_ends_the_run(tmp_path, server_url, in_background, quick_start):
    proxy = in_background(Proxy(int(server_url.rpartition(":")[2])))
    (tmp_path / "fatal.py").write_text(
        f"import os\ndef part(episode):\n    return os._exit(1) if os.path.exists('{tmp_path}/die') else 0"
    )
    overrides = [
        *(f"minigrid.env.url={proxy.url}", "trainer.v1.trainer_mode=colocate_async", "minigrid.rows.train=256"),
        *("trainer.v1.sampler.max_off_policy_strategy=drop", "trainer.v1.sampler.max_off_policy_threshold=2"),
        *(f"+minigrid.reward.functions.fatal={tmp_path}/fatal.py:part", "+minigrid.reward.weights.fatal=1"),
        *("trainer.total_training_steps=60", "trainer.val_before_train=false", "trainer.test_freq=-1"),
    ]
    run, held = Run(tmp_path, quick_start, *overrides), []

    async def until_step_3():
        while 3 not in run.steps:
            await asyncio.sleep(0.2)

    def hold_one_episode(data):
        if held or b'"step_idx":1,' not in data:
            return "pass"
        held.append(data)
        return until_step_3()

    with run.started():
        run.wait_for(lambda: "Starting" in run.output)
        proxy.fate = hold_one_episode
        run.wait_for(lambda: any(line["train/stale_groups"] for line in run.metrics[3:]))
        (tmp_path / "die").touch()
        run.expect_exit(1)
    assert "Error: An episode worker died" in run.output
    for line in run.metrics:
        assert line["train/episodes"] == 16 and line["train/errors"] == 0
        assert line["training/off_policy/trajectory_staleness_worst/max"] <= 1


@pytest.mark.long
def test_two_runs_share_a_machine_and_held_out_success_rises(tmp_path, quick_start):
    """Both begin with one seed, so they play the same episodes unless one disturbs the other."""
    (tmp_path / "other").mkdir()
    sizes = [
        "minigrid.levels=GoToObjS4",
        "minigrid.rows.train=64",
        "minigrid.rows.val=40",
        "minigrid.episode.max_turns=3",
    ]
    sizes += ["minigrid.episode.train_max_turns=3", "trainer.test_freq=12"]
    run = Run(tmp_path, quick_start, "trainer.total_training_steps=12", sizes=sizes)
    other = Run(tmp_path / "other", quick_start, "trainer.total_training_steps=2", sizes=sizes)
    with run.started(), other.started():
        other.expect_exit(0)
        run.expect_exit(0)
    assert other.played(2) == run.played(2) != []
    assert run.metrics[-1]["val/success"] > run.metrics[0]["val/success"] + 0.3
