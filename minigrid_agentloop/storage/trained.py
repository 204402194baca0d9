"""Where trained weights are: in a run's checkpoint, or in an exported folder with a note of how they were trained."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import write_text
from minigrid_agentloop.storage import digests
from minigrid_agentloop.storage.checkpoints import best_of, last_checkpoint, read_state, validations
from minigrid_agentloop.storage.identity import counts
from minigrid_agentloop.storage.run_folder import METRICS, TINY_FOLDER, read_run

NOTE = "minigrid.yaml"
LAYOUTS = "trained_layouts.json"
SFT_MODEL = "model"  # the folder in which `sft` leaves its result
ADAPTER = "adapter"  # the folder in which a merged export keeps the adapter that went into it
# A run can go on training that adapter if it agrees on these keys of verl's `model`, and on the rank and alpha.
SHAPE_AN_ADAPTER = ("target_modules", "exclude_modules", "tokenizer_path", "custom_chat_template")
_MODEL = "actor_rollout_ref.model"


@dataclass(frozen=True)
class Checkpoint:
    """One step of a `train` or `sft` run. At step 0 there are no shards, and the weights are those it began with."""

    folder: Path
    run: dict[str, Any]
    step: int
    base_model: str
    shards: Path | None
    notebooks: dict[str, str]

    @property
    def kind(self) -> str:
        return kind_at(self.run, self.step)

    @property
    def model_config(self) -> dict[str, Any]:
        return self.run["actor_rollout_ref"]["model"]

    @property
    def base_digest(self) -> str | None:
        return digests.of_path(self.base_model)


def read_note(model: str | None) -> dict[str, Any] | None:
    if not model:
        return None
    folder = Path(model).expanduser()
    note = read_run(folder, NOTE)
    if note:
        for section, key in local_paths_in(note):
            section[key] = _seen_from(folder, section[key])
    return note


def local_paths_in(note: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """The places in a note that may name a file. An export stores those relative to itself."""
    prompt = note["minigrid"]["prompt"]
    places = [(prompt, "observation"), (prompt, "parser"), (note.get("adapter") or {}, "tokenizer_path")]
    return [(section, key) for section, key in places if section.get(key)]


def _seen_from(folder: Path, path: str) -> str:
    return os.path.normpath(folder.resolve() / path) if path.startswith(("./", "../")) else path


def exported_model(model: str | None) -> str | None:
    """Return the folder to start training from, where `model` is an export or the out_dir of `sft`."""
    folder = Path(model or "").expanduser().resolve()
    if model and (folder / SFT_MODEL / NOTE).exists():
        folder /= SFT_MODEL
    if model and (read_run(folder) or (folder / "adapter_config.json").exists()):
        raise ConfigError(
            f"{folder} holds no whole model. Make one with: minigrid-agentloop export minigrid.export.run=FOLDER"
        )
    return str(folder) if model and (folder / NOTE).exists() else None


def starting_model(model: dict[str, Any]) -> str:
    """The model that a run was told to start from, even if it began with that export's base and adapter."""
    adapter = Path(model.get("lora_adapter_path") or "")
    if adapter.name == ADAPTER and (adapter.parent / NOTE).exists():
        return str(adapter.parent)
    return model["path"]


def kind_at(run: dict[str, Any], step: int) -> str:
    """`base`, `SFT`, `RL` or `SFT+RL`."""
    start = run.get("began_as") or ("SFT" if run["actor_rollout_ref"]["model"]["lora_adapter_path"] else "base")
    if not step:
        return start
    if run["command"] == "sft":
        return "SFT"
    return "SFT+RL" if start.startswith("SFT") else "RL"


