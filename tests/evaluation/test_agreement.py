"""The console, summary.json, the metrics, the table and the page show the same numbers."""

import csv
import html
import json
import random
import re
import signal
from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrid_agentloop as mg
from minigrid_agentloop.cli import eval as eval_command
from minigrid_agentloop.episode.types import Episode, Reply, StopReason, Task, Turn
from minigrid_agentloop.errors import EpisodeError
from minigrid_agentloop.evaluation.report.arms import group_into_arms
from minigrid_agentloop.evaluation.report.leaderboard import leaderboard
from minigrid_agentloop.evaluation.report.sources import read_sources
from minigrid_agentloop.evaluation.report.table import as_csv, make_table
from minigrid_agentloop.evaluation.summary import caveats, figures_of
from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.launcher.console import Progress
from minigrid_agentloop.policies.random import RandomPolicy
from minigrid_agentloop.rl.metrics import level_metrics
from minigrid_agentloop.rl.scores import Score
from minigrid_agentloop.storage.run_log import RunLog
from tests.support.commands import command, evaluate
from tests.support.playing import make_settings
from tests.support.results import write_config

LEVEL = "GoToObjS4"


@pytest.fixture
def random_play(server_url, monkeypatch):
    monkeypatch.setattr(eval_command, "leave_report", lambda _: None)
    return [f"minigrid.env.url={server_url}", "minigrid.eval.policy=random", f"minigrid.levels={LEVEL}"]


class Mishaps:
    """Random play, with a Ctrl-C after so many replies, replies that are cut off, and episodes that fail."""

    def __init__(self, monkeypatch, chance):
        self.replies_left = None
        self.error_rate = 0
        reply = RandomPolicy.reply

        async def troubled(policy, prompt):
            if self.replies_left is not None:
                self.replies_left -= 1
                if self.replies_left == 0:
                    signal.raise_signal(signal.SIGINT)
            if chance.random() < self.error_rate:
                raise EpisodeError("down")
            return replace(await reply(policy, prompt), cut_off=prompt.turn % 3 == 0)

        monkeypatch.setattr(RandomPolicy, "reply", troubled)


def table_of(*folders):
    return make_table(group_into_arms(read_sources(folders)), 0.8)


