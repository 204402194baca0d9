"""Statistics over training seeds, and the table that holds them."""

import csv
from itertools import combinations
from statistics import fmean

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_1samp

from minigrid_agentloop.episode.record import to_record
from minigrid_agentloop.episode.types import Episode, Move, Reply, StopReason, Task, Turn
from minigrid_agentloop.evaluation.report import plots
from minigrid_agentloop.evaluation.report.arms import group_into_arms
from minigrid_agentloop.evaluation.report.patterns import patterns_in
from minigrid_agentloop.evaluation.report.sources import read_sources
from minigrid_agentloop.evaluation.report.table import Cell, Final, Table, as_csv, as_latex, as_markdown, make_table
from minigrid_agentloop.evaluation.statistics import interval_over_seeds, pass_at_k
from minigrid_agentloop.files import append_jsonl
from tests.support.commands import command, evaluate
from tests.support.results import STORED, write_config

CONFIGS = {name: (STORED / name / "config.yaml").read_text() for name in ("train", "eval-sft")}
HEALTHY = {
    "train/reward": 0.5,
    "train/success": 0.5,
    "train/no_signal_groups": 0.5,
    "train/cut_off": 0,
    "train/unreadable": 0,
}


def log_episodes(folder, rate, actions=("go forward", "turn left"), **place):
    for number in range(10):
        turns = [Turn("", Reply(action), True, (Move(action, 0.0, False),)) for action in actions]
        ending = StopReason.SUCCESS if number < 10 * rate else StopReason.TURN_LIMIT
        episode = Episode(Task("GoToObj", number), "", turns, "", ending, 0.0)
        append_jsonl(folder / "episodes.jsonl", [place | to_record(episode)])


def write_run(folder, seed, rates, estimator="grpo", steps=None, metrics=HEALTHY, **episodes):
    """A run with the config of a real one, whose held-out success at each step is given."""
    write_config(folder, steps or len(rates) - 1, seed, estimator)
    for step, rate in enumerate(rates):
        line = {"step": step, "val/success": rate, "val/GoToObj/success": rate, "val/GoToObj/episodes": 10}
        append_jsonl(folder / "metrics.jsonl", [line | (metrics | {"train/episodes": 100} if step else {})])
        log_episodes(folder, rate, step=step, phase="val", **episodes)


@given(st.lists(st.integers(0, 100), min_size=2, max_size=8).filter(lambda each: len(set(each)) > 1))
def test_with_endless_tasks_the_interval_is_students(percents):
    rates = [percent / 100 for percent in percents]
    low, high = ttest_1samp(rates, 0).confidence_interval()
    assert interval_over_seeds(rates, 10**15) == pytest.approx((max(0, low), min(1, high)), abs=1e-6)


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_is_the_share_of_subsets_with_a_success(samples, data):
    k = data.draw(st.integers(1, len(samples)))
    assert pass_at_k(len(samples), sum(samples), k) == pytest.approx(fmean(map(any, combinations(samples, k))))


@pytest.mark.slow
def test_eval_gives_pass_at_k_and_adds_samples_to_a_finished_folder(tmp_path):
    shared = ["minigrid.eval.policy=random", "minigrid.levels=GoToObjS4", "minigrid.eval.episodes=10"]
    _, first = evaluate(tmp_path, *shared, "minigrid.episode.max_turns=8")
    levels, episodes = evaluate(tmp_path, *shared, "minigrid.episode.max_turns=8", "minigrid.eval.samples=5")
    passes = levels["GoToObjS4"]["pass_at_k"]
    assert episodes[:10] == first and len(episodes) == 50 and list(passes) == ["1", "2", "4", "5"]
    assert passes["1"] == pytest.approx(fmean(each["success"] for each in episodes))
    assert passes["1"] < passes["5"] == len({each["seed"] for each in episodes if each["success"]}) / 10
    assert command("eval", "minigrid.eval.policy=bot", "minigrid.eval.samples=2") == 2


def test_runs_that_differ_only_in_their_seed_are_one_row(tmp_path):
    for seed, rates in enumerate([(0, 0.8, 0.8), (0, 0.5, 0.9), (0, 0.9, 1)]):
        write_run(tmp_path / f"grpo_seed-{seed}", seed, rates)
    write_run(tmp_path / "rloo_seed-0", 0, (0, 0.1, 0.8), "rloo")
    write_run(tmp_path / "rloo_seed-1", 1, (0, 0.1, 0.6), "rloo")
    write_run(tmp_path / "rloo_seed-2", 2, (0, 1), "rloo", steps=2)
    write_run(tmp_path / "same-seed-again", 0, (0, 0.8, 0.8))
    table = make_table(group_into_arms(read_sources([tmp_path])), threshold=0.8)
    assert table.texts() == [
        ["Policy", "Seeds", "GoToObj", "Episodes to 80%"],
        ["grpo", "3", "90.0 (50.7 to 100.0)", "133"],
        ["rloo", "2", "70.0 (0.0 to 100.0)", "reached by 1 of 2"],
        ["same-seed-again", "1", "80.0 (49.0 to 94.3)", "100"],
    ]
    assert table.left_out == ["rloo_seed-2"]


