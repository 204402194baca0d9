"""Each change that we make to verl itself, with its reason. Importing this module applies those that all runs need.

Our engine imports it, so it reaches only the runs that name the engine, or this module, in `model.external_lib`.
"""

import logging
import sys
from functools import partial
from typing import Any

import ray
import torch
from torch.nested._internal.nested_tensor import NestedTensor
from verl.trainer.ppo.v1 import trainer_separate_async
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id
from verl.workers import engine_workers
from verl.workers.engine import base
from verl.workers.utils import losses

from minigrid_agentloop.files import is_installed

POSITION_ROWS = 4  # a token's place in the text, and a picture's time, height and width


def fix_position_ids(data: Any) -> None:
    """Mend how verl batches a vision model's position ids, which are (4, tokens) for each sequence.

    When all sequences are equally long, torch takes the first dimension for the ragged one, and verl then fails to
    split the batch. With pictures that is common, since every observation has the same length. The split happens in
    verl's worker, before the engine is called, so no override of the engine can reach it.
    """
    ids = data.get("position_ids", None)
    is_of_a_vision_model = ids is not None and ids.is_nested and ids.dim() == 3
    if is_of_a_vision_model and len(ids.values()) == ids.offsets()[-1] == POSITION_ROWS * len(data):
        sequences = list(ids.values().split(POSITION_ROWS))
        data["position_ids"] = tensordict_utils.nested_tensor_from_tensor_list(sequences)
    tensordict_utils.maybe_fix_3d_position_ids(data)


def unbind(nested: NestedTensor, dim: int = 0) -> tuple[torch.Tensor, ...]:
    """As torch's, which first checks each row's length in Python. verl unbinds every field for every micro-batch."""
    if dim or nested.lengths() is not None:
        return torch.unbind(nested, dim)
    return nested.values().split(nested.offsets().diff().tolist(), nested._ragged_idx - 1)


def responses_of(output: torch.Tensor, data: Any) -> torch.Tensor:
    """As verl's `no_padding_2_padding`, whose loop over the rows leaves autograd three nodes for each."""
    lengths = data["responses"].offsets().diff()
    columns = torch.arange(int(lengths.max()), device=lengths.device)
    is_response = columns < lengths[:, None]
    places = (data["input_ids"].offsets()[1:] - lengths - 1)[:, None] + columns
    values = output.values()
    return values.new_zeros(is_response.shape).masked_scatter(is_response, values[places[is_response]])


def sync_adapter_alone(trainers: Any, replicas: list[Any]) -> None:
    """Make the checkpoint engine carry a LoRA adapter to samplers on devices of their own, which read its base.

    verl sends them the frozen base, or else merged weights, which in 16 bits have lost most of an early update. Both
    ends can handle an adapter, as they do on shared devices. They are only never told that it is one.
    """

    def send_adapter(worker: Any) -> dict[str, Any]:
        (role,) = [role for role in worker.worker_dict.values() if getattr(role, "actor", None)]
        gather = role.actor.engine.get_per_tensor_param
        layered = role.config.rollout.layered_summon

        def gather_adapter(**options: Any) -> tuple[Any, Any]:
            if options:  # for a sampler on this worker's own device
                return gather(**options)
            adapter, peft_config = gather(layered_summon=layered, base_sync_done=True)
            return ((name, tensor.to(get_device_id())) for name, tensor in adapter), peft_config

        role.actor.engine.get_per_tensor_param = gather_adapter
        return gather_adapter()[1]

    def expect_adapter(worker: Any, peft_config: dict[str, Any]) -> None:
        sampler = worker.server_adapter
        sampler.update_weights = partial(sampler.update_weights, peft_config=peft_config, base_sync_done=True)

    peft_configs = ray.get([worker.__ray_call__.remote(send_adapter) for worker in trainers.workers])
    receivers = [worker for replica in replicas for worker in replica.workers]
    ray.get([worker.__ray_call__.remote(expect_adapter, peft_configs[0]) for worker in receivers])


engine_workers.maybe_fix_3d_position_ids = fix_position_ids
base.maybe_fix_3d_position_ids = fix_position_ids
NestedTensor.unbind = unbind
losses.no_padding_2_padding = responses_of

# With hybrid_engine=false, verl passes `flush=True` to this logger's `info`, which raises if it is shown.
trainer_separate_async.logger.setLevel(logging.WARNING)

# verl would take a folder by this name in the working directory for the package, and crash.
if not is_installed("trl"):
    sys.modules["trl"] = None  # type: ignore[assignment]
