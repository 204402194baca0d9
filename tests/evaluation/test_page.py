"""The report as a reader uses it, in a browser."""

import base64
import re
import shutil
import signal
import subprocess
import sys
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from PIL import Image

from minigrid_agentloop.cli import eval as eval_command
from minigrid_agentloop.errors import EpisodeError, RunError
from minigrid_agentloop.files import append_jsonl, read_jsonl
from minigrid_agentloop.policies.random import RandomPolicy
from tests.support.browser import needs_chromium, opened
from tests.support.commands import command, evaluate
from tests.support.results import STORED

pytestmark = pytest.mark.slow
RUN = STORED.with_name("release-0.2") / "train"
PATIENCE = 120_000  # milliseconds


@pytest.fixture
def at(server_url, monkeypatch):
    monkeypatch.setattr(eval_command, "leave_report", lambda _: None)
    return f"minigrid.env.url={server_url}"


@contextmanager
def watching(*folders):
    """Yield the process of `report --watch`, and its URL."""
    watch = [sys.executable, "-m", "minigrid_agentloop", "report", "--watch", *folders]
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, server.stdout.readline().split()[-1]
        finally:
            server.kill()


def run_with_groups(folder, rewards):
    """A stored run, with a second group that has these rewards."""
    shutil.copytree(RUN, folder, ignore=shutil.ignore_patterns("checkpoints", "tiny-model"))
    mean = sum(rewards) / len(rewards)
    episodes = []
    for reward in rewards:
        sequence = {"ids": [1, 2], "texts": ["Go.", "left"], "advantages": [None, round(reward - mean, 5)]}
        episodes.append({"reward": reward, "stop_reason": "success", "error": None, "sequences": [sequence]})
    append_jsonl(folder / "groups.jsonl", [{"step": 2, "level": "UnlockLocal", "seed": 7, "episodes": episodes}])
    return folder


def place_of(page):
    values = [page.input_value(f"#{name}") for name in ("policy", "level", "outcome", "episode", "group", "baseline")]
    return [*values, page.is_checked("#tokens"), *map(page.inner_text, ("#position", "#observation", "#members"))]


@needs_chromium
def test_a_watched_page_follows_a_running_evaluation_and_keeps_the_readers_place(tmp_path, at, monkeypatch):
    run_with_groups(tmp_path / "runs/grpo", [1, 0])
    playing = [at, "minigrid.eval.policy=random", "minigrid.levels=GoToObjS4", "minigrid.eval.episodes=10"]
    playing += ["minigrid.episode.max_turns=10", "minigrid.eval.concurrency=1", f"minigrid.out_dir={tmp_path}/runs/new"]
    go_on = threading.Semaphore(0)
    begun = []
    reply = RandomPolicy.reply

    async def held_up(policy, prompt):
        """The second episode fails. The seventh waits for the test, and the eighth too, and then stops the run."""
        if not prompt.turn:
            begun.append(prompt.task)
            if len(begun) == 2:
                raise EpisodeError("down")
            if len(begun) > 6 and (not go_on.acquire(timeout=300) or len(begun) == 8):
                raise RunError("stopped")
        return await reply(policy, prompt)

    monkeypatch.setattr(RandomPolicy, "reply", held_up)
    with ThreadPoolExecutor() as threads, watching(tmp_path / "runs", tmp_path / "rnus") as (server, url):
        mistyped = f"Waiting for {tmp_path}/rnus, which does not exist. Did you mean runs?"
        assert server.stdout.readline().strip() == mistyped
        with httpx.Client(base_url=url, trust_env=False) as client:
            assert client.get("/", headers={"Host": "elsewhere.example"}).status_code == 403
            assert client.get("/runs/grpo/config.yaml").status_code == 404

        evaluation = threads.submit(eval_command.run, Namespace(overrides=playing, cfg=None))
        try:
            with opened(url) as page:
                page.wait_for_selector("text=random is running: 6 of 10 episodes", timeout=PATIENCE)
                log = list(read_jsonl(tmp_path / "runs/new/episodes.jsonl"))
                won = sum(each["success"] for each in log)
                header = page.inner_text("header")
                assert won and re.search(rf"with {won} success(es)? \({won / 6:.1%}\) and 1 error so far", header)
                assert mistyped in header and "resumes" not in header and page.is_hidden("#offline")

                page.select_option("#policy", "random")
                page.select_option("#level", "GoToObjS4")
                page.select_option("#outcome", "turn limit")
                page.select_option("#episode", index=1)
                page.fill("#turn", "7")
                page.select_option("#group", index=1)
                page.check("#tokens")
                page.select_option("#baseline", index=2)
                place = place_of(page)
                assert "turn 8 of 10" in place
                sent_to_somebody = page.context.browser.new_page()
                sent_to_somebody.goto(page.url)
                assert place_of(sent_to_somebody) == place
                sent_to_somebody.close()

                # The chosen group leaves the page's data, as it does when a run logs many more.
                shutil.copy(RUN / "groups.jsonl", tmp_path / "runs/grpo")
                go_on.release(2)
                page.wait_for_selector("text=random has stopped: 7 of 10 episodes", timeout=PATIENCE)
                page.wait_for_load_state()
                assert place_of(page) == place and "Its command resumes it" in page.inner_text("header")
                page.reload()
                assert place_of(page) == place

                server.send_signal(signal.SIGINT)
                assert server.wait(60) == 130
                page.wait_for_selector("#offline", timeout=PATIENCE)
        finally:
            go_on.release(2)
        assert isinstance(evaluation.exception(), RunError)


