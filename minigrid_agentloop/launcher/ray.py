"""How Ray is started: with enough CPU slots not to hang, and with no call to or from another machine."""

import os
import secrets
import site
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.compose import ENV_VARS, Config
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.launcher import rendezvous
from minigrid_agentloop.launcher.modes import sampler_gpus
from minigrid_agentloop.policies.vllm_process import ON_LOOPBACK

RAY_INIT = "ray_kwargs.ray_init"
READ_ON_IMPORT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, keeps Ray on loopback on Linux too
    "RAY_task_events_report_interval_ms": "0",  # there is no dashboard to show them
}
# What verl's placement groups reserve.
_CPUS_PER_GPU = 3
_CPUS_PER_SAMPLER_GPU = 2


def is_local(config: Config) -> bool:
    return config.get(f"{RAY_INIT}.address") == "local"


def cpus_needed(config: Config) -> int:
    gpus = config.get("trainer.n_gpus_per_node") * config.get("trainer.nnodes")
    storage_units = config.get("transfer_queue.backend.SimpleStorage.num_data_storage_units")
    reserved = _CPUS_PER_GPU * gpus + _CPUS_PER_SAMPLER_GPU * sampler_gpus(config)
    return reserved + storage_units + 2  # the queue's controller, and one to start actors with


def check_ray(config: Config) -> str:
    needed = cpus_needed(config)
    given = config.get(f"{RAY_INIT}.num_cpus")
    if not is_local(config):
        if given is not None:
            raise ConfigError(f"{RAY_INIT}.num_cpus must be null when joining a cluster.")
        return f"needs {needed} CPU slots of the cluster"
    if config.get("trainer.nnodes") > 1:
        raise ConfigError("More than one node needs a Ray cluster. Use launch/grpo_cluster.sh.")
    if given is not None and given < needed:
        raise ConfigError(f"With {RAY_INIT}.num_cpus={given}, Ray would wait for ever. Set {needed} or more, or null.")
    return f"needs {needed} CPU slots, and is given that many on these {len(os.sched_getaffinity(0))} cores"


def local_ray_values(config: Config) -> dict[str, Any]:
    """What `ray.init` needs to start a Ray of the run's own."""
    if not is_local(config):
        return {}
    # Slots are bookkeeping, not cores. Ray starts an idle process for each, so a run takes no more than it needs.
    defaults: dict[str, Any] = {"num_cpus": cpus_needed(config), "include_dashboard": False}
    defaults["runtime_env.worker_process_setup_hook"] = f"{rendezvous.__name__}.{rendezvous.meet_in_a_file.__name__}"
    if config.get("trainer.device") == "cpu":
        gpus = config.get("trainer.n_gpus_per_node") + sampler_gpus(config)
        defaults |= {"num_gpus": gpus, "object_store_memory": 2**30}
    values = {f"{RAY_INIT}.{key}": value for key, value in defaults.items() if config.get(f"{RAY_INIT}.{key}") is None}
    values[f"{ENV_VARS}.HOME"] = str(Path.home())  # for model caches and logins
    # A cluster's shells often name an interface for runs on several nodes. Only an override counts here.
    for name, value in ON_LOOPBACK.items():
        if not config.was_given(f"{ENV_VARS}.{name}"):
            values[f"{ENV_VARS}.{name}"] = value
    return values


def driver_environment(config: Config, private_home: Path) -> dict[str, str]:
    """The environment for `main_ppo`. A local Ray and all its workers inherit it."""
    environment = dict(os.environ) | dict(config.get(f"{RAY_INIT}.runtime_env.env_vars") or {})
    environment |= {"PYTHONUNBUFFERED": "1", "HYDRA_FULL_ERROR": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # each of Ray's processes would compile verl anew
    if not is_local(config):
        return environment
    environment[rendezvous.FOLDER] = str(private_home)
    return environment | local_ray_environment(private_home)


def local_ray_environment(private_home: Path) -> dict[str, str]:
    # Unless this file is in its home, Ray's head asks the clouds' metadata addresses where it is running,
    # even with usage statistics off.
    (private_home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Ray would keep its token in that home too, where workers that have the real one back could not find it.
    token = private_home / "ray_auth_token"
    token.write_text(secrets.token_hex(32))
    return {
        "HOME": str(private_home),
        "RAY_AUTH_TOKEN_PATH": str(token),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",
        **ON_LOOPBACK,
        **READ_ON_IMPORT,
    }
