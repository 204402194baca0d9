"""Each command, flag, key, wire field and Python name of the first release still works."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
from websockets.sync.client import connect

import minigrid_agentloop
from minigrid_agentloop.cli.arguments import make_parser
from minigrid_agentloop.config.compose import _spell, load_config
from minigrid_agentloop.config.dotted_keys import flatten
from minigrid_agentloop.data.levels import spell_out
from minigrid_agentloop.files import read_jsonl
from tests.support.servers import ROOT

RELEASE = Path(__file__).parents[1] / "stored/release-0.1"
RELEASED = json.loads((RELEASE / "interface.json").read_text())
CHANGED_DEFAULTS = {
    "minigrid.eval.policy": "auto",  # which is the release's `hf`, unless vLLM and a GPU are there
    "minigrid.levels": ["GoToRedBall"],  # the same level, as a list
}
REMOVED_CHOICES = {"experiment=ladder", "experiment=smollm2_balrog"}  # no launcher and no page of the docs used them


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_flags(name):
    for flag in set(RELEASED["flags"][name]) - {"-h", "--help"}:
        words = [flag] if flag == "--dry-run" else [flag, "7"]
        folders = ["a run"] if name == "report" else []
        with_it, without = (make_parser().parse_args([name, *folders, *each]) for each in (words, []))
        assert with_it != without
    assert make_parser().parse_args([name, *["a run"] * (name == "report")]).command == name
    assert (ROOT / f"minigrid_agentloop/cli/{name}.py").exists()


def test_keys_keep_their_defaults_and_take_overrides():
    defaults = dict(flatten(load_config(["~recipe"]).resolved()))
    assert {key: defaults[key] for key in RELEASED["keys"]} == RELEASED["keys"] | CHANGED_DEFAULTS
    overrides = [f"{key}={'{}' if value == {} else _spell(value)}" for key, value in RELEASED["keys"].items()]
    given = dict(flatten(load_config(["recipe=l40s", *overrides]).resolved()))
    assert given.items() >= RELEASED["keys"].items()


def test_launchers_config_choices_and_levels():
    assert all((ROOT / "launch" / name).exists() for name in RELEASED["launchers"])
    choices = set(RELEASED["choices"]) - REMOVED_CHOICES - {"minigrid=default"}  # which needs no file
    assert load_config(["minigrid=default"]).settings == load_config([]).settings
    assert all((ROOT / "configs" / f"{choice.replace('=', '/')}.yaml").exists() for choice in choices)
    *levels, ladder, balrog = RELEASED["levels"]
    assert spell_out(levels, None) == levels
    assert [len(spell_out([suite], None)) for suite in (ladder, balrog)] == [10, 5]


def test_the_server_answers_as_it_did(server_url):
    with connect(f"{server_url.replace('http', 'ws')}/ws", proxy=None) as socket:
        for line in read_jsonl(RELEASE / "wire.jsonl"):
            socket.send(json.dumps(line["sent"]))
            assert dict(flatten(json.loads(socket.recv()))).items() >= dict(flatten(line["answer"])).items()


@pytest.mark.parametrize(("name", "released"), RELEASED["python"].items())
def test_python_names(name, released):
    thing = getattr(minigrid_agentloop, name)
    assert all(hasattr(thing, attribute) for attribute in released["attributes"])
    if "parameters" in released:
        parameters = list(inspect.signature(thing).parameters.values())
        old, new = parameters[: len(released["parameters"])], parameters[len(released["parameters"]) :]
        assert [each.name for each in old] == released["parameters"]
        assert all(each.default is not each.empty for each in new)


def test_each_public_name_has_a_docstring():
    for name in minigrid_agentloop.__all__:
        thing = getattr(minigrid_agentloop, name)
        members = [each for key, each in vars(thing).items() if key[0] != "_" and inspect.isclass(thing)]
        for each in [thing, *(m for m in members if isinstance(m, property) or inspect.isfunction(m))]:
            assert each.__doc__ and not each.__doc__.startswith(f"{name}("), each  # a dataclass writes that itself


@pytest.mark.slow
def test_the_modules_that_stored_configs_and_entry_points_name():
    code = """
import minigrid_agentloop.training.cpu.engine
from minigrid_agentloop.training.plugin.loop import MiniGridAgentLoop
from minigrid_agentloop.episode.wordle import letters_found, repeats
from minigrid_agentloop.cli.main import main
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
