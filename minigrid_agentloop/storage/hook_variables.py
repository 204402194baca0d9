"""What a hook keeps from step to step, such as counts, goes into the checkpoint: its file's variables that changed."""

import base64
import io
import pickle
from collections import deque
from typing import Any

import numpy as np

from minigrid_agentloop.config.hooks import Hook
from minigrid_agentloop.episode import types
from minigrid_agentloop.errors import RunError, one_line

_DATA = (int, float, str, tuple, list, set, dict, deque, np.ndarray)
# Nothing else is unpickled, so a checkpoint cannot run code.
_ALLOWED = {
    "builtins": {"int", "float", "list", "set", "frozenset", "dict"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "numpy": {"dtype"},
    "numpy._core.multiarray": {"scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    types.__name__: {name for name, value in vars(types).items() if getattr(value, "__module__", "") == types.__name__},
}


class HookVariables:
    def __init__(self, hooks: list[Hook], **namespaces: Any) -> None:
        """The attributes of any further `namespaces` are kept in the same way."""
        self._modules = {hook.key: hook.module for hook in hooks} | namespaces
        # A constant is left to the file, where the user may edit it.
        self._at_first = {key: _pickled(vars(module)) for key, module in self._modules.items()}

    def save(self) -> dict[str, dict[str, str]]:
        saved: dict[str, dict[str, str]] = {}
        for key, module in self._modules.items():
            for name, pickled in _pickled(vars(module)).items():
                if pickled != self._at_first[key].get(name):
                    _unpickle(pickled, key, name)  # so that it fails now, and not on the resume
                    saved.setdefault(key, {})[name] = base64.b64encode(pickled).decode()
        return saved

    def restore(self, saved: dict[str, dict[str, str]]) -> None:
        for key, module in self._modules.items():
            for name, encoded in saved.get(key, {}).items():
                value = _unpickle(base64.b64decode(encoded), key, name)
                live = getattr(module, name, None)
                if isinstance(live, dict) and isinstance(value, dict):  # it keeps its kind, and its default
                    live.clear()
                    live.update(value)
                else:
                    setattr(module, name, value)


def _pickled(variables: dict[str, Any]) -> dict[str, bytes]:
    pickles = {}
    for name, value in variables.items():
        if isinstance(value, _DATA) and not name.startswith("__"):
            try:
                pickles[name] = pickle.dumps(dict(value) if isinstance(value, dict) else value, protocol=5)
            except Exception:  # a constant may hold anything; any other is refused when it is saved
                pickles[name] = repr(value).encode()
    return pickles


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return super().find_class(module, name)


def _unpickle(pickled: bytes, key: str, name: str) -> Any:
    try:
        return _Unpickler(io.BytesIO(pickled)).load()
    except Exception as error:
        raise RunError(
            f"A checkpoint cannot keep the variable {name} of minigrid.{key} ({one_line(error, 80)}). Let it hold only "
            "numbers, text, arrays and episodes, in Python's own containers."
        ) from None
