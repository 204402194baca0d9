import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrid_agentloop import Episode, Move, Reply, StopReason, Task, Turn
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import append_jsonl, read_jsonl
from minigrid_agentloop.launcher.console import Progress
from minigrid_agentloop.rl.batching import deal_sequences, groups_due
from minigrid_agentloop.rl.metrics import level_metrics
from minigrid_agentloop.storage.checkpoints import delete_old_weights, last_checkpoint, mark_complete
from minigrid_agentloop.storage.run_log import RunLog
from tests.support.playing import make_settings

SETTINGS = make_settings()


def episode(level, reward, readable=(True,)):
    if reward is None:
        return Episode(Task(level, 0), error="down")
    return Episode(
        Task(level, 0),
        turns=[Turn("", Reply(""), flag, (Move("drop", 0, False),)) for flag in readable],
        stop_reason=StopReason.SUCCESS if reward else StopReason.TURN_LIMIT,
        reward=reward,
        reward_parts={"success": reward},
    )


def test_metrics_are_per_episode_and_errors_are_counted_not_scored():
    groups = [
        [episode("A", 1), episode("A", 0, [False] * 9)],
        [episode("A", 1), episode("A", None)],
        [episode("B", None), episode("B", None)],
    ]
    metrics = level_metrics("val", groups, SETTINGS, zero_advantage=[False, True, True])
    expected = {"episodes": 4, "errors": 1, "success": 2 / 4, "reward": 2 / 3, "turns": 11 / 3, "unreadable": 1 / 3}
    expected |= {"no_signal_groups": 1 / 2, "stop/turn_limit": 1 / 4, "stop/error": 1 / 4, "reward/success": 2 / 3}
    assert {name: metrics[f"val/A/{name}"] for name in expected} == pytest.approx(expected)
    assert (metrics["val/B/errors"], metrics["val/B/success"], metrics["val/errors"]) == (2, 0, 3)
    assert "val/B/reward" not in metrics


@given(st.lists(st.lists(st.sampled_from([None, 0, 1]), min_size=2, max_size=2), min_size=1))
def test_stop_reasons_add_up(rewards):
    metrics = level_metrics("train", [[episode("A", reward) for reward in group] for group in rewards], SETTINGS)
    assert sum(metrics[f"train/stop/{reason}"] for reason in StopReason) == pytest.approx(1)
    assert metrics["train/stop/success"] == metrics["train/success"]


