import random
import re

import pytest

from minigrid_agentloop.client.errors import Refused
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.episode.types import FIRST_SEED, Task
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.server.levels import find_level
from minigrid_agentloop.server.xland.generator import generate
from minigrid_agentloop.server.xland.words import mission_of
from tests.server.test_levels import read_back
from tests.support.playing import make_settings
from tests.support.servers import bundled_server

ACTIONS = ["go forward", "turn right", "turn left", "pickup", "drop", "toggle"]


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("xland", "XLand-builtin-R1-9x9"),
        ("XLand-MiniGrid-R4-13x13", "XLand-builtin-R4-13x13"),
        ("xland-SMALL-1m", "XLand-small-1m-R1-9x9"),
        ("XLand-high-3m-R9-25x25", "XLand-high-3m-R9-25x25"),
    ],
)
def test_spellings(spelling, name):
    assert find_level(spelling) == name


@pytest.mark.parametrize("spelling", ["XLand-/etc/rules.pkl-R1-9x9", "XLand-builtin-R3-9x9", "XLand-builtin-R1-9x11"])
def test_a_name_cannot_hold_a_path_or_an_unknown_shape(spelling):
    with pytest.raises(ConfigError, match="The benchmarks are"):
        find_level(spelling)


def test_every_goal_has_its_own_words():
    missions = [mission_of([kind, 3, 1, 5, 2]) for kind in range(15)]
    assert len(set(missions)) == 15 and missions[7] == "put the green pyramid just north of the red ball"


def test_what_a_generated_goal_names_is_never_placed_and_always_producible():
    rulesets = generate(300)
    for goal, rules, tiles in zip(*(rulesets[name].tolist() for name in ("goals", "rules", "init_tiles")), strict=True):
        things = [[rule[at : at + 2] for at in (1, 3, 5) if rule[at]] for rule in rules if rule[0]]
        products = [made for *ingredients, made in things if all(each in tiles for each in ingredients)]
        assert all(thing in products and thing not in tiles for thing in (goal[1:3], goal[3:5]) if thing[0])


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    """A file in xminigrid's own format. One ruleset in four is won by walking up to a placed object."""
    from xminigrid.benchmarks import save_bz2_pickle

    rulesets, path = generate(20), str(tmp_path_factory.mktemp("xland") / "rulesets")
    rulesets["goals"][::4] = [[3, *tiles[1], 0, 0] for tiles in rulesets["init_tiles"][::4]]
    save_bz2_pickle(rulesets, path)
    return path


class OldJaxArray:
    """Pickles as an array of JAX 0.4.26 does."""

    def __init__(self, array):
        self.array = array

    def __reduce__(self):
        from jax._src.array import _reconstruct_array

        return _reconstruct_array, (*self.array.__reduce__(), {"weak_type": False, "named_shape": {}})


@pytest.mark.slow
@pytest.mark.parametrize("is_old", [False, True])
def test_an_official_file_is_fetched_once_and_read_whichever_jax_wrote_it(tmp_path, monkeypatch, is_old):
    import jax.numpy as jnp
    from xminigrid import benchmarks

    from minigrid_agentloop.server.xland import game

    # The types, shapes and extra key that upstream's generator gives.
    rulesets, downloads = generate(10), []
    rulesets["goals"] = rulesets["goals"].astype("int32")
    rulesets["num_rules"] = rulesets["num_rules"].astype("uint8")[:, None]
    stored = {name: OldJaxArray(array) if is_old else jnp.asarray(array) for name, array in rulesets.items()}

    def download(_, name):
        downloads.append(name)
        benchmarks.save_bz2_pickle({"generation_config": {}, **stored}, tmp_path / "data" / name)

    monkeypatch.setattr(benchmarks, "DATA_PATH", str(tmp_path / "data"))
    monkeypatch.setattr(benchmarks, "_download_from_hf", download)
    for _ in range(2):
        loaded = game._load("small-1m", None)
        assert all(getattr(loaded, name).tolist() == array.tolist() for name, array in rulesets.items())
    assert downloads == ["small_1m_v3"]


