"""verl's real trainer, with Ray, a server and the tiny model. Each start takes about a minute."""

import os
import shutil
import signal
from collections import defaultdict
from statistics import fmean

import pytest
import torch
import yaml

from minigrid_agentloop import read_episodes
from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.models.shards import read_weights
from tests.support.browser import needs_chromium, opened
from tests.support.commands import evaluate
from tests.support.gradients import policy_gradient
from tests.support.proxy import Proxy
from tests.support.runs import Run, adam, first_moments, with_broken
from tests.support.servers import bundled_server, other_server
from tests.support.tasks import first_seeds

pytestmark = pytest.mark.slow
A = "actor_rollout_ref"
GAP = "rollout_corr/log_ppl_abs_diff"
ONE_UPDATE = [
    *("minigrid.levels=GoToObjS4", "minigrid.episode.train_max_turns=2", f"{A}.rollout.n=2"),  # so some groups tie
    *("data.train_batch_size=8", f"{A}.actor.ppo_mini_batch_size=8"),
    f"{A}.actor.ppo_max_token_len_per_gpu=256",
    "minigrid.context.max_tokens=256",  # so there are micro-batches
    f"{A}.rollout.temperature=0.5",  # at 1 some replies are garbled, and their text does not give back their tokens
]


def adapter(run, step):
    state = torch.load(run.checkpoint(step) / "actor/model_world_size_1_rank_0.pt", weights_only=False)
    return torch.cat([tensor.to_local().flatten() for name, tensor in sorted(state.items()) if "lora_B" in name])


SEVEN_STEPS = [
    *("minigrid.levels=[GoToObjS4,empty-5x5]", "minigrid.context.max_turns=2", "minigrid.context.keep_turns=1"),
    *(f"{A}.actor.optim.lr=3e-4", "data.val_batch_size=3", "trainer.total_training_steps=7"),
    *("trainer.max_actor_ckpt_to_keep=null", "trainer.log_val_generations=2", "minigrid.log.tokens_every=1"),
]


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, quick_start):
    """Two levels and the bundled server: stopped by Ctrl-C, killed in the middle of a save, and then finished.

    It also shows that a text run trains beside a torchvision that does not load.
    """
    folder = tmp_path_factory.mktemp("resumed")
    run = Run(folder, *SEVEN_STEPS, env=with_broken("torchvision", folder))
    with run.started():
        run.wait_for_step(2)
        assert len(run.processes()) > 8
        run.process.send_signal(signal.SIGINT)
        run.expect_exit(130)
    run.before_resume = run.metrics[:2]

    # As if it had stopped between the save of step 2 and its validation, and any later checkpoint had been deleted.
    metrics = run.out_dir / "metrics.jsonl"
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:2]))
    for step in range(3, 8):
        shutil.rmtree(run.checkpoint(step), ignore_errors=True)

    # Writing to a pipe that nobody reads holds the save of step 6 after the weights, and before the marker.
    pipe = run.checkpoint(6) / "data.pt"
    pipe.parent.mkdir()
    os.mkfifo(pipe)
    with run.started(quick_start):
        run.wait_for((run.checkpoint(6) / "actor/model_world_size_1_rank_0.pt").exists)
    pipe.unlink()
    run.finish(quick_start)
    return run


@pytest.mark.long
def test_one_seed_gives_one_run_however_often_it_is_stopped(resumed, tmp_path, quick_start):
    twin = Run(tmp_path, quick_start, *SEVEN_STEPS)
    twin.finish()
    assert twin.episodes == resumed.episodes and torch.equal(adapter(twin, 7), adapter(resumed, 7))


def test_a_run_resumes_and_logs_each_step_once(resumed):
    assert "Resuming from step 5" in resumed.output
    assert resumed.steps == list(range(8)) and resumed.metrics[:2] == resumed.before_resume
    assert [sum((e["step"], e["phase"]) == (step, "train") for e in resumed.episodes) for step in range(8)] == [0] + [
        16
    ] * 7
    first_epoch = [(e["level"], e["seed"]) for e in resumed.episodes if e["phase"] == "train" and e["step"] <= 4]
    assert len(set(first_epoch)) == 16  # the rows went on where they had stopped
    assert yaml.safe_load((resumed.out_dir / "config.yaml").read_text())["minigrid"]["levels"] == [
        "GoToObjS4",
        "Empty-5x5",
    ]


def test_weights_change_and_the_sampler_keeps_up(resumed):
    weights = [adapter(resumed, step) for step in range(1, 8)]
    assert all((after - before).abs().max() > 1e-5 for before, after in zip([0, *weights], weights, strict=False))
    assert max(line[GAP] for line in resumed.metrics[1:]) < 1e-4
    assert {line["training/off_policy/trajectory_staleness/max"] for line in resumed.metrics[1:2]} == {0}


