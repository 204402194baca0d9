"""A quick start on a CPU, rehearsals included. On a GPU, importing verl touches CUDA, which a fork cannot use."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from minigrid_agentloop.config.compose import ENV_VARS, Config
from minigrid_agentloop.launcher.ray import READ_ON_IMPORT, is_local

PY_EXECUTABLE = "ray_kwargs.ray_init.runtime_env.py_executable"
PRELOADED = ("verl", "minigrid_agentloop.training.trainer", "minigrid_agentloop.sampler.actor")
PRELOADED_FOR_VLLM = (
    "minigrid_agentloop.training.vllm_replica",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.model_executor.models.qwen3",
)
_SCRIPT = str(Path(__file__).with_name("fork_server.py"))


def quick_python(config: Config) -> AbstractContextManager[str | None]:
    """Yield a stand-in for Python, or None."""
    on_cpu = config.get("trainer.device") == "cpu"
    needs_a_fresh_python = config.was_given(PY_EXECUTABLE) or config.get("actor_rollout_ref.rollout.full_determinism")
    if not on_cpu or not is_local(config) or needs_a_fresh_python:
        return nullcontext()
    if config.rehearsing:
        quiet = {"VLLM_LOGGING_LEVEL": "WARN"}  # as verl will set it
        return preloaded_python(PRELOADED + PRELOADED_FOR_VLLM, quiet | dict(config.get(ENV_VARS)))
    return preloaded_python(PRELOADED, config.get(ENV_VARS))


@contextmanager
def preloaded_python(modules: Sequence[str], variables: Mapping[str, str]) -> Iterator[str]:
    """Yield at once, while the modules are imported."""
    environment = {**os.environ, **READ_ON_IMPORT, **variables, "RAY_AUTH_MODE": "token"}  # as `ray.init` will set it
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory(prefix="minigrid-") as folder:
        path = f"{folder}/socket"
        stand_in = Path(folder, "python")
        stand_in.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-S", "-P", _SCRIPT, path])} "$@"\n')
        stand_in.chmod(0o700)
        with subprocess.Popen(
            [sys.executable, "-P", _SCRIPT, "serve", path, stand_in, *modules],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is ours to handle
        ) as server:
            try:
                is_listening = server.stdout and server.stdout.readline()
                yield str(stand_in) if is_listening and os.access(stand_in, os.X_OK) else sys.executable
            finally:
                server.kill()
