"""Checking every node of a Ray cluster before any of them loads a model."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from typing import Any

from minigrid_agentloop.config.compose import ATTENTION, MODEL, Config
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.launcher.checks.machine import uses_bf16
from minigrid_agentloop.launcher.console import warn
from minigrid_agentloop.launcher.modes import sampler_gpus
from minigrid_agentloop.launcher.ray import cpus_needed
from minigrid_agentloop.launcher.tracking import uses_wandb
from minigrid_agentloop.models.memory_fit import Workload

_NODE_SECONDS = 180


def check_cluster(config: Config, workload: Workload | None) -> str:
    import ray

    options = config.resolved()["ray_kwargs"]["ray_init"]
    try:
        ray.init(options["address"], runtime_env=options["runtime_env"], logging_level="ERROR")
    except ConnectionError as error:
        raise ConfigError(f"Cannot join the Ray cluster: {one_line(error)} Check RAY_ADDRESS.") from None
    try:
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        _check_resources(config, [node["Resources"] for node in nodes])
        problems = _ask_nodes(config, workload, nodes)
    finally:
        ray.shutdown()
    if problems:
        raise ConfigError("\n".join(problems))
    if len(nodes) == 1:
        warn(
            "Warning: on a Ray cluster, TransferQueue, vLLM and torch take connections from other machines, with no "
            "login. One node needs no cluster: with ray_kwargs.ray_init.address=local they stay on loopback."
        )
    return f"{len(nodes)} nodes have the plugin, the folders and a server"


def _check_resources(config: Config, nodes: list[dict[str, float]]) -> None:
    wanted = config.get("trainer.nnodes")
    per_node = config.get("trainer.n_gpus_per_node")
    fitting = sum(node.get("GPU", 0) >= per_node and node["CPU"] >= 3 * per_node for node in nodes)
    if fitting < wanted:
        raise ConfigError(
            f"The run needs {wanted} nodes with {per_node} GPU and {3 * per_node} CPU slots each, and the cluster "
            f"has {fitting}. Add nodes, or lower trainer.nnodes or trainer.n_gpus_per_node."
        )
    gpus = sum(node.get("GPU", 0) for node in nodes)
    if gpus < wanted * per_node + sampler_gpus(config):
        raise ConfigError(
            f"The sampler needs {sampler_gpus(config)} GPUs of its own, and the trainer leaves "
            f"{gpus - wanted * per_node:g}. Add nodes, or lower actor_rollout_ref.rollout.n_gpus_per_node."
        )
    cpus = sum(node["CPU"] for node in nodes)
    needed = cpus_needed(config)
    if cpus < needed:
        raise ConfigError(
            f"The cluster has {cpus:g} CPU slots; with under {needed} Ray waits for ever. Raise --num-cpus."
        )


def _needs_of_gpus(config: Config, node: dict[str, Any]) -> dict[str, Any]:
    if not node["Resources"].get("GPU"):
        return {"gpus": 0, "modules": []}
    if config.get("trainer.device") == "cpu":
        return {"gpus": 0, "modules": ["vllm", "minigrid_vllm_on_cpu"] if config.rehearsing else []}
    modules = [config.get("actor_rollout_ref.rollout.name")]
    if "flash" in config.get(ATTENTION):
        modules.append("flash_attn")
    return {"gpus": min(int(node["Resources"]["GPU"]), config.get("trainer.n_gpus_per_node")), "modules": modules}


def _ask_nodes(config: Config, workload: Workload | None, nodes: list[dict[str, Any]]) -> list[str]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Nested, so that Ray sends the function itself: this package may be the very thing that a node lacks.
    @ray.remote(num_cpus=0)
    def ask(question: str, seconds: float) -> str:
        command = [sys.executable, "-m", "minigrid_agentloop.launcher.checks.node_check"]
        if not os.environ.get("CUDA_VISIBLE_DEVICES", "unset"):  # Ray may hide them from a task that asks for none
            del os.environ["CUDA_VISIBLE_DEVICES"]
        try:
            done = subprocess.run(command, input=question, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            return f"The checks did not finish in {seconds:g} s."
        if "No module named 'minigrid_agentloop" in done.stderr:
            return f"minigrid-agentloop is not installed for {sys.executable}. Install it on every node."
        return (done.stderr.strip().splitlines() or ["The checks crashed."])[-1] if done.returncode else ""

    folders = {config.out_dir, config.out_dir / config.get("trainer.default_local_dir")}
    markers = []
    try:
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
            markers.append(tempfile.NamedTemporaryFile(dir=folder, prefix=".shared-"))  # noqa: SIM115
        question = {
            "minigrid": config.resolved()["minigrid"],
            "markers": [marker.name for marker in markers],
            "model": config.get(MODEL),
            "needs_bf16": uses_bf16(config),
            "needs_wandb": uses_wandb(config),
            "workload": asdict(workload) if workload else None,
        }
        answers = ray.get(
            [
                ask.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(
                    json.dumps(question | _needs_of_gpus(config, node)), _NODE_SECONDS
                )
                for node in nodes
            ]
        )
    finally:
        for marker in markers:
            marker.close()
    return [
        f"Node {node['NodeManagerAddress']} ({node['NodeID'][:8]}): {one_line(answer, 600)}"
        for node, answer in zip(nodes, answers, strict=True)
        if answer
    ]