def rows_on(page, section):
    """The text of each row, by its first cell."""
    rows = {}
    for row in page.partition(f'<section id="{section}">')[2].partition("</section>")[0].split("<tr>")[1:]:
        name, *cells = [html.unescape(re.sub("<[^>]*>", " ", cell)) for cell in re.split("<td[^>]*>", row)[1:]] or [""]
        rows[name.strip()] = " ".join(" ".join(cells).split())
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("histories", [3, pytest.param(20, marks=pytest.mark.long)])
def test_summary_table_and_page_agree_over_stops_resumes_samples_and_attempts(
    tmp_path, random_play, monkeypatch, capsys, histories
):
    chance = random.Random(0)
    mishaps = Mishaps(monkeypatch, chance)
    ends = {}
    stops = 0
    for name in map("history{}".format, range(histories)):
        folder = tmp_path / name
        attempts = 3 if len(ends) % 3 == 1 else 1
        rules = [f"minigrid.attempts={{count:{attempts},until_success:{chance.random() < 0.5}}}"]
        rules += ["minigrid.episode.max_turns=4", f"minigrid.eval.name={name}", f"minigrid.out_dir={folder}"]
        for is_last in (False, False, True):
            tasks, samples = chance.randint(2, 8 if is_last else 14), chance.randint(1, 3)
            mishaps.replies_left = None if is_last else chance.choice([None, chance.randint(10, 60)])
            mishaps.error_rate = 0.1 if len(ends) % 2 else 0
            capsys.readouterr()
            sizes = [f"minigrid.eval.episodes={tasks}", f"minigrid.eval.samples={samples}"]
            stops += command("eval", *random_play, *rules, *sizes, "minigrid.eval.concurrency=4") == 130
            if (folder / "summary.json").exists():
                assert table_of(folder).rows
            else:
                assert table_of(folder).left_out == [name]
        ends[name] = (tasks, samples, capsys.readouterr().out)

    assert command("report", tmp_path, "--table", tmp_path / "table.csv") == 0
    lines = {line["policy"]: line for line in csv.DictReader((tmp_path / "table.csv").read_text().splitlines())}
    page = (tmp_path / "report.html").read_text()
    leftovers = errors = 0
    for name, (tasks, samples, console) in ends.items():
        log = list(read_jsonl(tmp_path / name / "episodes.jsonl"))
        seeds = sorted({each["seed"] for each in log})[:tasks]
        asked = [each for each in log if each["seed"] in seeds and each.get("rollout", 0) < samples]
        leftovers += len(log) - len(asked)
        rate = fmean(each["success"] for each in asked)
        failed = sum(bool(each["error"]) for each in asked)
        errors += failed
        solved = len({each["seed"] for each in asked if each["success"]}) / tasks

        summary = json.loads((tmp_path / name / "summary.json").read_text())["levels"][LEVEL]
        low, high = summary["ci95"]
        assert (summary["episodes"], summary["errors"]) == (len(asked), failed) and len(asked) == tasks * samples
        assert (summary["success_rate"], summary["pass_at_k"][str(samples)]) == pytest.approx((rate, solved))
        assert re.search(rf"{len(asked)} +{failed} +{rate:.1%} +{low:.1%} to {high:.1%}", console)
        in_csv = [
            json.loads(lines[name][column] or "null") for column in ("success", "low", "high", "errors", "cut_off")
        ]
        assert in_csv == pytest.approx([rate, low, high, failed, summary["cut_off"]], abs=1e-6)
        in_table, on_board = rows_on(page, "table")[name], rows_on(page, "leaderboard")[name]
        assert f"{100 * rate:.1f} ({100 * low:.1f} to {100 * high:.1f})" in in_table
        assert f"{len(asked)} {failed} {rate:.1%}" in on_board and f"{low:.1%} to {high:.1%}" in on_board
        for shown in (console, in_table, on_board):
            assert (f"{summary['cut_off'] or 0:.0%} of replies cut off" in shown) == (failed < len(asked))
            assert (f"pass@{samples} {100 * solved:.1f}" in shown) == (samples > 1)
    assert leftovers and errors and stops


@pytest.mark.slow
def test_an_older_evaluation_counts_only_its_lowest_seeds_and_only_once_it_has_ended(tmp_path, random_play):
    shared = [*random_play, "minigrid.episode.max_turns=4"]
    evaluate(tmp_path, *shared, "minigrid.eval.episodes=12")
    levels, _ = evaluate(tmp_path, *shared, "minigrid.eval.episodes=3")
    (tmp_path / "plan.json").unlink()
    (entry,) = read_sources([tmp_path])[0].entries
    assert entry.levels[LEVEL].items() <= levels[LEVEL].items()

    log = tmp_path / "episodes.jsonl"
    lines = sorted(log.read_text().splitlines(keepends=True), key=lambda line: json.loads(line)["seed"])
    log.write_text("".join(lines[1:]))
    (tmp_path / "summary.json").unlink()
    assert table_of(tmp_path).left_out == ["random"]


ENDINGS = st.sampled_from([StopReason.SUCCESS, StopReason.TURN_LIMIT, StopReason.ERROR])


