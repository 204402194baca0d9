"""Run on each node of a cluster with a question on stdin. It exits with the first thing that the node lacks."""

import asyncio
import json
import os
import sys
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from minigrid_agentloop.client.errors import Unreachable
from minigrid_agentloop.client.remote import get_json
from minigrid_agentloop.config.address import parse_address, read_token
from minigrid_agentloop.config.hooks import hook_files
from minigrid_agentloop.config.settings import EnvSettings, Settings
from minigrid_agentloop.errors import ConfigError, MinigridError
from minigrid_agentloop.launcher.checks.machine import VERL_VERSION, check_gpu_host, check_memory
from minigrid_agentloop.launcher.tracking import check_wandb_login
from minigrid_agentloop.models.memory_fit import Workload

_PLUGIN = "minigrid_agentloop.training.plugin"


def check_node(question: dict[str, Any]) -> None:
    settings = Settings.parse(question["minigrid"])
    for marker in map(Path, question["markers"]):
        if not marker.exists() or not os.access(marker.parent, os.W_OK):
            raise ConfigError(
                f"{marker.parent} is not shared with this node, or not writable there. "
                "Put minigrid.out_dir on storage that every node mounts at the same path."
            )
    model = Path(question["model"])
    if model.is_absolute() and not model.exists():
        raise ConfigError(f"The model folder {model} is missing. Every node needs it at the same path.")
    _check_server(settings.env)
    hook_files(settings)
    for module in question["modules"]:
        if not find_spec(module):
            raise ConfigError(f"{module} is not installed for {sys.executable}.")
    if os.environ.get("ROCR_VISIBLE_DEVICES") and (question["gpus"] or os.environ.get("CUDA_VISIBLE_DEVICES")):
        raise ConfigError("verl refuses ROCR_VISIBLE_DEVICES, which Slurm may have set. Unset it before `ray start`.")
    if question["gpus"]:
        check_gpu_host(question["gpus"], question["needs_bf16"])
    if question["gpus"] and question["workload"]:
        check_memory(Workload.from_json(question["workload"]))
    if question["needs_wandb"]:  # verl's trainer may be placed on any node
        check_wandb_login()
    _check_plugin()


def _check_server(settings: EnvSettings) -> None:
    if settings.url is None:
        return
    address = parse_address(settings.url, read_token(settings.token_env))
    try:
        asyncio.run(get_json(address, "/health", settings.call_timeout))
    except Unreachable as error:
        if address.is_loopback:
            raise ConfigError(
                f"{address} is a loopback address, which here means this node and not the server's. "
                "Give an address that all nodes reach, or unset minigrid.env.url for a server on each."
            ) from None
        raise ConfigError(f"{address} cannot be reached from this node: {error}.") from None


def _check_plugin() -> None:
    version = metadata.version("verl")
    if version != VERL_VERSION:
        raise ConfigError(f"verl is {version} here. Install {VERL_VERSION}.")
    import_module("verl")
    if _PLUGIN not in sys.modules:
        import_module(_PLUGIN)  # raises what verl swallowed, if anything
        raise ConfigError("verl does not load the plugin. Install this package, and unset VERL_USE_EXTERNAL_PLUGINS.")


if __name__ == "__main__":
    try:
        check_node(json.load(sys.stdin))
    except MinigridError as error:
        sys.exit(str(error))