def find_checkpoint(folder: Path, run: dict[str, Any], step: int | Literal["best"] | None) -> Checkpoint:
    """`run` is the config in `folder`. With no step, it is the last."""
    checkpoints = Path(run["trainer"]["default_local_dir"])
    if step == "best":
        step = best_of(validations(folder / METRICS))
        if not step:
            raise ConfigError(f"{folder} has validated no checkpoint, so none is the best. Give a step, or none.")
    elif step is None:
        step = last_checkpoint(checkpoints)
        if not step:
            raise ConfigError(
                f"{folder} has no checkpoint yet. minigrid.eval.step=0 plays the model that it began with."
            )
    inner = "actor" if run["command"] == "train" else ""
    found = checkpoints.glob(str(Path("global_step_*", inner, "fsdp_config.json")))
    saved = sorted(int(path.relative_to(checkpoints).parts[0].rpartition("_")[2]) for path in found)
    if step and step not in saved:
        raise ConfigError(f"{folder} has no checkpoint of step {step}. There are: {', '.join(map(str, [0, *saved]))}.")
    source = run["trainer"].get("resume_from_path")
    if not step and source and counts("trainer.resume_from_path", run):
        raise ConfigError(f"{folder} began with the checkpoint {source}. Give that run, and that step.")
    shards = checkpoints / f"global_step_{step}" / inner if step else None

    base = base_model_of(folder, run)
    needs_its_weights = not shards or (shards / "lora_train_meta.json").exists()
    check_base(base, run["digests"].get(f"{_MODEL}.path") if needs_its_weights else None, folder)
    adapter = run["actor_rollout_ref"]["model"]["lora_adapter_path"]
    if adapter and not shards:
        check_base(adapter, run["digests"].get(f"{_MODEL}.lora_adapter_path"), folder)
    state = read_state(checkpoints / f"global_step_{step}") or {}
    return Checkpoint(folder, run, step, base, shards, state.get("notebooks", {}))


def check_base(base: str, digest: str | None, trained: Path | str) -> None:
    """An adapter loads on any weights of the right shape, and then plays badly without a word."""
    if Path(base).is_absolute() and not Path(base).exists():
        raise ConfigError(
            f"{trained} was trained from {base}, which is not there. Put it back, or move the two folders together."
        )
    if is_replaced(base, digest):
        raise ConfigError(
            f"{trained} was trained from other weights than those now in {base}: their digest was {digest}, and is "
            f"now {digests.of_path(base)}. Put the old ones back."
        )


def is_replaced(model: str, digest: str | None) -> bool:
    return bool(digest) and digests.of_path(model) not in (None, digest)


def base_of_adapter(adapter: Path) -> str | None:
    """An adapter that lies in its run's folder has moved with that run, which knows where the base is now."""
    base = json.loads((adapter / "adapter_config.json").read_text()).get("base_model_name_or_path")
    base = base and _seen_from(adapter, base)
    if not base or not Path(base).is_absolute() or Path(base).exists():
        return base
    for folder in adapter.parents[:2]:
        run = read_run(folder)
        if run and run["command"] in ("train", "sft") and Path(base_model_of(folder, run)).name == Path(base).name:
            return base_model_of(folder, run)
    return base


def base_model_of(folder: Path, run: dict[str, Any]) -> str:
    path = run["actor_rollout_ref"]["model"]["path"]
    return str(folder / TINY_FOLDER) if path == "tiny" else path


def read_layouts(folder: str | Path) -> dict[str, set[str]]:
    """The hashes of the first states and the layouts that the weights in `folder` were trained on, by level."""
    path = Path(folder) / LAYOUTS
    return {level: set(each) for level, each in json.loads(path.read_text())["levels"].items()} if path.exists() else {}


def inherited_layouts(model: dict[str, Any]) -> dict[str, set[str]]:
    """Those of the model and the adapter that a run begins with."""
    folders = {model["path"], model.get("lora_adapter_path"), starting_model(model)}
    return join_layouts(*(read_layouts(folder) for folder in folders if folder))


def join_layouts(*sources: dict[str, set[str]]) -> dict[str, set[str]]:
    joined: dict[str, set[str]] = {}
    for source in sources:
        for level, layouts in source.items():
            joined.setdefault(level, set()).update(layouts)
    return joined


def predates_hash_split(folder: str | Path) -> bool:
    """Whether the weights in `folder` were trained under a release that did not yet split the layouts by hash."""
    path = Path(folder) / LAYOUTS
    if path.exists():
        return not json.loads(path.read_text()).get("split_by_hash")
    return any(Path(folder).glob("checkpoints/global_step_*/actor"))  # the first release's runs have no such file


def write_layouts(folder: Path, layouts: dict[str, set[str]], run: Path | None = None) -> None:
    """`run` is the folder in which the weights were trained, if that is another."""
    stored = {"format_version": 1, "levels": {level: sorted(each) for level, each in layouts.items()}}
    if not predates_hash_split(run or folder):
        stored["split_by_hash"] = True
    write_text(folder / LAYOUTS, json.dumps(stored))
