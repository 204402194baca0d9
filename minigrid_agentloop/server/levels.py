"""The levels that the server plays, their names, and how one is started."""

import io
import pickle
import re
import runpy
from contextlib import redirect_stdout
from functools import cache, lru_cache
from itertools import count
from typing import Any, TypeAlias

import gymnasium
from gymnasium.envs.registration import load_env_creator
from minigrid.minigrid_env import MiniGridEnv

from minigrid_agentloop.config.hooks import search_the_working_directory
from minigrid_agentloop.errors import ConfigError, EpisodeError, MinigridError, one_line, suggest
from minigrid_agentloop.server import balrog, hidden_key, put_next
from minigrid_agentloop.server.user_level import UserLevel
from minigrid_agentloop.server.xland.names import xland_level

balrog.register()
hidden_key.register()
put_next.register()

SUITES = {
    "ladder": [
        *("GoToRedBall", "GoToObj", "GoToLocal", "PickupLoc", "OpenDoor"),
        *("UnlockLocal", "GoTo", "PutNextLocal", "Synth", "BossLevel"),
    ],
    "babyai": [
        *("GoToObj", "GoToRedBallGrey", "GoToRedBall", "GoToLocal", "PutNextLocal", "PickupLoc", "GoToObjMaze"),
        *("GoTo", "Pickup", "UnblockPickup", "Open", "Unlock", "PutNext", "Synth", "SynthLoc", "GoToSeq"),
        *("SynthSeq", "GoToImpUnlock", "BossLevel"),
    ],
    "classic": [
        *("Empty-Random-6x6", "FourRooms", "MultiRoom-N4-S5", "DoorKey-8x8", "LockedRoom", "MiniGrid-KeyCorridorS3R3"),
        *("SimpleCrossingS9N1", "LavaCrossingS9N1", "LavaGapS7", "DistShift1", "Dynamic-Obstacles-8x8"),
        *("MiniGrid-Unlock", "MiniGrid-UnlockPickup", "MiniGrid-BlockedUnlockPickup", "ObstructedMaze-1Dlhb"),
        *("RedBlueDoors-8x8", "Fetch-8x8-N3", "PutNear-8x8-N3", "GoToDoor-8x8", "GoToObject-8x8-N2", "MemoryS13Random"),
    ],
    "balrog": [f"BALROG-{task}" for task in balrog.TASKS],
}
Level: TypeAlias = MiniGridEnv | UserLevel
_PREFIX = re.compile(r"^(BabyAI|MiniGrid)-")
_VERSION = re.compile(r"-v\d+$")
# Some seeds fill a room so that stock minigrid looks for the agent's place for ever.
_MAX_PLACEMENTS = 10_000
_LARGEST_KWARG = 64
_NOT_FOR_CLIENTS = ("render_mode", "max_steps", "agent_view_size")


@cache
def register_levels(path: str) -> None:
    """Run a user's file, once."""
    search_the_working_directory()
    try:
        runpy.run_path(path)
    except Exception as error:
        raise ConfigError(f"Cannot run the levels file {path} ({one_line(repr(error))}).") from error
    for table in (_ids_by_spelling, level_ids, _name_of, _layout):
        table.cache_clear()


def _spellings(level_id: str) -> list[str]:
    unversioned = _VERSION.sub("", level_id)
    return [_PREFIX.sub("", unversioned), unversioned, level_id, _PREFIX.sub("", level_id)]


@cache
def _ids_by_spelling() -> dict[str, str]:
    specs = [spec for spec in gymnasium.registry.values() if spec.id.startswith(("BabyAI-", "MiniGrid-", "BALROG-"))]
    # The last one wins a shared spelling: BabyAI before MiniGrid, then the newest version.
    specs.sort(key=lambda spec: (spec.id.startswith("BabyAI"), spec.version or 0))
    return {spelling.casefold(): spec.id for spec in specs for spelling in _spellings(spec.id)}


@cache
def level_ids() -> dict[str, str]:
    """Map each level's name, which is its shortest spelling, to its Gymnasium id."""
    ids = _ids_by_spelling()
    return {
        next(spelling for spelling in _spellings(level_id) if ids[spelling.casefold()] == level_id): level_id
        for level_id in sorted(set(ids.values()))
    }