def test_a_seed_that_stopped_at_its_target_is_in_the_table_and_the_curve(tmp_path):
    for seed, rates in enumerate([(0, 1), (0, 0.4, 0.6), (0, 0.5), (1,)]):
        folder = tmp_path / f"seed-{seed}"
        write_run(folder, seed, rates, steps=2)
        config = yaml.safe_load((folder / "config.yaml").read_text())
        config["minigrid"]["stop_at"] = 0.9
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (arm,) = group_into_arms(read_sources([tmp_path]))
    table = make_table([arm], threshold=0.8)
    assert table.left_out == ["seed-2", "seed-3"] and table.rows[0][2]["GoToObj"].mean == 0.8
    assert arm.series("val/success") == {0: [0, 0], 1: [1, 0.4]}


def test_evaluations_are_grouped_by_the_seed_of_the_run_that_they_play_wherever_the_project_is(tmp_path):
    project = tmp_path / "here"
    for name, seed, estimator, rate in [("a", 0, "grpo", 0.2), ("b", 1, "grpo", 0.4), ("c", 2, "rloo", 1)]:
        write_run(project / name, seed, (0, 0), estimator)
        (project / name / "tiny-model").mkdir()
        folder = project / "tests" / name
        config = yaml.safe_load(CONFIGS["eval-sft"])
        config["player"] |= {"run": str(project / name), "model": str(project / name / "tiny-model")}
        config["player"]["name"] = f"{estimator}_seed-{seed}, step 1"
        config["minigrid"] |= {"levels": ["GoToObj"], "out_dir": str(folder)}
        config["minigrid"]["eval"]["episodes"] = 10
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        log_episodes(folder, rate)
    for place in ("here", "there"):
        project = project.rename(tmp_path / place)
        assert make_table(group_into_arms(read_sources([project / "tests"])), threshold=0.8).texts()[1:] == [
            ["grpo, step 1", "2", "30.0 (0.0 to 100.0)"],
            ["rloo_seed-2, step 1", "1", "100.0 (72.2 to 100.0)"],
        ]


def edit_config(folder, **changes):
    config = yaml.load((folder / "config.yaml").read_text(), yaml.CSafeLoader)
    for section, values in changes.items():
        config["minigrid"][section] |= values
    (folder / "config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper))


def test_a_validation_is_never_titled_as_a_test(tmp_path):
    write_run(tmp_path / "run", 0, (0, 1))
    edit_config(tmp_path / "run", eval={"split": "test"})
    sources = read_sources([tmp_path])
    assert make_table(group_into_arms(sources), threshold=0.8).texts()[0][2] == "GoToObj"


@pytest.mark.parametrize(
    ("changes", "heights"),
    [
        ({}, [0.3]),
        ({"episode": {"max_turns": 3}}, []),
        ({"eval": {"split": "test"}}, []),
        ({"eval": {"episodes": 20}}, []),
    ],
)
@pytest.mark.slow
def test_random_play_is_drawn_beside_curves_of_the_same_game(tmp_path, monkeypatch, changes, heights):
    write_run(tmp_path / "run", 0, (0, 1))
    config = yaml.load(CONFIGS["train"], yaml.CSafeLoader)
    config["minigrid"]["levels"], config["minigrid"]["eval"]["episodes"] = ["GoToObj"], 10
    config |= {"command": "eval", "player": {"name": "random", "kind": "random"}}
    (tmp_path / "random").mkdir()
    (tmp_path / "random/config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper))
    edit_config(tmp_path / "random", **changes)
    log_episodes(tmp_path / "random", 0.3)
    monkeypatch.setattr(plots, "svg", lambda figure: figure)
    (figure,) = plots.learning_curves(group_into_arms(read_sources([tmp_path])))
    assert [line.get_ydata()[0] for line in figure.axes[0].lines if line.get_label() == "random"] == heights


def test_a_name_stays_text_in_each_format():
    name = "=1|<b>\n\\input{x}_%"
    figures = {"success_rate": 0.5, "tasks": 100, "layouts": 99, "errors": 0, "cut_off": 0, "pass_at_k": {"1": 0.5}}
    table = Table(0.8, [(name, 1, {"@Level": Cell([Final(figures)])})], [])
    assert list(csv.reader(as_csv(table).splitlines()))[1][:4] == ["'=1|<b> \\input{x}_%", "'@Level", "1", "0.5"]
    assert as_markdown(table).splitlines()[2] == r"| =1\|\<b\> \\input{x}\_% | 1 | 50.0 (40.4 to 59.6) |"
    assert (
        r"=1\textbar{}\textless{}b\textgreater{} \textbackslash{}input\{x\}\_\% & 1 & 50.0 (40.4 to 59.6) \\"
        in as_latex(table)
    )


@pytest.mark.parametrize(
    ("metrics", "actions", "said"),
    [
        ({}, ["drop", "toggle"], None),
        ({}, ["drop"], 'collapsed to one action: "drop" is 100%'),
        ({"train/success": 0}, ["drop", "toggle"], "No training episode succeeded"),
        ({"train/no_signal_groups": 1}, ["drop", "toggle"], "100% of the groups have zero advantage"),
        ({"train/no_signal_groups": 1, "train/success": 1}, ["drop", "toggle"], None),
        ({"train/cut_off": 0.5, "train/unreadable": 0.5}, ["drop", "toggle"], "50% of the replies are cut off"),
        ({"train/unreadable": 0.5}, ["drop", "toggle"], "50% of the replies are invalid"),
    ],
)
def test_patterns(tmp_path, metrics, actions, said):
    write_run(tmp_path / "run", 0, [0.1] * 6, metrics=HEALTHY | metrics, actions=actions)
    found = list(patterns_in(*read_sources([tmp_path / "run"])))
    assert [said in each for each in found] == [True] if said else found == []
