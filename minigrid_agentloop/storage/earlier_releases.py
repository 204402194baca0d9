"""What earlier releases stored, in today's form."""

from pathlib import Path
from typing import Any

from minigrid_agentloop.config.settings import Settings

_WEIGHTS = ("*.safetensors", "*.bin", "model_*.pt", "actor/model_*.pt")


def settings_in(stored: dict[str, Any]) -> Settings:
    """A setting that is newer than the run has its default, unless that would change what the run did."""
    settings = Settings.parse(stored["minigrid"])
    if "level_rules" in stored["minigrid"].get("prompt", {}):
        return settings
    return settings.with_values({"prompt.level_rules": False})


def with_digests(run: dict[str, Any], folder: Path) -> dict[str, Any]:
    """They had a few, each under a name of its own, and knew weights only by when they were written."""
    run = dict(run)
    digests = {f"minigrid.reward.functions.{name}": digest for name, digest in run.pop("reward_code", {}).items()}
    digests |= {f"minigrid.{key}": digest for key, digest in run.pop("hook_code", {}).items()}
    if "levels_code" in run:
        digests["minigrid.env.levels_file"] = run.pop("levels_code")
    for place, digest in enumerate(run.pop("demonstrations", [])):
        digests[f"minigrid.sft.demos[{place}]" if place else "minigrid.sft.demos"] = digest
    if run["command"] in ("eval", "demos"):
        departures = Settings.parse(run["minigrid"]).departures()
        run["not_default"] = [key for key in departures if key != "prompt.level_rules"]
    if "player" in run:
        run["player"] = dict(run["player"])
        if run["minigrid"]["eval"]["policy"] == "auto":  # only `evaluate` leaves it so
            run["player"]["function"] = run["player"]["name"]
        written = run["player"].pop("weights_written", None)
        was_copied = run["minigrid"]["out_dir"] != str(folder)  # which renews those times
        if written and not was_copied and _last_written(run["player"]) > written:
            digests["player.model"] = "unknown"
    return run | {"digests": digests}


def _last_written(player: dict[str, Any]) -> int:
    checkpoint = player["run"] and f"{player['run']}/checkpoints/global_step_{player['step']}"
    folders = [Path(path) for path in (player["model"], player["adapter"], checkpoint) if path]
    files = [file for folder in folders for pattern in _WEIGHTS for file in folder.glob(pattern)]
    return max((int(file.stat().st_mtime) for file in files), default=0)
