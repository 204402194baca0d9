"""A setting is declared once, and all else follows from that."""

import re
import shlex

import pytest

from minigrid_agentloop.config import reference
from minigrid_agentloop.config.compose import load_config
from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.storage.inheritance import settings_from
from tests.support.commands import command
from tests.support.servers import ROOT


def test_the_tree_gets_each_default_from_the_class():
    assert load_config(["~recipe"]).resolved()["minigrid"] == Settings().model_dump(mode="json")


def test_the_reference_is_current():
    assert all(declared.meaning for declared in Settings.declarations())
    generate = "Run: python -m minigrid_agentloop.config.reference > docs/settings.md"
    assert (ROOT / "docs/settings.md").read_text() == reference.markdown(), generate


def test_a_stored_file_sets_no_address_secret_or_local_file_and_runs_no_code_unasked():
    taken_from_files = Role.INHERITED | Role.EXPORTED | Role.WARM_START | Role.FROM_DEMOS
    assert not set(Settings.keys_with(Role.PRIVATE)) & set(Settings.keys_with(taken_from_files))
    planted = Settings().with_values(dict.fromkeys(Settings.keys_with(Role.PRIVATE), "planted") | {"levels": "GoTo"})
    stored = planted.with_values({"reward.functions.own": "evil:run", "reward.weights.own": 1}).model_dump(mode="json")
    run, model = (
        settings_from(load_config(["~recipe"]), {"command": kind, "minigrid": stored}, print)
        for kind in ("train", "export")
    )
    assert run.levels == model.levels == ["GoTo"] and "planted" not in f"{run}{model}"
    assert run.reward == model.reward == Settings().reward
    trusting = load_config(["~recipe", "minigrid.eval.trust_remote_code=true"])
    assert settings_from(trusting, {"command": "train", "minigrid": stored}, print).reward.functions == {
        "own": "evil:run"
    }


def test_a_resolved_config_cannot_be_changed():
    config = resolve([])
    with pytest.raises(Exception, match="read-only"):
        config.tree.trainer.nnodes = 2
    assert (config.with_values({"trainer.nnodes": 2}).get("trainer.nnodes"), config.get("trainer.nnodes")) == (2, 1)


@pytest.mark.parametrize(
    ("name", "key"),
    [("train", "curriculum.kind"), ("eval", "eval.policy"), ("sft", "sft.epochs"), ("export", "export.format")],
)
@pytest.mark.slow
def test_help_shows_a_commands_keys_and_an_example(name, key, capsys):
    assert command(name, "--help") == 0
    said = capsys.readouterr().out
    assert f"minigrid.{key}=" in said and "minigrid.play.gif" not in said
    example = shlex.split(re.search(r"example:\n +(.+)", said)[1])
    assert example[:2] == ["minigrid-agentloop", name] and load_config(example[2:])


def test_levels_lists_levels_and_suites(capsys):
    assert command("levels") == 0
    words = set(re.findall(r"[\w-]+", capsys.readouterr().out))
    assert {"BossLevel", "DoorKey-8x8", "HiddenKey", "BALROG-open", "ladder", "balrog", "small-1m"} <= words
