"""Training, validation and test tasks are apart, and each is a fair sample of its level."""

import json
import shutil
from collections import Counter
from itertools import combinations
from math import sqrt
from statistics import fmean

import pytest

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.settings import MissionSettings
from minigrid_agentloop.data.collect import training_tasks
from minigrid_agentloop.data.splits import choose_starts, hashes_of, split_of
from minigrid_agentloop.data.task_files import read_starts, task_file
from minigrid_agentloop.episode.types import FIRST_SEED
from minigrid_agentloop.evaluation.held_out import held_out_tasks
from minigrid_agentloop.evaluation.setup import Player
from minigrid_agentloop.server.levels import start_level
from minigrid_agentloop.storage.trained import LAYOUTS, write_layouts
from tests.data.test_task_files import prepare, seeds
from tests.support.playing import make_settings
from tests.support.servers import ROOT, other_server
from tests.support.tasks import first_seeds, layout_of

STORED = ROOT / "tests/stored"
BOT = Player("bot", "bot")
# A level's small layouts, by the columns that its things stand in: the narrowest key room, the shortest hallway, and
# for GoToObj, which has one size, a thing beside the western wall.
IS_SMALL = {
    "DoorKey-8x8": lambda columns: max(columns["door"]) == 2,
    "MemoryS13Random": lambda columns: max(columns["key"] + columns["ball"]) == 5,
    "GoToObj": lambda columns: columns["key"] + columns["ball"] + columns["box"] == [1],
}


def look_at(level, seed):
    """The layout, found without our hash, and whether it is small."""
    env = start_level(level, seed)
    things = [(thing.type, place % env.width) for place, thing in enumerate(env.grid.grid) if thing]
    columns = {kind: [x for found, x in things if found == kind] for kind in ("door", "key", "ball", "box")}
    return (env.mission, env.grid.encode().tobytes()), IS_SMALL[level](columns)


def share_and_size(drawn):
    """The share of small layouts, and the number of independent draws that it is worth, since layouts repeat."""
    return fmean(small for _, small in drawn), len(drawn) ** 2 / sum(n * n for n in Counter(drawn).values())


@pytest.fixture
async def server(server_url):
    async with EnvServer(server_url, make_settings().env) as server:
        yield server


async def held_out(server, player, level, split, count, **more):
    settings = make_settings(eval={"split": split, "episodes": count}, rows={"val": 20})
    return await held_out_tasks(server, settings, player, level, **more)


@pytest.mark.parametrize("level", IS_SMALL)
@pytest.mark.slow
async def test_the_splits_are_apart_and_fair(server, level):
    stock = fmean(look_at(level, seed)[1] for seed in range(200))
    drawn = {}
    for split, count in {"train": 120, "val": 20, "test": 20}.items():
        drawn[split] = [look_at(level, each.task.seed) for each in await choose_starts(server, level, split, count)]
        share, size = share_and_size(drawn[split])
        assert abs(share - stock) < 2.58 * sqrt(stock * (1 - stock) * (1 / size + 1 / 200))
    assert any(small for _, small in drawn["train"])
    assert not any(set(one) & set(other) for one, other in combinations(drawn.values(), 2))


def test_the_rule_never_changes():
    assert Counter(split_of(str(number)) for number in range(1000)) == {"train": 698, "val": 132, "test": 170}
    assert first_seeds("GoToObj", "val", 3) == [1000000003, 1000000013, 1000000026]


async def test_levels_that_share_layouts_share_their_split(server):
    of_training = {start.layout for start in await choose_starts(server, "GoToObj", "train", 150)}
    as_they_come = {layout_of("GoToRedBallNoDists", FIRST_SEED["val"] + index) for index in range(10)}
    chosen = await choose_starts(server, "GoToRedBallNoDists", "val", 5)
    assert of_training & as_they_come and not of_training & {start.layout for start in chosen}


