"""`eval` with real vLLM, when things go wrong."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from minigrid_agentloop.errors import ConfigError
from tests.support.playing import make_settings
from tests.support.servers import wait_until
from tests.support.sockets import beyond_loopback, listeners
from tests.support.vllm import needs_vllm, vllm_eval

pytestmark = [pytest.mark.slow, needs_vllm]
MODEL = Path(__file__).parents[1] / "stored/torch-2.13/tiny-model"
WAIT_FOR_A_LOST_PING = """
import zmq
from minigrid_vllm_on_cpu import adapt_engine
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition

adapt_engine()
SpinCondition(True, zmq.Context(), "inproc://silent").wait(timeout_ms=None)
print("awake")
"""


def test_the_engine_gets_our_arguments_and_the_weights_own_type(tmp_path):
    from minigrid_agentloop.policies.vllm import engine_arguments

    (tmp_path / "adapter_config.json").write_text('{"r": 24}')
    settings = make_settings(eval={"vllm_args": {"gpu_memory_utilization": 0.5}})
    engine = engine_arguments(str(MODEL), str(tmp_path), settings)
    assert (engine.max_lora_rank, engine.max_model_len, engine.gpu_memory_utilization) == (32, 4096, 0.5)
    assert engine_arguments(str(MODEL), None, settings).dtype == torch.float32
    with pytest.raises(ConfigError, match="Did you mean gpu_memory_utilization"):
        engine_arguments(str(MODEL), None, make_settings(eval={"vllm_args": {"gpu_memory_utilisation": 0.5}}))


def test_a_process_whose_ping_was_dropped_looks_for_its_message_again():
    command = [sys.executable, "-c", WAIT_FOR_A_LOST_PING]
    output = subprocess.check_output(command, env=os.environ | {"MINIGRID_VLLM_ON_CPU": "1"}, text=True, timeout=300)
    assert output.endswith("awake\n")


def test_a_cache_that_is_too_small_is_named_without_a_traceback(tmp_path, quick_start):
    with vllm_eval(
        tmp_path, quick_start, f"minigrid.eval.model={MODEL}", "+minigrid.eval.vllm_args.kv_cache_memory_bytes=65536"
    ) as run:
        run.expect_exit(2)
    assert "KV cache" in run.output and "minigrid.eval.vllm_args" in run.output and "Traceback" not in run.output


@pytest.mark.long
def test_a_killed_evaluation_leaves_no_process_and_no_shared_memory(tmp_path):
    overrides = [f"minigrid.eval.model={MODEL}", "minigrid.eval.episodes=1000", "minigrid.episode.max_turns=8"]
    with vllm_eval(tmp_path, *overrides, "+minigrid.eval.vllm_args.distributed_executor_backend=mp") as run:
        run.wait_for(lambda: run.episodes)
        started = [process for process in run.processes() if process.pid != run.process.pid]
        mapped = {each.path for process in started for each in process.memory_maps() if "/shm/psm_" in each.path}
        assert mapped and not any(map(os.path.exists, mapped))
        assert any(process.environ().get("VLLM_NO_USAGE_STATS") == "1" for process in started)
        assert listeners(started) and not beyond_loopback(listeners(run.processes()))
        run.process.send_signal(signal.SIGKILL)
        wait_until(lambda: not run.processes(), 120)
