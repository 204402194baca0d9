"""Each change that we make to verl itself, with its reason. Importing this module applies them.

Our engine imports it, so it reaches only the runs that name the engine, or this module, in `model.external_lib`.
"""

import logging
import sys
from typing import Any

from verl.trainer.ppo.v1 import trainer_separate_async
from verl.utils import tensordict_utils
from verl.workers import engine_workers
from verl.workers.engine import base

from minigrid_agentloop.files import is_installed

_POSITION_ROWS = 4  # a token's place in the text, and a picture's time, height and width


def fix_position_ids(data: Any) -> None:
    """Mend how verl batches a vision model's position ids, which are (4, tokens) for each sequence.

    When all sequences are equally long, torch takes the first dimension for the ragged one, and verl then fails to
    split the batch. With pictures that is common, since every observation has the same length. The split happens in
    verl's worker, before the engine is called, so no override of the engine can reach it.
    """
    ids = data.get("position_ids", None)
    is_of_a_vision_model = ids is not None and ids.is_nested and ids.dim() == 3
    if is_of_a_vision_model and len(ids.values()) == ids.offsets()[-1] == _POSITION_ROWS * len(data):
        sequences = list(ids.values().split(_POSITION_ROWS))
        data["position_ids"] = tensordict_utils.nested_tensor_from_tensor_list(sequences)
    tensordict_utils.maybe_fix_3d_position_ids(data)


engine_workers.maybe_fix_3d_position_ids = fix_position_ids
base.maybe_fix_3d_position_ids = fix_position_ids

# With hybrid_engine=false, verl passes `flush=True` to this logger's `info`, which raises if it is shown.
trainer_separate_async.logger.setLevel(logging.WARNING)

# verl would take a folder by this name in the working directory for the package, and crash.
if not is_installed("trl"):
    sys.modules["trl"] = None  # type: ignore[assignment]
