import json
import random
import shutil

import pytest
import yaml

from minigrid_agentloop.episode.types import Task
from minigrid_agentloop.evaluation.plan import write_plan
from minigrid_agentloop.evaluation.report.leaderboard import leaderboard
from minigrid_agentloop.evaluation.report.sources import read_sources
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


def comparison(baseline, folder):
    sources = read_sources([baseline, folder])
    (row,) = (row for row in leaderboard(sources)["UnlockLocal"] if row.entry is sources[-1].entries[0])
    return row.comparisons[sources[0].name][0]


def test_only_what_was_played_alike_is_paired(folders, tmp_path):
    assert comparison(folders / "random", folders / "bot") == "+100.0 points (+52.1 to +100.0) on 10 shared seeds"
    failed = {"error": "down", "stop_reason": "error"}
    first = json.loads((folders / "bot/plan.json").read_text())["seeds"]["UnlockLocal"][:3]
    fewer = edited(
        folders / "bot", tmp_path / "fewer", lambda log: [r | failed if r["seed"] in first else r for r in log]
    )
    assert comparison(folders / "random", fewer).endswith("on 7 shared seeds")
    moved = edited(folders / "bot", tmp_path / "moved", lambda records: [r | {"mission": "other"} for r in records])
    assert comparison(folders / "random", moved) == "not paired: the same seeds began differently"

    models = [shutil.copytree(folders / "random", tmp_path / name) for name in ("model", "other")]
    for folder, temperature in zip(models, (0, 1), strict=True):
        config = yaml.safe_load((folder / "config.yaml").read_text())
        config["player"]["kind"] = "base"
        config["minigrid"]["eval"]["temperature"] = temperature
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
    assert comparison(*models) == "not paired: played with a different temperature"


def test_10000_wordy_episodes_make_a_small_report_that_says_what_it_left_out(folders, tmp_path):
    def many(records):
        wordy = [turn | {"reply": "<>" * 3000, "moves": [], "action": None} for turn in records[-1]["turns"]]
        return [
            records[-1] | {"seed": n, "level": f"Level{n % 20}", "turns": wordy if n < 300 else wordy[:1]}
            for n in random.Random(0).sample(range(10_000), 10_000)
        ]

    folder = edited(folders / "random", tmp_path / "many", many)
    write_plan(folder, [Task(f"Level{n % 20}", n) for n in range(10_000)], samples=1)
    assert command("report", folder) == 0
    page = (folder / "report.html").read_text()
    shown = len(json.loads(page.partition('type="application/json">')[2].partition("</script>")[0]))
    assert len(page.encode()) < 20e6 and 0 < shown < 240
    assert f"leaves out {10_000 - shown:,} others" in page and f"shortens {shown} episodes" in page


@needs_chromium
def test_the_page_in_a_browser(folders, tmp_path):
    def tamper(records):
        for record in records:
            record["turns"][0] |= {"reply": SLY, "reasoning": SLY}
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
        assert page.inner_text("#reasoning") == SLY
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
        page.select_option("#outcome", "turn limit")
        assert page.is_visible("#none") and page.is_hidden("#player")
        assert page.locator("img:not(#picture)").count() == 0 and page.title() != "hit"
