"""Our part of a checkpoint, and which one is whole. verl writes its marker in place, so a kill can tear it."""

import json
import shutil
from pathlib import Path
from typing import Any

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import read_jsonl, write_text

_VERL_MARKER = "latest_checkpointed_iteration.txt"
_COMPLETE = "complete"
_STATE = "minigrid_state.json"
_STATE_VERSION = 1


def write_state(checkpoint: Path, state: dict[str, Any]) -> None:
    write_text(checkpoint / _STATE, json.dumps({"format_version": _STATE_VERSION, **state}, indent=1))


def read_state(checkpoint: Path) -> dict[str, Any] | None:
    """The curriculum's state and the notebooks."""
    if not (checkpoint / _STATE).exists():
        return None
    state = json.loads((checkpoint / _STATE).read_text())
    if state["format_version"] > _STATE_VERSION:
        raise ConfigError(f"{checkpoint} was written by a newer release. Upgrade minigrid-agentloop.")
    for name in state.get("notebooks", {}):
        if Path(name).name != name:  # it will be written to, and the folder may be anybody's
            raise ConfigError(f"{checkpoint / _STATE} names a notebook outside its folder. Choose another checkpoint.")
    return state


def mark_complete(folder: Path, step: int) -> None:
    write_text(folder / f"global_step_{step}" / _COMPLETE, "")


def validations(metrics: Path) -> dict[int, tuple[float, float]]:
    """The success rate and the reward of each step that was trained and validated."""
    lines = read_jsonl(metrics) if metrics.exists() else []
    validated = [line for line in lines if line["step"] and line.get("val/success") is not None]
    return {line["step"]: (line["val/success"], line.get("val/reward") or 0.0) for line in validated}


def best_of(scores: dict[int, tuple[float, float]]) -> int | None:
    """Of equals, the latest."""
    return max(scores, key=lambda step: (scores[step], step), default=None)


def delete_old_weights(folder: Path, step: int, keep: int | None, metrics: Path) -> None:
    """Keep those of the best validation, and the last `keep` up to `step`."""
    if not keep:
        return
    saved = [each for each in _steps(folder, _COMPLETE) if each <= step]
    best = best_of({each: score for each, score in validations(metrics).items() if each in saved})
    for old in set(saved[:-keep]) - {best}:
        (folder / f"global_step_{old}" / _COMPLETE).unlink()
        for role in ("actor", "critic"):
            shutil.rmtree(folder / f"global_step_{old}" / role, ignore_errors=True)


def last_checkpoint(folder: Path) -> int:
    """Return the step that verl will resume from, or 0. Its marker is first made to name a checkpoint that is whole.

    verl would start from step 0, without a word, if the marker were torn or gone, or its checkpoint deleted.
    """
    marker = folder / _VERL_MARKER
    text = marker.read_text().strip() if marker.exists() else ""
    named = int(text) if text.isdigit() else 0
    if named and _has_weights(folder, named):
        return named
    # A later one than the marker's may be half written, unless we have marked it.
    candidates = {*_steps(folder, _COMPLETE), *(step for step in _steps(folder, "") if step < named)}
    step = max((step for step in candidates if _has_weights(folder, step)), default=0)
    if named and not step:
        raise ConfigError(
            f"The checkpoint of step {named} is gone from {folder}, and there is no earlier one. Restore it, "
            f"or delete {_VERL_MARKER} there to start again from step 0."
        )
    if step:
        write_text(marker, str(step))
    elif marker.exists():
        marker.unlink()
    return step


def _has_weights(folder: Path, step: int) -> bool:
    return any((folder / f"global_step_{step}").rglob("model_world_size_*.pt"))


def _steps(folder: Path, holding: str) -> list[int]:
    names = [
        path.name.removeprefix("global_step_") for path in folder.glob("global_step_*") if (path / holding).exists()
    ]
    return sorted(int(name) for name in names if name.isdigit())
