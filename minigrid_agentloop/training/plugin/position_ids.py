"""A vision model's position ids are (4, tokens) for each sequence. Importing this mends how verl batches them.

When all sequences are equally long, torch takes the first dimension for the ragged one, and verl then fails to split
the batch. With pictures that is common, since every observation has the same length.
"""

from typing import Any

from verl.utils import tensordict_utils
from verl.workers import engine_workers
from verl.workers.engine import base


def fix_position_ids(data: Any) -> None:
    ids = data.get("position_ids", None)
    if ids is not None and ids.is_nested and ids.dim() == 3 and len(ids.values()) == ids.offsets()[-1] == 4 * len(data):
        data["position_ids"] = tensordict_utils.nested_tensor_from_tensor_list(list(ids.values().split(4)))
    tensordict_utils.maybe_fix_3d_position_ids(data)


engine_workers.maybe_fix_3d_position_ids = base.maybe_fix_3d_position_ids = fix_position_ids
