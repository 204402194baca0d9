"""A hook is a function that a setting names, as `path/to/file.py:function` or `package.module:function`."""

import hashlib
import importlib
import inspect
import math
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.errors import ConfigError, RunError, one_line, suggest

# A stored run may name these without being trusted.
BUILT_IN = {
    "minigrid_agentloop.episode.wordle:letters_found",
    "minigrid_agentloop.episode.wordle:repeats",
    "minigrid_agentloop.rl.grpo:grpo",
    "minigrid_agentloop.rl.gigpo:gigpo",
}


class Hook:
    """Whatever goes wrong in it stops the run, since any stand-in for its result would be trained on."""

    def __init__(self, key: str, path: str, **offered: Any) -> None:
        """`key` is the setting, without `minigrid.`. The function also gets those of `offered` that it names."""
        self.key = key
        self._path = path
        self.module, function = _load(key, path)
        self.takes = offered.keys() & inspect.signature(function).parameters.keys()
        self._function = partial(function, **{name: offered[name] for name in self.takes})

    def __call__(self, argument: Any, about: object) -> Any:
        """`about` says what it is working on."""
        try:
            return self._function(argument)
        except RunError:
            raise
        except Exception as error:
            raise self.error(f"raised {one_line(repr(error))}", _task_in(error) or about) from error

    def error(self, problem: str, about: object) -> RunError:
        return RunError(f"minigrid.{self.key}={self._path}, given {about}, {problem}")

    def number(self, value: Any, about: object) -> float:
        """Check what it returned for one number."""
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if isinstance(value, str) or not math.isfinite(number):
            raise self.error(f"gave {one_line(repr(value), 60)}. It must give a finite number.", about)
        return number

    def items(self, values: Any, count: int, each: str, about: object) -> list[Any]:
        """Check what it returned for a list with one entry for `each` of `count` things."""
        if not is_list(values):
            raise self.error(f"gave {one_line(repr(values), 60)}. It must give a list, by {each}.", about)
        if len(values) != count:
            raise self.error(f"gave {len(values)} values for {count} {each}s. It must give one for each.", about)
        return list(values)


def is_list(value: Any) -> bool:
    """An array counts."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def hook_paths(settings: Settings) -> dict[str, str]:
    """Those that are set, by key."""
    return {key: path for key, path in settings.values(Role.CODE).items() if path}


def absolute(path: str) -> str:
    """Ray's workers do not share our working directory."""
    file, _, function = path.rpartition(":")
    if not file.endswith(".py"):
        return path
    return f"{Path(file).expanduser().resolve()}:{function}"


def hook_files(settings: Settings) -> dict[str, Path]:
    """Load each hook. Return the file of each of the user's own."""
    files = {}
    for key, path in hook_paths(settings).items():
        file = Hook(key, path).module.__file__
        if file and path not in BUILT_IN:
            files[key] = Path(file)
    return files


def _load(key: str, path: str) -> tuple[ModuleType, Callable[..., Any]]:
    source, _, name = absolute(path).rpartition(":" if ":" in path else ".")
    try:
        module = _import(source)
    except Exception as error:
        raise ConfigError(
            f"minigrid.{key}: cannot load {path} ({one_line(repr(error))}). "
            "Write package.module:function or path/to/file.py:function."
        ) from error
    function = getattr(module, name, None)
    if not callable(function):
        raise ConfigError(f"minigrid.{key}: {source} has no function {name}.{suggest(name, vars(module))}")
    return module, function


def search_the_working_directory() -> None:
    """Only once the user has named code. Until then it may be a downloaded run, whose files must not be imported."""
    if "" not in sys.path:
        sys.path.append("")


def _import(source: str) -> ModuleType:
    if not source.startswith("minigrid_agentloop."):
        search_the_working_directory()
    if source.endswith(".py"):
        return _run_file(source, Path(source).read_bytes())
    return importlib.import_module(source)


@cache
def _run_file(file: str, code: bytes) -> ModuleType:
    """Once, so that the hooks of one file share its variables."""
    module = ModuleType(f"minigrid_hooks_{hashlib.sha256(file.encode()).hexdigest()[:8]}")
    module.__file__ = file
    sys.modules[module.__name__] = module  # dataclasses look for it there
    exec(compile(code, file, "exec"), vars(module))
    return module


def _task_in(error: Exception) -> object:
    """The task of the episode that the innermost frame with one was working on."""
    task = None
    trace = error.__traceback__
    while trace:
        for value in trace.tb_frame.f_locals.values():
            if type(value).__name__ == "Episode":
                task = getattr(value, "task", task)
        trace = trace.tb_next
    return task
