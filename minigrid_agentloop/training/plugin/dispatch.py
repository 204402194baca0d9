"""Sending tasks to verl's agent loop workers."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any
from uuid import uuid4

import transfer_queue as tq
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import collate_fn

from minigrid_agentloop.data.task_files import LOOP, is_our_task
from minigrid_agentloop.episode.types import Task
from minigrid_agentloop.rl.rollout_state import Job
from minigrid_agentloop.training.plugin import reports

_VERLS_LOOP = "single_turn_agent"


@dataclass(frozen=True)
class Ticket:
    """A group of episodes that has been started."""

    uid: str  # its name in the queue
    task: Task
    is_ours: bool  # or else another agent loop plays it
    step: int


def task_of(row: dict[str, Any], phase: str) -> Task:
    """For another agent loop, the data source stands for the level."""
    if is_our_task(row):
        return reports.task_of(row["extra_info"])
    return Task(row["data_source"], (row.get("extra_info") or {}).get("index") or 0, phase)


def dispatch(
    manager: Any, phase: str, rows: list[dict[str, Any]], jobs: list[Job], step: int, open_episodes: int | None
) -> list[Ticket]:
    """Start a group of episodes for each row. The workers play no more than `open_episodes` of ours at once."""
    tickets = [Ticket(str(uuid4()), task_of(row, phase), is_our_task(row), step) for row in rows]
    tags = [{"is_prompt": True, "status": "pending", "global_steps": step} for _ in tickets]
    tq.kv_batch_put(keys=[ticket.uid for ticket in tickets], partition_id=phase, tags=tags)

    workers, default_loop = len(manager.agent_loop_workers), manager.rollout_config.agent.default_agent_loop
    each_worker = open_episodes and max(1, open_episodes // min(len(rows), workers))
    ours, others = [], []
    for row, job, ticket in zip(rows, jobs, tickets, strict=True):
        if ticket.is_ours:  # only the columns that are read are sent
            row = {name: row[name] for name in ("extra_info", "index")} | {"agent_name": LOOP, reports.PHASE: phase}
            job = replace(job, open_episodes=each_worker)
            ours.append(row | {"uid": ticket.uid, reports.JOB: json.dumps(asdict(job))})
        else:
            loop = row.get("agent_name") or (_VERLS_LOOP if default_loop == LOOP else default_loop)
            row = {name: value for name, value in row.items() if name != "__rollout_n__"}  # groups have one size
            others.append(row | {"uid": ticket.uid, "agent_name": loop})
    for alike in filter(None, (ours, others)):
        # verl gives each worker a stretch of the batch. Dealt like cards, they all get their share of the long levels.
        dealt = [row for first in range(workers) for row in alike[first::workers]]
        batch = tensordict_utils.get_tensordict(collate_fn(dealt))
        tensordict_utils.assign_non_tensor(batch, global_steps=step, validate=phase == "val")
        manager.generate_sequences(batch)
    return tickets
