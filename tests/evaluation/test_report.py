import json
import random
import shutil
import signal
import subprocess
import sys

import httpx
import pytest

from minigrid_agentloop.evaluation.report.leaderboard import leaderboard
from minigrid_agentloop.evaluation.report.sources import read_source
from minigrid_agentloop.files import json_line, read_jsonl
from tests.support.browser import needs_chromium, opened
from tests.support.commands import command, evaluate

pytestmark = pytest.mark.slow
SLY = "</script><img src=x onerror=\"document.title='hit'\"><b>bold</b><!--"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluations")
    shared = ["minigrid.levels=[GoToObjS4,UnlockLocal]", "minigrid.eval.episodes=10", "minigrid.episode.max_turns=30"]
    evaluate(root / "random", *shared, "minigrid.eval.policy=random")
    evaluate(root / "bot", *shared, "minigrid.eval.policy=bot", f"minigrid.eval.name={SLY}")
    return root


def edited(source, target, change):
    shutil.copytree(source, target)
    records = change(list(read_jsonl(source / "episodes.jsonl")))
    (target / "episodes.jsonl").write_text("".join(map(json_line, records)))
    return target


def comparison(*folders):
    entries = [entry for folder in folders for entry in read_source(folder, folder.name).entries]
    return next(row.comparison for row in leaderboard(entries)["UnlockLocal"] if row.entry is entries[-1])


def test_only_what_was_played_alike_is_paired(folders, tmp_path):
    assert comparison(folders / "random", folders / "bot") == "+100 points (+52 to +100) on 10 shared seeds"
    fewer = edited(folders / "bot", tmp_path / "fewer", lambda records: [r for r in records if r["seed"] % 2])
    assert comparison(folders / "random", fewer).endswith("on 5 shared seeds")
    config = fewer / "config.yaml"
    config.write_text(config.read_text().replace("max_turns: 30", "max_turns: 31"))
    assert comparison(folders / "random", fewer) == "not paired: played with a different episode.max_turns"
    moved = edited(folders / "bot", tmp_path / "moved", lambda records: [r | {"mission": "other"} for r in records])
    assert comparison(folders / "random", moved) == "not paired: the same seeds began differently"


def test_10000_wordy_episodes_make_a_small_report_that_says_what_it_left_out(folders, tmp_path):
    def many(records):
        wordy = [turn | {"reply": "<>" * 3000, "moves": [], "action": None} for turn in records[-1]["turns"]]
        return [
            records[-1] | {"seed": n, "level": f"Level{n % 20}", "turns": wordy if n < 300 else wordy[:1]}
            for n in random.Random(0).sample(range(10_000), 10_000)
        ]

    folder = edited(folders / "random", tmp_path / "many", many)
    assert command("report", folder) == 0
    page = (folder / "report.html").read_text()
    shown = len(json.loads(page.partition('type="application/json">')[2].partition("</script>")[0]))
    assert len(page.encode()) < 20e6 and 0 < shown < 240
    assert f"The other {10_000 - shown:,} are left out" in page and f"{shown} are shortened" in page


@needs_chromium
def test_the_page_in_a_browser(folders, tmp_path):
    def tamper(records):
        for record in records:
            record["turns"][0]["reply"] = SLY
            if record["level"] == "GoToObjS4":  # as from a server that we cannot draw
                record["turns"][0] |= {"observation": "other words", "state": None}
        return records

    bot = edited(folders / "bot", tmp_path / "bot", tamper)
    with (bot / "episodes.jsonl").open("a") as log:
        log.write('{"format_version":1,"level":"Unl')
    assert command("report", folders / "random", bot, "--output", tmp_path / "both.html") == 0

    with opened((tmp_path / "both.html").as_uri()) as page:
        assert SLY in page.inner_text("#leaderboard") and page.locator("#stops svg").count() == 1

        page.select_option("#policy", SLY)
        page.select_option("#level", "UnlockLocal")
        assert page.locator("#episode option").count() == 10 and page.inner_text("#reply") == SLY
        first_picture = page.locator("#grid").screenshot()
        page.click("#next")
        assert (
            page.inner_text("#position").startswith("turn 2 of") and page.locator("#grid").screenshot() != first_picture
        )
        page.focus("#turn")
        page.keyboard.press("End")
        assert "ending in success" in page.inner_text("#reward")

        page.select_option("#level", "GoToObjS4")
        assert page.is_hidden("#grid") and page.inner_text("#observation") == "other words"
        page.select_option("#outcome", "turn_limit")
        assert page.is_visible("#none") and page.is_hidden("#player")
        assert page.locator("img").count() == 0 and page.title() != "hit"


@pytest.fixture
def watched(tmp_path):
    """The URL at which `report --watch` serves `tmp_path`. Ctrl-C must end it."""
    watch = [sys.executable, "-m", "minigrid_agentloop", "report", "--watch", tmp_path]
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 130
        finally:
            server.kill()


def test_the_watch_server_follows_its_folder_and_answers_only_to_loopbacks_names(folders, tmp_path, watched):
    with httpx.Client(base_url=watched, trust_env=False, timeout=120) as client:
        before = client.get("/version").text
        assert "Waiting" in client.get("/").text
        shutil.copytree(folders / "random", tmp_path / "random")
        assert client.get("/version").text != before and "UnlockLocal" in client.get("/").text
        assert client.get("/", headers={"Host": "elsewhere.example"}).status_code == 403
        assert client.get("/random/config.yaml").status_code == 404


@needs_chromium
def test_a_watched_page_renews_itself(folders, tmp_path, watched):
    with opened(watched) as page:
        assert "Waiting" in page.inner_text("body")
        for name, rows in (("random", 2), ("bot", 3)):
            shutil.copytree(folders / name, tmp_path / name)
            page.wait_for_selector(f"#table tr:nth-child({rows})", timeout=120_000)
