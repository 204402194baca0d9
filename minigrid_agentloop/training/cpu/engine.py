"""The module for `model.external_lib` on a CPU, which verl imports just before it builds the engine and samplers."""

import os

import torch
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.workers.engine import EngineRegistry
from verl.workers.rollout.base import _ROLLOUT_REGISTRY  # private: there is no function that adds to it
from verl.workers.rollout.replica import RolloutReplicaRegistry

from minigrid_agentloop.training.cpu.rollout import CpuReplica, WeightSender
from minigrid_agentloop.training.cpu.transfer import ObjectStoreTransfer
from minigrid_agentloop.training.critic import CriticEngine
from minigrid_agentloop.training.engine import Engine

EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cpu")(Engine)
EngineRegistry.register(model_type="value_model", backend="fsdp2", device="cpu")(CriticEngine)
CheckpointEngineRegistry.register("object_store")(ObjectStoreTransfer)
RolloutReplicaRegistry.register("cpu", lambda: CpuReplica)
_ROLLOUT_REGISTRY["cpu", "async"] = f"{WeightSender.__module__}.{WeightSender.__name__}"

# In a training worker verl would ask for the backend "cpu:gloo,cpu:gloo", which torch rejects.
# It keeps a group that already exists.
if os.environ.get("WG_BACKEND") == "ray" and not torch.distributed.is_initialized():
    rank = int(os.environ["RANK"])
    ranks = int(os.environ["WORLD_SIZE"])
    file = os.environ.get("DIST_INIT_METHOD")  # each group of workers needs its own
    torch.distributed.init_process_group(
        "gloo", file and f"{file}-{os.environ['WG_PREFIX']}", world_size=ranks, rank=rank
    )
    torch.manual_seed(0)  # LoRA's first weights