def find_level(spelling: str) -> str:
    """Return the name of the level that `spelling` means: short or full, in any letter case."""
    if xland := xland_level(spelling):
        return str(xland)
    level_id = _ids_by_spelling().get(spelling.strip().casefold())
    if level_id is None:
        if spelling.strip() in gymnasium.registry:
            raise ConfigError(f"To play {spelling}, register it under an id that begins with MiniGrid- or BabyAI-.")
        nearest = suggest(_spellings(spelling[:100])[0], [*level_ids(), *SUITES])
        raise ConfigError(f"There is no level {one_line(spelling, 100)!r}.{nearest}")
    return _name_of(level_id)


@cache
def _name_of(level_id: str) -> str:
    return next(name for name, known_id in level_ids().items() if known_id == level_id)


def is_stock(name: str) -> bool:
    """Whether the level is one of minigrid's classes or ours, with nothing around it."""
    spec = gymnasium.spec(level_ids()[name])
    is_known = str(spec.entry_point).startswith(("minigrid.envs", f"{__package__}."))
    return is_known and not spec.additional_wrappers and not spec.max_episode_steps


def start_level(name: str, seed: int | None, variant: int = 0, kwargs: dict[str, Any] | None = None) -> Level:
    """Build a new environment, so that nothing of an earlier episode can shape this one."""
    if not kwargs:
        if is_stock(name) and seed is not None:
            return _copy_of(*_layout(name, seed, variant))
        return _start(name, seed, variant, {})
    _check_kwargs(kwargs)
    try:
        return _start(name, seed, variant, kwargs)
    except MinigridError:
        raise
    except Exception as error:  # minigrid checks its arguments by asserts, or not at all
        raise ConfigError(f"{name} cannot be built with these level_kwargs: {one_line(repr(error))}") from None


@lru_cache(maxsize=256)
def _layout(name: str, seed: int, variant: int) -> tuple[bytes, dict[str, Any]]:
    """The episodes of a group share a seed, so it is built once. Its spaces never change."""
    env: MiniGridEnv = _start(name, seed, variant, {})
    spaces = {key: vars(env).pop(key) for key in ("action_space", "observation_space")}
    return pickle.dumps(env), spaces


def _copy_of(pickled: bytes, spaces: dict[str, Any]) -> MiniGridEnv:
    env = pickle.loads(pickled)
    vars(env).update(spaces)
    return env


def _check_kwargs(kwargs: dict[str, Any]) -> None:
    """They come over the wire, and must not open a window or ask for a grid that fills the memory."""
    if not isinstance(kwargs, dict):
        raise ConfigError("level_kwargs must map names to values.")
    for key, value in kwargs.items():
        if key in _NOT_FOR_CLIENTS:
            raise ConfigError(f"level_kwargs cannot set {key}. For the step cap, there is max_steps beside it.")
        values = value if isinstance(value, list) else [value]
        for each in values:
            if isinstance(each, list | dict) or (isinstance(each, int | float) and not abs(each) <= _LARGEST_KWARG):
                raise ConfigError(
                    f"level_kwargs takes words, numbers up to {_LARGEST_KWARG} and lists of those, "
                    f"and {one_line(key, 40)} is none. For more, register a level in a levels file."
                )


def _start(name: str, seed: int | None, variant: int, kwargs: dict[str, Any]) -> Level:
    spec = gymnasium.spec(level_ids()[name])
    level: Any
    if is_stock(name):
        level = load_env_creator(str(spec.entry_point))(**spec.kwargs | kwargs)
        level.gen_obs = dict  # `view.look` stands in for it
    else:
        level = UserLevel(gymnasium.make(spec, disable_env_checker=True, **kwargs), name)
    env = level.unwrapped
    if kwargs and env.width * env.height > _LARGEST_KWARG**2:
        raise ConfigError(f"level_kwargs may give a grid of {_LARGEST_KWARG**2:,} cells. Ask for a smaller one.")
    place = env.place_obj
    placements = count()

    def place_or_give_up(*args: Any, **kwargs: Any) -> Any:
        if next(placements) > _MAX_PLACEMENTS:
            raise EpisodeError(f"minigrid cannot build {name} with seed {seed}: its generator does not finish.")
        return place(*args, **kwargs)

    env.place_obj = place_or_give_up
    layout_seed = seed if seed is None else seed + (variant << 64)  # beyond any seed that a client can send
    try:
        with redirect_stdout(io.StringIO()):  # BabyAI prints each layout that it rejects
            level.reset(seed=layout_seed, options={"task": seed})
    except FileNotFoundError:
        if not name.startswith("WFC"):
            raise
        raise ConfigError(
            f"minigrid cannot build {name}: its wheel lacks the WFC patterns. Install it from its source tree."
        ) from None
    del env.place_obj
    return level
