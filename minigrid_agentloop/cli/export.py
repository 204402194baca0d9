"""`minigrid-agentloop export`: a run's checkpoint as a model that needs nothing of ours."""

from argparse import Namespace
from pathlib import Path

from minigrid_agentloop.config.compose import load_config
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import require
from minigrid_agentloop.launcher.console import say
from minigrid_agentloop.storage.run_folder import read_run
from minigrid_agentloop.storage.trained import find_checkpoint


def run(options: Namespace) -> None:
    settings = load_config(["~recipe", *options.overrides]).settings
    wanted = settings.export
    folder = Path(wanted.run or ".").expanduser().resolve()
    stored = read_run(folder) if wanted.run else None
    if not stored or stored["command"] not in ("train", "sft"):
        raise ConfigError("minigrid.export.run must name the out_dir of a `train` or `sft` run.")
    checkpoint = find_checkpoint(folder, stored, wanted.step)
    target = Path(settings.out_dir or folder / f"{wanted.format}-step{checkpoint.step}").expanduser().resolve()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise ConfigError(f"{target} is not empty. Choose another minigrid.out_dir, or delete it.")
    require("peft", extra="hf")
    from minigrid_agentloop.models.export import export

    export(checkpoint, target, wanted.format, wanted.dtype, settings.eval.trust_remote_code)
    say(f"Step {checkpoint.step} is in {target}")