@needs_chromium
def test_attempts_pictures_keys_small_differences_and_the_baseline(tmp_path, at, monkeypatch, capsys):
    shown = {}
    reply = RandomPolicy.reply

    async def looking(policy, prompt):
        shown[prompt.task.seed, prompt.turn] = prompt.observation.picture
        return await reply(policy, prompt)

    game = [at, "minigrid.levels=GoToLocal", "minigrid.eval.episodes=2", "minigrid.episode.max_turns=3"]
    game += ["minigrid.attempts.count=3", "minigrid.attempts.new_layout=true"]
    evaluate(tmp_path / "bot", *game, "minigrid.eval.policy=bot")
    monkeypatch.setattr(RandomPolicy, "reply", looking)
    _, episodes = evaluate(tmp_path / "eyes", *game, "minigrid.eval.policy=random", "minigrid.env.view=image")
    run_with_groups(tmp_path / "grpo", [1.180, 1.177, 1.180, 1.177])
    assert command("report", tmp_path) == 0

    first = min(episodes, key=lambda each: each["seed"])
    attempts = [*first["earlier"], first]
    assert len({attempt["mission"] for attempt in attempts}) > 1
    with opened((tmp_path / "report.html").as_uri()) as page:
        page.select_option("#policy", "random")
        page.select_option("#episode", f"random/GoToLocal/{first['seed']}/0")
        page.focus("#episode")
        replies = 0
        for number, attempt in enumerate(attempts, start=1):
            for turn in range(1, len(attempt["turns"]) + 1):
                assert page.inner_text("#position") == f"attempt {number} of 3, turn {turn} of {len(attempt['turns'])}"
                assert page.inner_text("#mission") == attempt["mission"]
                picture = page.get_attribute("#picture", "src").partition(",")[2]
                assert base64.b64decode(picture) == shown[first["seed"], replies]
                page.wait_for_function("() => document.getElementById('picture').naturalWidth === 224")
                page.keyboard.press("ArrowRight")
                replies += 1
        assert page.inner_text("#position") == "the end" and page.is_hidden("#picture") and page.is_visible("#keys")
        page.keyboard.press("n" if page.evaluate("byId('episode').selectedIndex") == 0 else "p")
        assert str(first["seed"]) not in page.input_value("#episode")

        page.select_option("#group", index=1)
        assert page.locator(".member h3").all_inner_texts()[:2] == ["Reward 1.180, success", "Reward 1.177, success"]
        assert page.locator(".advantage").all_inner_texts()[:2] == ["+0.0015", "-0.0015"]

        for baseline, other in (("bot", "random"), ("random", "bot")):
            page.select_option("#baseline", baseline)
            rows = {row.split()[0]: row for row in page.locator("#leaderboard tr").all_inner_texts()}
            assert "the baseline" in rows[baseline] and "on 2 shared seeds" in rows[other]
            assert "the baseline is not in this table" in rows["grpo,"]
        assert page.locator("#table td:first-child").all_inner_texts() == ["bot", "random", "grpo"]
        assert not any(raw in page.inner_text("body") for raw in ("`", "turn_limit", "step_limit"))

    capsys.readouterr()
    log = [f"minigrid.play.log={tmp_path}/eyes", f"minigrid.play.seed={first['seed']}"]
    assert command("play", at, *log, f"minigrid.play.gif={tmp_path}/eyes.gif") == 0
    screen = capsys.readouterr().out
    assert all(f"attempt {n}. Mission: {each['mission']}" in screen for n, each in enumerate(attempts, start=1))
    assert screen.count("\N{UPPER HALF BLOCK}") == replies * 42 * 21
    assert Image.open(tmp_path / "eyes.gif").width == 1104
