"""A sampler beside each training worker, and the way that weights reach it."""

from collections.abc import Iterable
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica
from verl.workers.rollout.utils import ensure_async_iterator

from minigrid_agentloop.policies.end_tokens import listed_end_ids
from minigrid_agentloop.sampler.actor import Sampler, Sampling


def _actor_name(rank: int) -> str:
    return f"cpu_sampler_{rank}"


class CpuReplica(RolloutReplica):
    async def launch_servers(self) -> None:
        node = await self.workers[0].__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
        config = self.config
        end_ids = listed_end_ids(self.model_config.path)
        sampling = Sampling(config.max_num_batched_tokens, config.response_length, end_ids, config.seed)
        self._server_address = _actor_name(self.replica_rank)
        self._server_handle = (
            ray.remote(Sampler)
            .options(
                name=self._server_address,
                max_concurrency=2**16,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            )
            .remote(self.model_config.path, self.model_config.trust_remote_code, sampling)
        )
        self.servers = [self._server_handle]


class WeightSender(BaseRollout):
    """Sends weights to one sampler: from the training worker of the same rank, or from the sampler's own worker."""

    def __init__(self, *arguments: Any, replica_rank: int | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._rank = torch.distributed.get_rank() if replica_rank is None else replica_rank

    async def update_weights(
        self,
        weights: Iterable[tuple[str, torch.Tensor]],
        peft_config: dict[str, Any] | None = None,
        base_sync_done: bool = True,
        global_steps: int | None = None,
        **_: Any,
    ) -> None:
        if base_sync_done:  # otherwise these are the frozen base weights, which the sampler has read from disk
            copies = {name: tensor.detach().clone() async for name, tensor in ensure_async_iterator(weights)}
            await ray.get_actor(_actor_name(self._rank)).load.remote(copies, peft_config, global_steps)

    async def resume(self, tags: list[str]) -> None:
        pass

    async def release(self) -> None:
        pass
