"""verl's agent loop workers, made to store our sequences in batches.

verl writes each episode to the queue on its own, and copies each column of its task into every sequence. That takes
longer than playing it, and the trainer waits for it when many episodes end together.
"""

import asyncio
from typing import Any

import ray
import torch
import transfer_queue as tq
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ, AgentLoopWorkerTQ
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from minigrid_agentloop.training.plugin.reports import PHASE

Row = tuple[str, dict[str, Any], dict[str, Any]]  # a sequence's key, fields and tag


class Courier:
    """Puts rows into one partition. Those that arrive while it is under way travel together."""

    def __init__(self, partition: str) -> None:
        self._partition = partition
        self._waiting: list[Row] = []
        self._next_trip: asyncio.Task[None] | None = None
        self._under_way = asyncio.Lock()

    async def put(self, rows: list[Row]) -> None:
        self._waiting += rows
        self._next_trip = self._next_trip or asyncio.create_task(self._carry())
        await asyncio.shield(self._next_trip)

    async def _carry(self) -> None:
        async with self._under_way:
            rows, self._waiting, self._next_trip = self._waiting, [], None
            keys, fields, tags = map(list, zip(*rows, strict=True))
            await tq.async_kv_batch_put(keys, self._partition, list_of_dict_to_tensordict(fields), tags)


class StoringWorker(AgentLoopWorkerTQ.__ray_actor_class__):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._couriers = {phase: Courier(phase) for phase in ("train", "val")}

    async def _agent_loop_postprocess(self, output: Any, validate: bool, **task: Any) -> None:
        if PHASE not in task:  # another agent loop's
            await super()._agent_loop_postprocess(output, validate, **task)
        elif output:
            await self._couriers[task[PHASE]].put([self._row(each, number, task) for number, each in enumerate(output)])

    def _row(self, output: Any, number: int, task: dict[str, Any]) -> Row:
        fields = output.as_dict()
        del fields["metrics"], fields["multi_modal_data"]
        input_ids = torch.cat([fields["prompts"], fields["responses"]])
        positions = torch.arange(len(input_ids))
        if self.processor:
            pixels = fields["multi_modal_inputs"] = self._compute_multi_modal_inputs(output, input_ids)
            positions = self._compute_position_ids(input_ids[None], torch.ones_like(input_ids)[None], pixels)[0]
        fields.update(uid=task["uid"], input_ids=input_ids, position_ids=positions, loss_mask=fields["response_mask"])
        tag = {
            "status": "success",
            "prompt_len": len(output.prompt_ids),
            "response_len": len(output.response_ids),
            "seq_len": len(input_ids),
            "global_steps": task["global_steps"],
            **{name: output.extra_fields[name] for name in ("min_global_steps", "max_global_steps")},
        }
        return f"{task['uid']}_{task['session_id']}_{number}", fields, tag


class Manager(AgentLoopManagerTQ):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.agent_loop_workers_class = ray.remote(StoringWorker)
