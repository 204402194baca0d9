"""Checks of this machine: packages, GPUs and disk."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from minigrid_agentloop.config.compose import ENV_VARS, Config
from minigrid_agentloop.config.requirements import has_critic
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.files import is_installed
from minigrid_agentloop.launcher.forking import PY_EXECUTABLE
from minigrid_agentloop.launcher.modes import sampler_gpus
from minigrid_agentloop.models.devices import query_gpus
from minigrid_agentloop.models.memory_fit import Workload, check_fit
from minigrid_agentloop.packages import import_model_libraries

VERL_VERSION = "0.9.1"
_OLDEST_DRIVER = 580  # the wheels of torch and vLLM are built for CUDA 13
_OLDEST_CAPABILITY = 7.5
_FIRST_WITH_BF16 = 8.0
_MIXED_PRECISION = "actor_rollout_ref.actor.fsdp_config.mixed_precision"
_GIB = 2**30


def check_packages(config: Config) -> str:
    uses_vllm = config.get("actor_rollout_ref.rollout.name") == "vllm"
    fix = f"In a checkout, run: pip install -e '.[{_extra_for(config)}]'"
    try:
        names = ["verl", "torch", "transformers", "ray", "TransferQueue", *(["vllm"] if uses_vllm else [])]
        versions = {name: metadata.version(name) for name in names}
    except metadata.PackageNotFoundError as error:
        raise ConfigError(f"{error.name} is not installed. {fix}") from None
    if versions["verl"] != VERL_VERSION:
        raise ConfigError(f"The trainer needs verl {VERL_VERSION}, and this is {versions['verl']}. {fix}")
    trl = find_spec("trl")  # wherever it is installed, verl imports a class that newer versions have dropped
    if trl and trl.origin and not any(Path(trl.origin).parent.rglob("modeling_value_head.py")):
        raise ConfigError(f"verl fails to load a model beside {trl.origin}. Move or uninstall it, or use trl==0.27.0.")
    if config.rehearsing and not is_installed("minigrid_vllm_on_cpu"):
        raise ConfigError("A rehearsal needs one more package. In a checkout, run: pip install ./vllm_on_cpu")
    if config.get("actor_rollout_ref.rollout.checkpoint_engine.backend") == "nccl" and not is_installed("cupy"):
        raise ConfigError(
            f"verl sends weights by NCCL through CuPy. Run: pip install 'verl[cupy-cu130]=={VERL_VERSION}'"
        )
    if not metadata.entry_points(group="verl.plugins", name="minigrid_agentloop"):
        raise ConfigError(f"verl cannot find the plugin, because this package is not installed. {fix}")
    allowed = os.environ.get("VERL_USE_EXTERNAL_PLUGINS", "auto").strip().lower()
    if allowed != "auto" and "minigrid_agentloop" not in allowed:
        raise ConfigError("VERL_USE_EXTERNAL_PLUGINS shuts out minigrid_agentloop. Unset it.")
    import_model_libraries(_extra_for(config), needs_torchvision=uses_vllm or config.settings.env.has_pictures)
    return ", ".join(f"{name} {version}" for name, version in versions.items())


@contextmanager
def checking_imports(config: Config, python: str | None = None) -> Iterator[None]:
    """Import what the workers will, in their Python and beside the block, since that takes many seconds."""
    modules = ["verl", "minigrid_agentloop.training.trainer"]
    if config.get("actor_rollout_ref.rollout.name") == "vllm":
        modules.append("vllm.v1.engine.async_llm")
    program = shlex.split(config.get(PY_EXECUTABLE) or "") or [python or sys.executable]
    environment = os.environ | dict(config.get(ENV_VARS))
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [*program, "-m", "minigrid_agentloop.packages", _extra_for(config), *modules]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as importer:
        try:
            yield
            said = importer.communicate()[0].decode(errors="replace").strip()
        finally:
            importer.kill()
    if importer.returncode:
        crash = f"Importing {', '.join(modules)} crashes Python. Install the packages anew, in a new environment."
        raise ConfigError(said.splitlines()[-1] if importer.returncode == 1 and said else crash)


def _extra_for(config: Config) -> str:
    return "gpu" if config.get("actor_rollout_ref.rollout.name") == "vllm" else "cpu"


def check_gpus(config: Config) -> str:
    if config.get("trainer.device") == "cpu":
        return "none needed"
    return check_gpu_host(config.get("trainer.n_gpus_per_node") + sampler_gpus(config), uses_bf16(config))


def uses_bf16(config: Config) -> bool:
    trainer_type = config.get(f"{_MIXED_PRECISION}.param_dtype") or "bf16"
    return bool({trainer_type, config.get("actor_rollout_ref.rollout.dtype")} & {"bf16", "bfloat16"})


def check_gpu_host(wanted: int, needs_bf16: bool = False) -> str:
    gpus = query_gpus()
    if not gpus:
        raise ConfigError("No NVIDIA GPU was found. Add --rehearse to try this run on a CPU, or use recipe=cpu.")
    if len(gpus) < wanted:
        raise ConfigError(
            f"The run needs {wanted} GPUs here, but {len(gpus)} GPUs are visible. Lower trainer.n_gpus_per_node or, in "
            "separate_async, actor_rollout_ref.rollout.n_gpus_per_node."
        )
    gpu = min(gpus[:wanted], key=lambda gpu: gpu.capability)
    # NVIDIA's compatibility package lets an older data-centre driver run CUDA 13.
    if int(gpu.driver.split(".")[0]) < _OLDEST_DRIVER and "compat" not in os.environ.get("LD_LIBRARY_PATH", ""):
        raise ConfigError(f"Driver {gpu.driver} is too old for CUDA 13. Install {_OLDEST_DRIVER} or newer.")
    if gpu.capability < _OLDEST_CAPABILITY:
        raise ConfigError(f"CUDA 13 does not run on a {gpu.name}. Use a GPU of compute capability 8.0 or more.")
    if needs_bf16 and gpu.capability < _FIRST_WITH_BF16:
        raise ConfigError(
            f"A {gpu.name} has no bf16. Use a GPU of compute capability 8.0 or more, or add: "
            f"actor_rollout_ref.rollout.dtype=float16 +{_MIXED_PRECISION}.param_dtype=fp16"
        )
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not has_compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise ConfigError("Triton needs a C compiler and Python's headers. On Ubuntu: build-essential python3-dev.")
    return f"{len(gpus)} x {gpu.name}, {gpu.total / _GIB:.0f} GiB, driver {gpu.driver}"


def check_memory(workload: Workload) -> str:
    from ray._common.utils import get_system_memory  # private, but unlike psutil it knows a container's limit

    card = min(gpu.total for gpu in query_gpus()[: workload.gpus_per_node])
    # Slurm's limit is in a cgroup that Ray does not look at. 0 stands for the whole node.
    allotted = int(os.environ.get("SLURM_MEM_PER_NODE") or 0) * 2**20
    return check_fit(workload, card, allotted or get_system_memory()) if card else "the GPU does not state its memory"


def check_disk(config: Config, weight_bytes: int, lora_rank: int, exports: bool = False) -> str:
    folder = Path(config.get("trainer.default_local_dir"))
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ConfigError(f"Cannot write in {existing}: {error.strerror}. Choose another minigrid.out_dir.") from None
    # Weights are stored in 16 bits and saved in 32, with Adam's two moments. An adapter is a few percent of them.
    checkpoint = 6 * weight_bytes * (0.05 if lora_rank else 1) * (1 + has_critic(config.tree))
    save_freq = config.get("trainer.save_freq")
    steps = config.get("trainer.total_training_steps")
    saves = -(-steps // save_freq) if save_freq > 0 else 0
    kept = min(saves, 2 + (config.get("trainer.max_actor_ckpt_to_keep") or saves))  # the best, and one being saved
    exported = exports * weight_bytes * (2 if lora_rank else 4)  # in 32 bits; all weights are unpacked first
    held = sum(file.stat().st_size for file in folder.rglob("*.pt"))
    needed = max(0, checkpoint * kept - held) + exported + _GIB / 4
    free = shutil.disk_usage(existing).free
    if free < needed:
        raise ConfigError(
            f"{existing} has {free / _GIB:.1f} GiB free, and this run needs about {needed / _GIB:.1f}. "
            "Free some, or choose another minigrid.out_dir."
        )
    return f"{free / _GIB:.0f} GiB free, about {needed / _GIB:.1f} needed"
