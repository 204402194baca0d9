"""verl's vLLM server, made to spare requests, tell its cache's size, leave nothing behind and have its own socket.

Weights reach vLLM through a socket in /tmp that verl names for the Ray job. Each Ray numbers its jobs from 1, so two
runs on one machine would get each other's weights. Both ends add the id of their Ray node, which is random.
"""

import asyncio
import os
from functools import partial
from typing import Any

import ray
from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.policies.vllm_forks import generate_along_forks
from minigrid_agentloop.policies.vllm_process import own_the_engine
from minigrid_agentloop.policies.vllm_worker import TidyWorker
from minigrid_agentloop.sampler.loading import placeholder_ids


class WorkerExtension(vLLMColocateWorkerExtension, TidyWorker):
    def __new__(cls, **arguments: Any) -> Any:
        worker = super().__new__(cls, **arguments)
        worker.keep_store_on_loopback(**arguments)  # verl's `__new__` passes no arguments on to ours
        return worker

    def monkey_patch_model(self, vocab_size: int, banned_token_ids: list[int] | None = None) -> None:
        """Rule out what the trainer does. verl asks the processor, which a model that is used for text may lack."""
        placeholders = placeholder_ids(self.model_runner.model_config.hf_config)
        super().monkey_patch_model(vocab_size, [*(banned_token_ids or ()), *placeholders])

    def _update_weights(self, weights: Any, peft_config: Any, base_sync_done: bool) -> None:
        super()._update_weights(weights, peft_config, base_sync_done)
        if peft_config and base_sync_done and (unplaced := self.unplaced_adapter_layers()):
            raise ConfigError(
                f"vLLM has no place for the adapter on {unplaced[0]}. Take that layer out of "
                "actor_rollout_ref.model.target_modules, or set actor_rollout_ref.model.lora.merge=true."
            )


class _Engine:
    """vLLM's engine, as verl's server uses it."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._loras: set[int] = set()
        self.generate = partial(generate_along_forks, engine)

    async def list_loras(self) -> set[int]:
        """verl asks before every request, and each time the engine stops decoding until its workers have answered.

        An adapter is only ever replaced, under the same id, while nothing is generated.
        """
        if not self._loras:
            self._loras = await self._engine.list_loras()
        return self._loras

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


class Server(vLLMHttpServer):
    engine: Any

    async def run_server(self, args: Any) -> None:
        await super().run_server(args)
        self.engine = _Engine(self.engine)

    def _post_init(self, cuda_visible_devices: str) -> None:
        super()._post_init(cuda_visible_devices)
        os.environ["VERL_RAY_JOB_ID"] += f"-{ray.get_runtime_context().get_node_id()[:12]}"
        own_the_engine()

    def _get_worker_extension_cls(self) -> str:
        return f"{__name__}.{WorkerExtension.__name__}"

    def cache_tokens(self) -> int | None:
        return self.engine.vllm_config.cache_config.kv_cache_size_tokens


class Replica(vLLMReplica):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.server_class = ray.remote(Server)

    async def launch_servers(self) -> None:
        def rename_socket(worker: Any) -> None:  # nested, so that a training worker need not import vLLM's server
            node = ray.get_runtime_context().get_node_id()[:12]
            if hasattr(worker, "server_adapter"):  # on devices of its own
                senders = [worker.server_adapter]
            else:
                senders = [getattr(role, "rollout", None) for role in worker.worker_dict.values()]
            for sender in filter(None, senders):
                sender.zmq_handle = sender.zmq_handle.replace("-replica-", f"-{node}-replica-")

        await asyncio.gather(*(worker.__ray_call__.remote(rename_socket) for worker in self.workers))
        await super().launch_servers()
        await self.server_handle.collective_rpc.remote("unlink_shared_memory")
