"""A run's logs, kept in step with the checkpoint across a resume."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minigrid_agentloop.episode.record import to_record
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.files import append_jsonl, json_line, read_jsonl, replacing, write_text
from minigrid_agentloop.storage.run_folder import EPISODES, GROUPS, METRICS, NOTEBOOKS

FORMAT_VERSION = 1


class RunLog:
    def __init__(self, out_dir: Path, train_share: float) -> None:
        self._out_dir = out_dir
        self._train_share = train_share

    def add_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        append_jsonl(self._out_dir / METRICS, [{"step": step, "format_version": FORMAT_VERSION, **_plain(metrics)}])

    def add_episodes(self, step: int, phase: str, groups: list[list[Episode]]) -> None:
        """Write whole groups, evenly spread, since an episode is best read beside those it was compared with."""
        share = self._train_share if phase == "train" else 1.0
        records = []
        for number, group in enumerate(groups):
            in_the_run = (step - 1) * len(groups) + number
            is_sampled = math.ceil((in_the_run + 1) * share) > math.ceil(in_the_run * share)
            for rollout, episode in enumerate(group):
                if is_sampled or episode.error:
                    place = {"step": step, "phase": phase, "group": number, "rollout": rollout}
                    records.append(place | to_record(episode))
        append_jsonl(self._out_dir / EPISODES, records)

    def add_group(self, step: int, group: dict[str, Any]) -> None:
        append_jsonl(self._out_dir / GROUPS, [{"step": step, "format_version": FORMAT_VERSION, **group}])

    def add_notebooks(self, step: int, texts: dict[str, str]) -> None:
        if texts:
            records = [{"step": step, "format_version": FORMAT_VERSION, "name": n, "text": t} for n, t in texts.items()]
            append_jsonl(self._out_dir / NOTEBOOKS, records)

    def stash_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        """Keep what is known of a step whose checkpoint is about to be saved, in case its line is never written."""
        write_text(self._stash(step), json.dumps(_plain(metrics)))

    def rewind(self, step: int) -> dict[str, Any] | None:
        """Set aside what happened after the checkpoint of `step`. If that step has no line, return its stash."""
        self._out_dir.mkdir(parents=True, exist_ok=True)

        def is_saved(record: dict[str, Any]) -> bool:
            return step > 0 and record["step"] <= step  # without a checkpoint, step 0's validation is played again

        logged = step in self._keep(METRICS, is_saved)
        played_again = None if logged else (step, "val")
        self._keep(EPISODES, lambda record: is_saved(record) and (record["step"], record["phase"]) != played_again)
        self._keep(NOTEBOOKS, is_saved)
        self._keep(GROUPS, is_saved)
        if logged or not step:
            return None
        return json.loads(self._stash(step).read_text()) if self._stash(step).exists() else {}

    def _stash(self, step: int) -> Path:
        return self._out_dir / "checkpoints" / f"global_step_{step}" / "metrics.json"

    def _keep(self, name: str, wanted: Callable[[dict[str, Any]], bool]) -> set[int]:
        path = self._out_dir / name
        steps = set()
        if path.exists():
            with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as kept:
                for record in read_jsonl(path):
                    if wanted(record):
                        kept.write(json_line(record))
                        steps.add(record["step"])
                    else:
                        append_jsonl(path.with_suffix(".abandoned.jsonl"), [record])
        return steps


def _plain(metrics: dict[str, Any]) -> dict[str, float | None]:
    """numpy and torch numbers as JSON can hold them. NaN and infinity become null."""
    numbers = {name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()}
    return {name: value if math.isfinite(value) else None for name, value in numbers.items()}