def test_optimizer_steps_do_not_depend_on_sequences_and_means_are_per_episode(resumed):
    assert len({line["train/rows"] for line in resumed.metrics[1:]}) > 1
    assert {line["train/optimizer_steps"] for line in resumed.metrics[1:]} == {2}
    assert {int(moments["step"]) for moments in adam(resumed, 7).values()} == {14}
    for line in resumed.metrics[1:]:
        played = [e for e in resumed.episodes if (e["step"], e["phase"]) == (line["step"], "train")]
        assert line["critic/score/mean"] == pytest.approx(fmean(e["reward"] for e in played))
        assert line["training/num_turns/mean"] == pytest.approx(fmean(len(e["turns"]) for e in played))


def test_just_the_groups_with_an_advantage_are_trained_on(resumed):
    for line in resumed.metrics[1:]:
        groups = defaultdict(list)
        for episode in resumed.episodes:
            if (episode["step"], episode["phase"]) == (line["step"], "train"):
                groups[episode["level"], episode["seed"]].append(episode)
        useful = [e for group in groups.values() if len({e["reward"] for e in group}) > 1 for e in group]
        assert line["train/rows"] == sum(-(-len(episode["turns"]) // 2) for episode in useful)


def test_validation_is_periodic_held_out_and_whole_over_several_batches(resumed):
    checks = [line for line in resumed.metrics if "val/success" in line]
    assert [line["step"] for line in checks] == [0, 2, 4, 6, 7]
    for line in checks:
        for level in ("GoToObjS4", "Empty-5x5"):
            played = [
                e for e in resumed.episodes if (e["step"], e["phase"], e["level"]) == (line["step"], "val", level)
            ]
            wanted = first_seeds(level, "val", 5) if level == "GoToObjS4" else [10**9 + index for index in range(5)]
            assert sorted(e["seed"] for e in played) == wanted
            assert line[f"val-core/{level}/acc/mean@1"] == pytest.approx(fmean(e["success"] for e in played))
            assert line[f"val-aux/{level}/reward/mean@1"] == pytest.approx(fmean(e["reward"] for e in played))
    assert resumed.output.startswith("Checking the setup.")
    assert "Held-out success, step 0 -> step 7" in resumed.output and len(resumed.output.splitlines()) < 40
    assert len(list(read_episodes(resumed.out_dir / "episodes.jsonl"))) == 7 * 16 + 5 * 10


@pytest.mark.parametrize("step", [0, 7])
def test_eval_of_the_runs_folder_repeats_its_validation(resumed, tmp_path, step):
    resumed.assert_eval_repeats_validation(step, tmp_path)


def test_a_logged_group_has_the_replies_tokens_and_the_advantages_of_their_rewards(resumed):
    groups = list(read_jsonl(resumed.out_dir / "groups.jsonl"))
    assert [group["step"] for group in groups] == list(range(1, 8))
    for group in groups:
        played = [
            e for e in resumed.played(group["step"]) if (e["level"], e["seed"]) == (group["level"], group["seed"])
        ]
        mean = fmean(episode["reward"] for episode in played)
        for member, episode in zip(group["episodes"], played, strict=True):
            tokens = [
                pair for each in member["sequences"] for pair in zip(each["texts"], each["advantages"], strict=True)
            ]
            trained = "".join(text for text, advantage in tokens if advantage is not None)
            assert trained.replace("<|end|>", "") == "".join(turn["reply"] for turn in episode["turns"])
            (advantage,) = {advantage for _, advantage in tokens} - {None}
            assert (advantage > 1e-4) == (episode["reward"] > mean + 1e-6)


@needs_chromium
@pytest.mark.parametrize("width", [1280, 390])
def test_the_report_shows_the_inside_of_the_run(resumed, width):
    first = next(read_jsonl(resumed.out_dir / "groups.jsonl"))["episodes"]
    with opened((resumed.out_dir / "report.html").as_uri(), width) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("#curves svg").count() == 2 and page.locator("#table tr").count() == 2
        titles = ("Reward part: wasted", "Entropy", "Gradient norm", "Log-prob gap", "Curriculum of", "the time goes")
        assert all(title in page.text_content("#inside") for title in titles)
        assert (
            page.locator(".member").count() == 4
            and page.locator(".said.up").count()
            and not page.locator(".token").count()
        )
        page.check("#tokens")
        advantages = [value for member in first for each in member["sequences"] for value in each["advantages"]]
        assert page.locator(".token").count() == len(advantages)
        assert page.locator(".read .token").count() == advantages.count(None)


def test_eval_warns_when_it_departs_from_the_run(resumed, tmp_path, capsys):
    overrides = [f"minigrid.eval.model={resumed.out_dir}", "minigrid.context.keep_turns=0"]
    evaluate(tmp_path, *overrides)
    said = capsys.readouterr().out
    assert said.count("departs from the run") == 1 and "minigrid.context.keep_turns departs" in said


def test_a_finished_run_is_left_alone_and_a_different_one_is_refused(resumed, quick_start):
    logged = (resumed.out_dir / "train.log").read_bytes()
    with resumed.started(quick_start, f"{A}.actor.optim.lr=0.5"):
        resumed.expect_exit(2)
        assert "optim.lr was 0.0003, and is now 0.5" in resumed.output
    resumed.finish(quick_start)
    assert "has finished its 7 steps" in resumed.output and (resumed.out_dir / "train.log").read_bytes() == logged


@pytest.fixture(scope="module")
def never_synced(tmp_path_factory, quick_start):
    """A run that trains on every row in two passes, and whose sampler is sent its first weights at every step."""
    folder = tmp_path_factory.mktemp("never_synced")
    (folder / "no_sync.py").write_text(
        "from minigrid_agentloop.training.cpu import engine, rollout\n"
        "send = rollout.WeightSender.update_weights\n"
        "async def send_untrained(self, weights, **options):\n"
        "    await send(self, ((name, each * ('lora_B' not in name)) for name, each in weights), **options)\n"
        "rollout.WeightSender.update_weights = send_untrained\n"
    )
    overrides = [f"{A}.model.external_lib=no_sync", "minigrid.skip_no_signal=false", "trainer.val_before_train=false"]
    overrides.append("minigrid.single_pass=false")
    with Run(folder, quick_start, *ONE_UPDATE, *overrides, "trainer.total_training_steps=3").started() as run:
        run.expect_exit(1)
    return run


@pytest.fixture(scope="module")
def outlasting(tmp_path_factory, quick_start):
    """A run whose server restarts, and then stays down until the run has stopped."""
    tmp_path = tmp_path_factory.mktemp("outlasting")
    secret = {"ENV_TOKEN": "open-sesame-4711"}
    with bundled_server("--token-env=ENV_TOKEN", "--max-sessions=2", env=secret) as server:
        where = [f"minigrid.env.url={server.url}", "minigrid.env.token_env=ENV_TOKEN"]
        run = Run(
            tmp_path,
            quick_start,
            *ONE_UPDATE,
            *where,
            "minigrid.env.outage_timeout=15",
            "trainer.total_training_steps=50",
            "trainer.max_actor_ckpt_to_keep=null",  # a test reads the first
            env=secret,
        )
        with run.started("trainer.logger=[console,tensorboard]"):
            run.wait_for_step(1)
            server.kill()
            server.start()
            run.wait_for_step(max(run.steps) + 2)
            server.kill()
            run.expect_exit(1)
        stopped, last = run.output, int((run.out_dir / "checkpoints/latest_checkpointed_iteration.txt").read_text())
        assert f"Error: {server.url} has been unreachable for 15 s" in stopped
        assert f"resumes from step {last}" in stopped and "they will queue" in stopped
        server.start()
        run.finish(f"trainer.total_training_steps={last + 1}")
        finished = run.output
        run.finish("--dry-run")
    return run, last, stopped + finished


def test_an_adapter_that_never_reaches_the_sampler_stops_the_run(never_synced):
    assert never_synced.steps == [1] and "over minigrid.max_logprob_gap" in never_synced.output


def test_leaving_out_zero_advantage_groups_and_the_first_pass_changes_no_gradient(outlasting, never_synced):
    fewer, every = outlasting[0], never_synced
    assert fewer.played(1) == every.played(1)
    assert 0 < fewer.metrics[1]["train/rows"] < every.metrics[0]["train/rows"]
    moments = [first_moments(run, 1) for run in (fewer, every)]
    assert moments[0].abs().max() > 1e-4 and torch.allclose(*moments, atol=1e-6)  # a tenth of the first gradient


def test_a_single_pass_logs_all_that_two_do(outlasting, never_synced):
    one, two = outlasting[0].metrics[1], never_synced.metrics[0]
    assert one.keys() == two.keys() and one["actor/ppo_kl"] == 0 < one[GAP] < 1e-5
    assert one["actor/entropy"] == pytest.approx(two["actor/entropy"], rel=0.2)  # over fewer groups
    assert 0 < one["train/computed_tokens"] < one["perf/total_num_tokens"]


def test_an_update_goes_the_way_of_the_policy_gradient(outlasting):
    """LoRA's B starts at 0, and Adam's first step moves each weight by the same distance, so the signs must agree."""
    run = outlasting[0]
    wanted = policy_gradient(run.out_dir / "tiny-model", "Complete the mission.", run.played(1), temperature=0.5)
    saved, agreeing, total = read_weights(run.checkpoint(1) / "actor"), 0, 0
    for name, lora_b in saved.items():
        if "lora_B" in name:
            base = name.removeprefix("base_model.model.").replace(".lora_B.default", "")
            gradient = wanted[base] @ saved[name.replace("lora_B", "lora_A")].T
            agreeing += (gradient * lora_b.sign()).sum()
            total += gradient.abs().sum()
    assert agreeing / total > 0.99


def test_the_reward_rises(resumed):
    """Wasted moves are penalised, and the level can be won."""
    rewards = [line["train/reward"] for line in resumed.metrics[1:]]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.05


def test_a_run_outlives_a_restart_stops_on_an_outage_resumes_and_never_shows_its_token(outlasting):
    run, last, said = outlasting
    assert run.steps == list(range(last + 2))
    assert not any(episode["error"] for episode in run.episodes)
    assert "min left" in said and list(run.out_dir.rglob("events.out.tfevents.*"))
    written = b"".join(path.read_bytes() for path in run.out_dir.parent.rglob("*") if path.is_file())
    assert b"ENV_TOKEN" in written and b"open-sesame" not in written + said.encode()


def test_failed_episodes_and_lone_survivors_are_not_trained_on(tmp_path, server_url, in_background, quick_start):
    """Every answer about Empty-5x5 is spoiled, but for the first training episode to ask."""
    proxy = in_background(Proxy(int(server_url.rpartition(":")[2])))
    overrides = [
        quick_start,
        "minigrid.levels=[GoToObj,Empty-5x5]",
        "minigrid.val_levels=[GoToObj,Empty-5x5,PickupLoc]",
        "minigrid.rows.train=2",
        "minigrid.skip_no_signal=false",
        "trainer.total_training_steps=1",
        "trainer.v1.trainer_mode=colocate_async",
    ]
    run = Run(
        tmp_path, f"minigrid.env.url={proxy.url}", "trainer.val_before_train=false", "data.val_batch_size=5", *overrides
    )
    spared = iter([True])

    def spoil(data):
        if b'"level_name":"Empty-5x5","step_idx":0,' in data and not next(spared, False):
            return data.replace(b'"done":false', b'"done":"eh?"')
        return data

    with run.started():
        run.wait_for(lambda: "Starting" in run.output)
        proxy.rewrite = spoil
        run.expect_exit(0)
    (line,) = run.metrics
    finished = [e for e in run.episodes if e["phase"] == "train" and not e["error"]]
    assert (line["train/Empty-5x5/errors"], line["train/GoToObj/errors"], len(finished)) == (7, 0, 9)
    assert line["train/rows"] == sum(len(e["turns"]) for e in finished if e["level"] == "GoToObj")
    assert all(e["reward"] is None for e in run.episodes if e["error"])
    assert (line["val/Empty-5x5/errors"], line["val-core/Empty-5x5/acc/mean@1"], line["val/GoToObj/errors"]) == (
        5,
        0,
        0,
    )
    assert "5 of them errors" in run.output
    assert "held-out PickupLoc" in run.output and "train/PickupLoc/episodes" not in line


@pytest.mark.long
def test_wordle_trains_by_config_alone(tmp_path, quick_start):
    """With all weights, a critic and a sampler of its own, which no other CPU run has."""
    with other_server("wordle") as server:
        overrides = ["game=wordle", f"minigrid.env.url={server.url}", "trainer.total_training_steps=2"]
        overrides += ["algorithm.adv_estimator=gae", "trainer.v1.trainer_mode=separate_async"]
        run = Run(tmp_path, quick_start, *overrides, f"{A}.model.lora_rank=0")
        run.finish()
        run.assert_eval_repeats_validation(2, tmp_path / "eval", f"minigrid.env.url={server.url}")
    assert run.steps == [0, 1, 2]
    assert all(line["actor/grad_norm"] > 0 < line["critic/grad_norm"] for line in run.metrics[1:])
    assert run.metrics[1][GAP] < 1e-4 < run.metrics[2][GAP]  # the second batch began with the first weights
    assert run.metrics[1]["train/Wordle/reward/letters"] > 0
