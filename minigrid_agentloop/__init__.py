"""Post-train language models on MiniGrid and BabyAI with verl.

The names in `__all__` are the whole public Python surface. Every other module may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minigrid_agentloop.episode.types import Episode, Move, Observation, Reply, Rewrite, StopReason, Task, Turn
from minigrid_agentloop.errors import MinigridError

if TYPE_CHECKING:
    from minigrid_agentloop.evaluation.api import evaluate
    from minigrid_agentloop.evaluation.frames import load_episodes, load_metrics, read_episodes
    from minigrid_agentloop.server.display import describe

__all__ = [
    "Episode",
    "MinigridError",
    "Move",
    "Observation",
    "Reply",
    "Rewrite",
    "StopReason",
    "Task",
    "Turn",
    "describe",
    "evaluate",
    "load_episodes",
    "load_metrics",
    "read_episodes",
]
# Each of a run's processes imports this package, and few of them need pandas or minigrid.
_IMPORTED_ON_USE = {
    "describe": "server.display",
    "evaluate": "evaluation.api",
    "load_episodes": "evaluation.frames",
    "load_metrics": "evaluation.frames",
    "read_episodes": "evaluation.frames",
}


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_IMPORTED_ON_USE[name]}"), name)


def __dir__() -> list[str]:
    return __all__
