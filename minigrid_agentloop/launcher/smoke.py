"""`doctor --smoke`: two real steps with a run's own settings, and what they say of the whole run."""

import math
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import psutil

from minigrid_agentloop.config.compose import Config
from minigrid_agentloop.files import read_jsonl
from minigrid_agentloop.launcher.ray import is_local
from minigrid_agentloop.launcher.resolve import with_derived_values
from minigrid_agentloop.launcher.train import MAIN_PPO, train
from minigrid_agentloop.models.devices import query_gpus
from minigrid_agentloop.models.memory_fit import GIB
from minigrid_agentloop.rl.agreement import LOGPROB_GAP
from minigrid_agentloop.storage.run_folder import METRICS

_SECONDS_BETWEEN_LOOKS = 1.0


@dataclass
class Usage:
    """Peaks in bytes: of the fullest GPU, and of this process with all its descendants."""

    gpu: float = 0
    host: float = 0
    seconds: float = 0


def smoke_test(chosen: Config) -> dict[str, str]:
    """Return what was found. After a failure the folder stays, with the log."""
    whole_run = with_derived_values(chosen)
    # Beside the run's own folder, a cluster's nodes reach it.
    folder = whole_run.out_dir.with_name(f"{whole_run.out_dir.name}-smoke-{uuid4().hex[:6]}")
    short = with_derived_values(_shortened(chosen, folder))
    with _measuring(short) as usage:
        train(short, MAIN_PPO, report=lambda *_: None)
    found = _findings(whole_run, short, usage)
    shutil.rmtree(folder)
    return found


def _shortened(config: Config, folder: Path) -> Config:
    """Two steps, a checkpoint and about one batch of validation episodes, all of them inside `folder`."""
    settings = config.settings
    if settings.memory.dir and Path(settings.memory.dir).expanduser().is_dir():
        shutil.copytree(Path(settings.memory.dir).expanduser(), folder / "memory")
    batch = config.get("data.train_batch_size") * config.get("actor_rollout_ref.rollout.n")
    changes = {
        "minigrid.out_dir": str(folder),
        "minigrid.memory.dir": None,
        "trainer.default_local_dir": str(folder / "checkpoints"),
        "trainer.resume_mode": "auto",
        "trainer.resume_from_path": None,
        "trainer.rollout_data_dir": None,
        "trainer.logger": ["console"],
        "trainer.total_training_steps": 2,
        "trainer.save_freq": 2,
        "trainer.test_freq": 2,
        "trainer.val_before_train": False,
        "data.val_max_samples": batch,
    }
    return config.with_values(changes)


@contextmanager
def _measuring(config: Config) -> Iterator[Usage]:
    usage = Usage()
    began = time.monotonic()
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_SECONDS_BETWEEN_LOOKS):
            usage.host = max(usage.host, _host_bytes())
            if config.get("trainer.device") != "cpu":
                usage.gpu = max([usage.gpu, *(gpu.used for gpu in query_gpus())])

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield usage
    finally:
        done.set()
        usage.seconds = time.monotonic() - began


def _findings(whole_run: Config, smoke: Config, usage: Usage) -> dict[str, str]:
    steps = list(read_jsonl(smoke.out_dir / METRICS))
    gpu = f"{usage.gpu / GIB:.1f} GiB on the fullest GPU, and " if usage.gpu else ""
    where = "" if is_local(smoke) else "; the cluster's own processes are not counted"
    gaps = ", then ".join(f"{step[LOGPROB_GAP]:.1e}" for step in steps if step.get(LOGPROB_GAP) is not None)
    limit = smoke.settings.max_logprob_gap
    return {
        "peak": f"{gpu}{usage.host / GIB:.1f} GiB on the host{where}",
        "gap": f"{gaps or 'not measured'}; the limit is {f'{limit:g}' if limit else 'off'}",
        "time": forecast(whole_run, steps, usage.seconds),
    }


def forecast(config: Config, steps: list[dict[str, Any]], smoke_seconds: float) -> str:
    """The second step stands for all of them, since the first also warms up."""
    total = config.get("trainer.total_training_steps")
    last = steps[-1]
    saving = last["timing_s/save_checkpoint"]
    testing = last["timing_s/testing"]
    stepping = last["timing_s/step"] - saving
    starting = smoke_seconds - sum(step["timing_s/step"] for step in steps) - testing
    settings = config.settings
    repeats = config.get("actor_rollout_ref.rollout.val_kwargs.n")
    validating = testing * settings.rows.val * len(settings.levels_for("val")) * repeats / last["val/episodes"]
    validations = _times(total, config.get("trainer.test_freq")) + config.get("trainer.val_before_train")
    saves = _times(total, config.get("trainer.save_freq"))
    seconds = starting + total * stepping + validations * validating + saves * saving
    return (
        f"about {_duration(seconds)} in all: {_duration(starting)} to start, "
        f"{total} x {_duration(stepping)} for steps, {validations} x {_duration(validating)} for validation "
        f"and {saves} x {_duration(saving)} for checkpoints"
    )


def _times(steps: int, every: int) -> int:
    """verl also saves and validates at the last step."""
    return math.ceil(steps / every) if every > 0 else 0


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _host_bytes() -> int:
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss  # counts a shared page once
    return total