def visible(tiles):
    from xminigrid.core.constants import Colors, Tiles

    kinds, colors = ({number: name.lower() for name, number in vars(each()).items()} for each in (Tiles, Colors))
    for y, row in enumerate(tiles):
        for x, (kind, color) in enumerate(row):
            *state, name = kinds[kind].replace("hex", "hexagon").split("_")[::-1]
            if name not in ("empty", "floor") and (y, x) != (4, 2):
                yield 4 - y, x - 2, "wall" if name == "wall" else " ".join([*state, colors[color], name])


@pytest.mark.slow
async def test_over_the_wire_it_is_xminigrid_and_shows_no_rule(benchmark):
    import jax
    import xminigrid
    from xminigrid.benchmarks import load_benchmark_from_path

    env, defaults = xminigrid.make("XLand-MiniGrid-R2-9x9")
    reset, step, endings, rules_fired = jax.jit(env.reset), jax.jit(env.step), set(), 0
    parts = load_benchmark_from_path(benchmark).shuffle(jax.random.key(0)).split(0.8)
    with bundled_server(f"--xland-file={benchmark}") as running:
        async with EnvServer(running.url, make_settings().env) as server:
            for seed, variant in [*((seed, seed % 3) for seed in range(16)), (FIRST_SEED["val"] + 1, 0)]:
                part = parts[seed >= FIRST_SEED["val"]]
                params = defaults.replace(ruleset=part.get_ruleset(seed % part.num_rulesets()))
                direct, chance = reset(params, jax.random.fold_in(jax.random.key(seed), variant)), random.Random(seed)
                with server.environment() as remote:
                    seen = await remote.reset(Task("XLand-file-R2-9x9", seed), variant)
                    while not seen.done:
                        status, *lines = seen.text.splitlines()
                        assert read_back(lines) == sorted(visible(direct.observation.tolist()))
                        facing = ["north", "east", "south", "west"][direct.state.agent.direction]
                        assert re.fullmatch(rf"Facing {facing}\. Carrying \w+( \w+)?\. In front: [\w ]+\.", status)
                        assert seen.mission == mission_of(params.ruleset.goal.tolist())
                        action, before = chance.choice([0, 0, 0, 1, 2, 3, 4, 5]), direct.state.grid
                        direct, seen = step(params, direct, action), await remote.step(ACTIONS[action])
                        assert seen.info["position"] == tuple(direct.state.agent.position.tolist()[::-1])
                        assert (seen.reward, seen.done) == (float(direct.reward), bool(direct.last()))
                        rules_fired += action == 0 and bool((before != direct.state.grid).any())
                endings.add(seen.truncated)
    assert endings == {True, False} and rules_fired


@pytest.mark.slow
def test_new_rulesets_compile_nothing_new_and_held_out_ones_are_apart():
    from minigrid_agentloop.server.xland import game
    from minigrid_agentloop.server.xland.names import xland_level

    for seed in range(4):
        playing = game.XLandGame(xland_level("XLand"), seed, seed, None)
        for command in ACTIONS:
            playing.step(command)
    assert [function._cache_size() for function in game._compiled(1, 9)[:2]] == [1, 1]
    training, held_out, test = (
        {repr(game.ruleset_for("builtin", first + index, None).rules.tolist()) for index in range(5000)}
        for first in FIRST_SEED.values()
    )
    assert (len(training), len(held_out), len(training | held_out)) == (4000, 1000, 5000) and test == held_out


@pytest.mark.slow
async def test_a_server_without_a_file_says_how_to_give_one(server_url):
    async with EnvServer(server_url, make_settings().env) as server:
        with server.environment() as env, pytest.raises(Refused, match="--xland-file"):
            await env.reset(Task("XLand-file", 0))
