"""The files and folders that a stored config names, and where they are once its own folder has moved."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.dotted_keys import matches
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.storage import digests

_HOOKS = " ".join(f"minigrid.{key} minigrid.{key}.*" for key in Settings.keys_with(Role.CODE))
_PATHS = f"""
    *path  *[._]dir  *_file  *_files  *_lib  player.model  player.adapter  player.run  player.tokenizer
    minigrid.sft.demos  minigrid.demos.source  {_HOOKS}
"""
_NOT_PATHS = "digests.*  made_by.*  minigrid.*_args.*  minigrid.*_kwargs.*"


def is_hook(key: str) -> bool:
    return matches(key, _HOOKS)


def is_library(key: str) -> bool:
    return key.partition("[")[0].endswith("_lib")


def change_paths(tree: dict[str, Any], change: Callable[[str, str], Any], prefix: str = "") -> dict[str, Any]:
    """A copy with `change(key, path)` for each path. In a list, the second one's key is `key[1]`."""
    copy = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict):
            value = change_paths(value, change, f"{key}.")
        elif value and isinstance(value, str | list) and matches(key, _PATHS) and not matches(key, _NOT_PATHS):
            if isinstance(value, str):
                value = change(key, value)
            else:
                value = [change(f"{key}[{place}]" if place else key, str(path)) for place, path in enumerate(value)]
        copy[name] = value
    return copy


def paths_in(run: dict[str, Any]) -> dict[str, str]:
    paths: dict[str, str] = {}
    change_paths(run, paths.__setitem__)
    return paths


def moved_to(folder: Path, run: dict[str, Any]) -> dict[str, Any]:
    """The config of a run that now lies in `folder`, with the paths of whatever has moved along with it."""
    old = run["minigrid"]["out_dir"]
    if old == str(folder):
        return run
    if not old:
        return run | {"minigrid": run["minigrid"] | {"out_dir": str(folder)}}

    def follow(key: str, path: str) -> str:
        if is_hook(key):
            file, colon, function = path.rpartition(":")
            return f"{after_move(file, old, folder)}{colon}{function}"
        return after_move(path, old, folder, run.get("digests", {}).get(key))

    return change_paths(run, follow)


def after_move(path: str, old: str, new: Path, digest: str | None = None) -> str:
    """Where `path` is, now that the folder `old` is `new`. A namesake at the new place may be something else."""
    if not Path(path).is_absolute():
        return path
    beside = os.path.normpath(new / os.path.relpath(path, old))
    if beside == path or Path(path).is_relative_to(old):
        return beside
    if not os.path.lexists(beside):
        return path
    if not os.path.lexists(path) or digests.of_path(beside) == (digest or digests.of_path(path)):
        return beside
    return path
