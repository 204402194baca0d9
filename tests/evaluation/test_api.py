import asyncio
import json
import threading

import pytest

import minigrid_agentloop as mg
from minigrid_agentloop.storage.run_log import RunLog
from tests.support.commands import command


def wanderer(messages):
    view = messages[-1]["content"]
    messages.clear()
    return "go forward" if "In front: nothing" in view or "In front: green goal" in view else "turn right"


@pytest.fixture
def at(server_url):
    return [f"minigrid.env.url={server_url}"]


@pytest.mark.slow
async def test_a_function_plays_inside_a_running_event_loop_and_leaves_a_folder_like_evals(tmp_path):
    summary = mg.evaluate(wanderer, ["empty-5x5"], episodes=3, out_dir=tmp_path)
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert [summary["levels"]["Empty-5x5"][key] for key in ("episodes", "successes", "steps")] == [3, 3, 5]
    episodes = mg.load_episodes(tmp_path)
    assert episodes[["group", "num_turns", "reward/success"]].values.tolist() == [[n, 5, 1] for n in range(3)]
    assert episodes.step.isna().all() and set(episodes.phase) == {"val"}
    with pytest.raises(mg.MinigridError, match="already holds episodes"):
        mg.evaluate(wanderer, "Empty-5x5", out_dir=tmp_path)
    assert await asyncio.to_thread(lambda: mg.evaluate(wanderer, "Empty-5x5", 3)) == summary


@pytest.mark.slow
def test_an_async_function_a_suite_overrides_and_a_report(at, tmp_path):
    systems = set()

    async def undecided(messages):
        systems.add(messages[0]["content"])
        await asyncio.sleep(0)
        return "Hmm."

    overrides = [*at, "minigrid.episode.max_turns=2", "minigrid.prompt.instructions=Go."]
    summary = mg.evaluate(undecided, "balrog", episodes=2, overrides=overrides, out_dir=tmp_path)
    assert (len(summary["levels"]), summary["overall"]["unreadable"], systems) == (5, 1, {"Go."})
    assert command("report", tmp_path) == 0 and "undecided" in (tmp_path / "report.html").read_text()


def test_a_plain_function_is_called_from_several_threads_at_once(at):
    together = threading.Barrier(3, timeout=60)

    def slow(_):
        together.wait()
        return "done"

    overrides = [*at, "minigrid.episode.max_turns=1"]
    assert mg.evaluate(slow, "GoToObj", 3, overrides=overrides, concurrency=3)["overall"]["episodes"] == 3


@pytest.mark.parametrize("fault", [KeyError("mine"), TimeoutError("mine")])
def test_the_functions_own_exception_reaches_the_caller(at, fault):
    def broken(_):
        raise fault

    with pytest.raises(type(fault), match="mine") as caught:
        mg.evaluate(broken, "GoToObj", overrides=at)
    assert caught.traceback[-1].name == "broken"


@pytest.mark.parametrize(
    ("arguments", "overrides", "complaint"),
    [
        ((lambda _: None, "GoToObj"), [], "returned a NoneType"),
        (("Qwen/Qwen3-4B", "GoToObj"), [], "must be a function"),
        ((wanderer, "GoToObj", 0), [], "eval.episodes"),
        ((wanderer, "GoToObj"), ["minigrid.levels=GoTo"], "Use the function's arguments"),
    ],
)
@pytest.mark.slow
def test_bad_arguments(at, arguments, overrides, complaint):
    with pytest.raises(mg.MinigridError, match=complaint):
        mg.evaluate(*arguments, overrides=[*at, *overrides])


def test_the_frames_keep_step_phase_and_group(tmp_path):
    log, task = RunLog(tmp_path, train_share=0.5), mg.Task("A", 0, "train")
    group = [mg.Episode(task, stop_reason=mg.StopReason.SUCCESS, reward=1.0), mg.Episode(task, error="down")]
    log.add_episodes(1, "train", [group] * 3)
    log.add_metrics(1, {"loss": 0.5})
    log.add_metrics(2, {"loss": float("nan"), "val/success": 1})
    episodes, metrics = mg.load_episodes(tmp_path / "episodes.jsonl"), mg.load_metrics(tmp_path)
    places = episodes[["step", "phase", "group", "rollout"]].values.tolist()
    assert places == [[1, "train", *place] for place in [(0, 0), (0, 1), (1, 1), (2, 0), (2, 1)]]
    assert episodes.reward.mean() == 1 and metrics.count()[["step", "loss", "val/success"]].tolist() == [2, 1, 1]
    assert len(list(mg.read_episodes(tmp_path))) == len(episodes)
    for load, path in [
        (mg.load_metrics, "episodes.jsonl"),
        (mg.load_episodes, "metrics.jsonl"),
        (mg.load_metrics, "x"),
        (mg.read_episodes, "x"),
    ]:
        with pytest.raises(mg.MinigridError, match=path):
            load(tmp_path / path)
    (tmp_path / "episodes.jsonl").write_text("")
    assert mg.load_episodes(tmp_path).groupby("step").success.mean().empty