async def test_a_level_with_few_layouts_is_not_split_and_says_so(server, server_url, tmp_path):
    for _ in range(2):  # the second time, the files are there
        (said,) = await prepare(server_url, tmp_path, "Empty-5x5", 8, 2)
        assert "Empty-5x5 is not split, because it has too few layouts" in said and "2 of Empty-5x5's 2" in said
    assert seeds(tmp_path, "Empty-5x5", "train") == list(range(8))
    chosen = await held_out(server, BOT, "DoorKey-5x5", "test", 3)
    assert [start.task.seed - FIRST_SEED["test"] for start in chosen.starts] == [0, 1, 2] and not chosen.is_split


@pytest.mark.slow
async def test_without_hashes_nothing_is_split_and_shared_seeds_are_still_found(tmp_path):
    with other_server("grid") as other:
        both = ("data.train_files", str(task_file(tmp_path, "GoToObj", "val")))
        (said,) = await prepare(other.url, tmp_path, "GoToObj", 3, 2, both, ("minigrid.env.level_args", ["level"]))
    assert "the server gives no layout_hash" in said and "2 of GoToObj's 2" in said
    assert seeds(tmp_path, "GoToObj", "train") == [0, 1, 2]


@pytest.mark.slow
async def test_held_out_missions_are_split_too(server):
    missions = MissionSettings(held_out=["red box", "green key", "blue ball"])
    val, test = [await choose_starts(server, "GoToObj", split, 10, missions) for split in ("val", "test")]
    assert all(missions.is_held_out(start.mission) for start in val + test) and not hashes_of(val) & hashes_of(test)


@pytest.mark.slow
async def test_old_weights_are_tested_on_what_they_neither_trained_nor_validated_on(server, tmp_path):
    """They were trained on most layouts, whatever the hash."""
    validated = [layout_of("GoToObj", FIRST_SEED["val"] + index) for index in range(20)]
    trained = {layout_of("GoToObj", seed) for seed in range(600)} - set(validated)
    levels = {"GoToObj": [f"layout:{each}" for each in trained]}
    (tmp_path / LAYOUTS).write_text(json.dumps({"format_version": 1, "levels": levels}))
    player = Player("old", "RL", str(tmp_path))
    assert [start.layout for start in (await held_out(server, player, "GoToObj", "val", 20)).starts] == validated
    test = await held_out(server, player, "GoToObj", "test", 60)
    assert test.seen == 0 and not {start.layout for start in test.starts} & {*trained, *validated}


@pytest.mark.slow
async def test_a_branch_is_not_validated_on_its_sources_layouts_and_keeps_its_tasks(server_url, tmp_path):
    usual = first_seeds("GoToLocal", "val", 4)
    for seen in usual[:2]:  # the list grows once the branch has trained
        write_layouts(tmp_path, {"GoToLocal": {f"layout:{layout_of('GoToLocal', seen)}"}})
        said = await prepare(server_url, tmp_path, "GoToLocal", 2, 3, ("trainer.resume_from_path", "/source"))
        assert seeds(tmp_path, "GoToLocal", "val") == usual[1:] and len(said) == usual.index(seen)


async def test_a_stored_run_keeps_its_tasks(server, tmp_path):
    run = shutil.copytree(STORED / "release-0.2/train", tmp_path / "run")
    own = [start.task for start in read_starts(task_file(run, "UnlockLocal", "val"))]
    assert [task.seed for task in own] != first_seeds("UnlockLocal", "val", len(own))
    again = await held_out(server, Player("run", "RL", run=run), "UnlockLocal", "val", len(own) + 1)
    assert [start.task for start in again.starts[:-1]] == own and again.starts[-1].task not in own


async def test_stored_evaluations_and_demonstrations_keep_their_tasks(server):
    begun_earlier = await held_out(server, BOT, "GoToObjS4", "val", 4, by_hash=False)
    assert [start.task.seed - FIRST_SEED["val"] for start in begun_earlier.starts] == [0, 1, 2, 3]
    demos = STORED / "release-0.1/demos"
    lines = [line for name in ("episodes", "dropped") for line in (demos / f"{name}.jsonl").read_text().splitlines()]
    settled = {json.loads(line)["seed"] for line in lines}
    tasks = await training_tasks(server, make_settings(levels="GoToObjS4", demos={"episodes": len(settled)}), demos)
    assert {task.seed for task in tasks} == settled != set(first_seeds("GoToObjS4", "train", len(settled)))