@settings(max_examples=10)
@given(st.integers(1, 3).flatmap(lambda n: st.lists(st.lists(ENDINGS, min_size=n, max_size=n), min_size=1, max_size=6)))
def test_a_validation_reads_alike_on_the_console_and_in_the_report(tmp_path_factory, endings):
    """Tasks are played several times, and the fifth repeats the first, as a user's file may."""

    def episode(seed, ending):
        if ending is StopReason.ERROR:
            return Episode(Task("GoToObj", seed), error="down")
        return Episode(Task("GoToObj", seed), "", [Turn("", Reply("", cut_off=True), False, ())], "", ending, 0.0)

    folder = tmp_path_factory.mktemp("run")
    write_config(folder, steps=1)
    groups = [[episode(number % 4, ending) for ending in plays] for number, plays in enumerate(endings)]
    RunLog(folder, 1).add_episodes(1, "val", groups)
    RunLog(folder, 1).add_metrics(1, level_metrics("val", groups, make_settings()))

    played = [ending for plays in endings for ending in plays]
    rate = played.count(StopReason.SUCCESS) / len(played)
    console = Progress(folder, ["GoToObj"], 1, False, print).summary()
    assert f"{rate:.0%} of {len(played)} episodes" in console
    assert ("100% of replies cut off" in console) == (set(played) != {StopReason.ERROR})
    (line,) = csv.DictReader(as_csv(table_of(folder)).splitlines())
    assert (float(line["success"]), int(line["errors"])) == pytest.approx((rate, played.count("error")), abs=1e-6)


@pytest.mark.slow
def test_a_score_that_shows_no_generalisation_is_labelled_everywhere(tmp_path, random_play, capsys):
    levels = "minigrid.levels=[Empty-5x5,MemoryS13Random,GoToLocal]"
    summary, _ = evaluate(tmp_path, *random_play, levels, "minigrid.eval.episodes=12", "minigrid.episode.max_turns=1")
    few = f"only {summary['MemoryS13Random']['layouts']} layouts"
    console = capsys.readouterr().out
    assert "Empty-5x5: level not split." in console and f"MemoryS13Random: {few}." in console
    ((_, _, cells),) = table_of(tmp_path).rows
    labels = {level: cell.caveats for level, cell in cells.items()}
    assert labels == {"Empty-5x5": ["level not split"], "MemoryS13Random": [few], "GoToLocal": []}


def test_layouts_are_not_counted_where_some_are_unknown():
    scores = [Score.of(Episode(Task("A", seed), layout=None if seed else "a")) for seed in range(5)]
    assert caveats(figures_of(scores, attempts=1)) == []


@pytest.mark.slow
def test_each_set_of_rules_has_its_heading_wherever_the_folders_are(tmp_path, random_play):
    rules = {"plain": [], "short": ["minigrid.episode.max_turns=2"], "again": ["minigrid.attempts.count=2"]}
    for name, overrides in rules.items():
        evaluate(tmp_path / "here" / name, *random_play, "minigrid.eval.episodes=2", *overrides)
    evaluate(tmp_path / "here/plain-1", *random_play, "minigrid.eval.episodes=2", "minigrid.seed=1")
    texts = table_of(tmp_path / "here").texts()
    assert texts[0][2:] == [f"{LEVEL}, attempts.count=2", LEVEL, f"{LEVEL}, episode.max_turns=2"]
    assert [[row[1], *map(bool, row[2:])] for row in texts[1:]] == [
        ["1", True, False, False],
        ["2", False, True, False],
        ["1", False, False, True],
    ]
    assert list(leaderboard(read_sources([tmp_path / "here"]))) == texts[0][2:]
    assert table_of((tmp_path / "here").rename(tmp_path / "there")).texts() == texts


@pytest.mark.slow
def test_two_functions_are_two_rows_and_two_seeds_of_one_are_one(tmp_path, server_url):
    functions = {"a": lambda messages: "left", "b": lambda messages: "forward"}
    for folder, function, seed in [("a0", "a", 0), ("b1", "b", 1), ("a2", "a", 2)]:
        overrides = [f"minigrid.env.url={server_url}", "minigrid.episode.max_turns=2", f"minigrid.seed={seed}"]
        mg.evaluate(functions[function], LEVEL, 2, overrides=overrides, out_dir=tmp_path / folder)
    assert [seeds for _, seeds, _ in table_of(tmp_path).rows] == [2, 1]
