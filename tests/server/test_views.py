"""The views beside stock minigrid's own observations."""

import random

import gymnasium
import numpy as np
import pytest
from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT
from minigrid.wrappers import RGBImgPartialObsWrapper
from PIL import Image

from minigrid_agentloop.client.dialect import Dialect
from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.episode.pictures import from_base64, open_picture, to_base64, to_png
from minigrid_agentloop.errors import ConfigError, EpisodeError
from minigrid_agentloop.server.environment import GridAction, GridEnvironment
from minigrid_agentloop.server.levels import level_ids
from tests.support.playing import make_settings

LEVELS = ["UnlockLocal", "PutNextLocal", "LavaGapS7"]


def side_by_side(level, **arguments):
    """Our observation, and the stock environment with its own, along a random walk."""
    ours, stock, chance = GridEnvironment(), gymnasium.make(level_ids()[level]), random.Random(0)
    seen, (theirs, _) = ours.reset(seed=3, level=level, **arguments), stock.reset(seed=3)
    while not seen.done and seen.step_idx < 40:
        yield seen, stock, theirs
        action = chance.choice([0, 1, 2, 2, 2, 3, 5])
        seen, theirs = ours.step(GridAction(command=COMMANDS[action])), stock.step(action)[0]


def read_map(text):
    first, *rows = text.splitlines()
    legend = dict(entry.split(" ", 1) for entry in first.partition("Legend: ")[2].split(", "))
    return [[legend[symbol] for symbol in row.split()] for row in rows]


def names_in(encoded):
    def name(kind, color, state):
        kind = IDX_TO_OBJECT[kind]
        state = ["open ", "closed ", "locked "][state] if kind == "door" else ""
        return kind if kind in ("wall", "lava", "empty", "unseen") else f"{state}{IDX_TO_COLOR[color]} {kind}"

    return [[name(*cell) for cell in row] for row in encoded.transpose(1, 0, 2)]


@pytest.mark.parametrize("level", LEVELS)
def test_the_map_and_its_legend_give_back_what_the_agent_sees(level):
    for seen, _, theirs in side_by_side(level, view="grid"):
        expected = names_in(theirs["image"])
        carried, expected[6][3] = expected[6][3], "you"
        assert read_map(seen.text) == expected
        assert seen.text.startswith(f"Carrying {carried.replace('empty', 'nothing')}.")


@pytest.mark.parametrize("level", LEVELS)
def test_the_whole_map_holds_every_cell_and_the_agents_heading(level):
    for seen, stock, _ in side_by_side(level, view="grid", whole_map=True):
        env = stock.unwrapped
        expected = names_in(env.grid.encode())
        expected[env.agent_pos[1]][env.agent_pos[0]] = "you"
        assert read_map(seen.text) == expected and f"{'>v<^'[env.agent_dir] * 2} you" in seen.text


def test_the_text_of_the_whole_map_names_what_is_behind():
    env = GridEnvironment()
    assert "green goal 2 ahead, 2 right" in env.reset(seed=0, level="Empty-5x5", whole_map=True).text
    assert "green goal 2 behind, 2 right" in env.step(GridAction(command="turn left")).text


@pytest.mark.parametrize("view", ["image", "text+image"])
def test_the_picture_is_minigrids_own(view):
    for seen, stock, theirs in side_by_side("PutNextLocal", view=view, tile_size=8):
        expected = RGBImgPartialObsWrapper(stock, tile_size=8).observation(theirs)["image"]
        assert np.array_equal(open_picture(from_base64(seen.image)), expected)
        assert bool(seen.text) == (view == "text+image")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"level": "BossLevel", "view": "image", "whole_map": True, "tile_size": 64}, "1408 pixels.*46 or less"),
        ({"view": "image", "tile_size": 10**6}, "from 4 to 64"),
        ({"view": "video"}, "text, grid, image"),
        ({"view": "image", "actions": "skills"}, "text\\+image"),
        ({"view": "grid", "level": "XLand-builtin"}, "XLand is shown only as"),
    ],
)
def test_a_view_that_cannot_be_given_is_refused(arguments, said):
    with pytest.raises(ConfigError, match=said):
        GridEnvironment().reset(seed=0, **arguments)


@pytest.mark.parametrize(
    ("image", "said"),
    [
        (None, "not a PNG"),
        ("bm8=", "not a PNG"),
        (to_base64(to_png(Image.effect_noise((64, 64), 9))[:200]), "not a PNG"),
        (to_base64(to_png(Image.new("RGB", (1025, 1)))), "1025 x 1"),
    ],
    ids=["missing", "other", "cut", "large"],
)
def test_a_bad_picture_from_a_server_is_an_error(image, said):
    dialect = Dialect(make_settings(env={"view": "image"}).env, "command", ["text"], frozenset())
    with pytest.raises(EpisodeError, match=said):
        dialect.read({"observation": {"text": "", "image": image}, "done": False})


def test_a_server_that_would_ignore_the_view_is_refused():
    schema = {"observation": {"properties": {"text": {"type": "string"}}}}
    with pytest.raises(ConfigError, match="no other view"):
        Dialect.from_schema(make_settings(env={"view": "grid"}).env, schema)