@given(st.integers(1, 4), st.integers(1, 8), st.integers(0, 40))
def test_every_mini_batch_gets_a_real_sequence(ranks, updates, extra):
    real = ranks * updates + extra
    share = -(-real // (ranks * updates)) * updates
    is_padding = [slot * ranks + rank >= real for rank in range(ranks) for slot in range(share)]
    order = np.array(deal_sequences(is_padding, ranks, updates)).reshape(ranks, updates, -1)
    assert sorted(order.flat) == list(range(len(is_padding)))
    assert not np.array(is_padding)[order].all(axis=2).any()
    assert (order // share == np.arange(ranks)[:, None, None]).all()


@given(st.integers(1, 4), st.integers(0, 3), st.integers(1, 3), st.randoms(use_true_random=False))
def test_taking_the_groups_that_are_due_bounds_staleness_whichever_others_end_first(batch, ahead, slack, chance):
    threshold, in_flight = ahead + slack, []
    for step in range(1, 20):
        in_flight += [step] * ((1 + ahead) * batch - len(in_flight))
        due = groups_due([began + threshold - 1 - step for began in in_flight], batch)
        taken = {*range(due), *chance.sample(range(due, len(in_flight)), batch - due)}
        assert all(step - in_flight[index] < threshold for index in taken)
        in_flight = [began for index, began in enumerate(in_flight) if index not in taken]
    assert groups_due([threshold] * batch, batch) == 0


def steps_in(path):
    return [(record["step"], record.get("phase")) for record in read_jsonl(path)]


def test_a_resume_sets_aside_what_came_after_the_checkpoint(tmp_path):
    log = RunLog(tmp_path, train_share=1)
    for step in (1, 2, 3):
        log.add_episodes(step, "train", [[episode("A", 1)]])
        log.add_metrics(step, {"loss": np.float32("nan")})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    assert log.rewind(2) is None
    log.add_metrics(3, {"loss": 1})
    assert [line["loss"] for line in read_jsonl(tmp_path / "metrics.jsonl")] == [None, None, 1]
    assert steps_in(tmp_path / "episodes.jsonl") == [(1, "train"), (2, "train")]
    assert steps_in(tmp_path / "episodes.abandoned.jsonl") == [(3, "train")]


def test_a_step_that_was_saved_but_not_logged_is_handed_back(tmp_path):
    log = RunLog(tmp_path, train_share=1)
    log.add_episodes(1, "train", [[episode("A", 1)]])
    log.stash_metrics(1, {"loss": 0.5})
    log.add_episodes(1, "val", [[episode("A", 1)]])
    assert log.rewind(1) == {"loss": 0.5}
    assert steps_in(tmp_path / "episodes.jsonl") == [(1, "train")]


@pytest.mark.parametrize(("share", "groups_kept"), [(0, 0), (0.1, 4), (0.25, 10), (1, 40)])
def test_the_set_share_of_groups_is_written_and_every_error(tmp_path, share, groups_kept):
    log = RunLog(tmp_path, share)
    for step in range(1, 11):
        log.add_episodes(step, "train", [[episode("A", 1), episode("A", None)]] * 4)
    reasons = [record["stop_reason"] for record in read_jsonl(tmp_path / "episodes.jsonl")]
    assert (reasons.count("success"), reasons.count("error")) == (groups_kept, 40)


def test_a_torn_marker_or_a_deleted_checkpoint_falls_back_to_the_last_whole_checkpoint(tmp_path):
    marker = tmp_path / "latest_checkpointed_iteration.txt"
    marker.touch()
    assert last_checkpoint(tmp_path) == 0 and not marker.exists()
    for step in (9, 10, 11):
        (tmp_path / f"global_step_{step}/actor").mkdir(parents=True)
        (tmp_path / f"global_step_{step}/actor/model_world_size_1_rank_0.pt").touch()
    for step in (9, 10):
        mark_complete(tmp_path, step)
    marker.touch()
    assert last_checkpoint(tmp_path) == 10 and marker.read_text() == "10"
    marker.unlink()
    assert last_checkpoint(tmp_path) == 10
    shutil.rmtree(tmp_path / "global_step_10")
    assert last_checkpoint(tmp_path) == 9 and marker.read_text() == "9"
    shutil.rmtree(tmp_path / "global_step_9")
    with pytest.raises(ConfigError, match="step 9 is gone"):
        last_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("keep", "validations", "left"),
    [
        (2, {}, [11, 12]),
        (None, {}, [9, 10, 11, 12]),
        (2, {0: (1, 1), 9: (0.8, 0), 10: (0.7, 1), 12: (0.6, 1)}, [9, 11, 12]),
        (1, {9: (1, 1.1), 10: (1, 1.2), 11: (1, 1.1)}, [10, 12]),
        (1, {9: (0.1, 0), 10: (0.1, 0), 12: (0.1, 0)}, [12]),
    ],
)
def test_only_the_best_and_the_last_checkpoints_keep_their_weights(tmp_path, keep, validations, left):
    log = RunLog(tmp_path, 0)
    for step in range(13):
        if step >= 9:
            (tmp_path / f"global_step_{step}/actor").mkdir(parents=True)
            mark_complete(tmp_path, step)
        log.add_metrics(step, dict(zip(("val/success", "val/reward"), validations.get(step, ()), strict=False)))
        delete_old_weights(tmp_path, step, keep, tmp_path / "metrics.jsonl")
    assert sorted(int(path.parent.name.removeprefix("global_step_")) for path in tmp_path.glob("*/actor")) == left


@pytest.mark.parametrize("checkpoint", [0, 1, 2])
def test_progress_shows_each_new_step_once_across_a_resume(tmp_path, checkpoint):
    log, said = RunLog(tmp_path, 1), []
    for step in (1, 2):
        log.add_metrics(step, level_metrics("train", [[episode("A", 0)]], SETTINGS))
    progress = Progress(tmp_path, ["A"], 3, verbose=False, say=said.append)
    progress.show_news()
    log.rewind(checkpoint)
    for step in range(checkpoint + 1, 4):
        progress.show_news()
        log.add_metrics(step, level_metrics("train", [[episode("A", 1)]], SETTINGS))
    progress.show_news()
    assert [line[:22] for line in said] == [f"step {step}/3  success 100%" for step in range(checkpoint + 1, 4)]


@pytest.mark.parametrize(("rewards", "warnings"), [([0] * 6, 2), ([0, 0, 1, 0, 0, 0], 0)])
def test_a_run_in_which_nothing_succeeds_says_what_to_try(tmp_path, rewards, warnings):
    said = []
    progress = Progress(tmp_path, ["A"], 6, verbose=False, say=said.append, advice="Try this.")
    for step, reward in enumerate(rewards, start=1):
        RunLog(tmp_path, 1).add_metrics(step, level_metrics("train", [[episode("A", reward)]], SETTINGS))
        progress.show_news()
    assert "".join([*said, progress.summary()]).count("Try this.") == warnings


@pytest.mark.parametrize(
    ("steps", "said"),
    [([4], "step 4:\n  GoTo: 50% of 8 episodes"), ([0, 2, 4], "step 0 -> step 4:\n  GoTo: 0% -> 50% of 8 episodes")],
)
def test_the_summary_shows_a_change_only_between_two_validations(tmp_path, steps, said):
    for step in steps:
        figures = {"success": step / 8, "episodes": 8, "errors": 0}
        line = {f"val/{level}{name}": value for name, value in figures.items() for level in ("", "GoTo/")}
        append_jsonl(tmp_path / "metrics.jsonl", [{"step": step, **line}])
    assert Progress(tmp_path, ["GoTo"], 4, False, print).summary().endswith(f"Held-out success, {said}")
