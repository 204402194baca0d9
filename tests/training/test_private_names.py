"""verl has no public hooks for some of what we do. These fail when it drops or changes a private name that we use."""

from importlib import import_module
from inspect import signature

import pytest

OURS = "minigrid_agentloop.training"
# For each of our subclasses: the private methods that it overrides or calls, and the first parameters of verl's.
PRIVATE = {
    f"{OURS}.trainer.EpisodeTrainer": {
        "_compute_metrics": ["self", "batch", "metrics", "timing_raw", "global_steps", "epoch"],
        "_get_n_gpus_for_throughput": ["self"],
        "_log_rollout_data": ["self", "batch", "timing_raw", "rollout_data_dir"],
        "_dump_generations": ["self", "inputs", "outputs", "gts", "scores", "reward_extra_infos_dict", "dump_path"],
        "_save_checkpoint": ["self"],
        "_validate": ["self"],
        "_maybe_log_val_generations": ["self", "inputs", "outputs", "scores"],
        "_val_metrics_update": ["self", "data_sources", "sample_uids", "reward_extra_infos_dict", "sample_turns"],
    },
    f"{OURS}.rollout_worker.RolloutWorker": {
        "_run_agent_loop": ["self", "sampling_params", "trajectory", "agent_name", "trace"],
        "_compute_score": ["self", "outputs", "kwargs"],
        "_agent_loop_postprocess": ["self", "output", "validate"],
        "_compute_multi_modal_inputs": ["self", "output", "input_ids"],
        "_compute_position_ids": ["self", "input_ids", "attention_mask", "multi_modal_inputs"],
    },
    f"{OURS}.direct_client.DirectClient": {
        "_acquire_server": ["self", "request_id"],
        "_release_server": ["self", "server_id", "request_id"],
    },
    f"{OURS}.engine.Engine": {
        "_build_lora_module": ["self", "module"],
        "_merged_lora_per_tensor_param": ["self"],
        "_build_lr_scheduler": ["self", "optimizer"],
        "_gradient_sync_context": ["self", "is_last_micro_batch"],
    },
    f"{OURS}.critic.CriticEngine": {"_build_module": ["self"], "_build_lora_module": ["self", "module"]},
    f"{OURS}.vllm_replica.Server": {
        "_post_init": ["self", "cuda_visible_devices"],
        "_get_worker_extension_cls": ["self"],
    },
    f"{OURS}.vllm_replica.WorkerExtension": {"_update_weights": ["self", "weights", "peft_config", "base_sync_done"]},
}


@pytest.mark.parametrize("path", [pytest.param(path, marks=[pytest.mark.slow] * ("vllm" in path)) for path in PRIVATE])
def test_private_methods(path):
    if "vllm" in path:
        pytest.importorskip("vllm")
    module, _, name = path.rpartition(".")
    ours = getattr(import_module(module), name)
    verls = ours.__base__
    for method, parameters in PRIVATE[path].items():
        assert list(signature(getattr(verls, method)).parameters)[: len(parameters)] == parameters
    overridden = {name for name in vars(ours) if name[0] == "_" != name[1] and hasattr(verls, name)}
    assert overridden - {"_abc_impl"} <= PRIVATE[path].keys()


def test_the_registry_of_samplers():
    from verl.workers.rollout.base import _ROLLOUT_REGISTRY

    assert _ROLLOUT_REGISTRY["vllm", "async"].endswith(".ServerAdapter")


@pytest.mark.parametrize("lengths", [[9], [9, 9, 9], [9, 5, 7]])
def test_a_vision_models_positions_survive_the_queue_whatever_their_lengths(lengths):
    import torch
    from tensordict import TensorDict
    from transfer_queue.storage.managers.simple_storage_manager import AsyncSimpleStorageManager
    from verl.utils.tensordict_utils import index_select_tensor_dict
    from verl.workers import engine_workers

    import minigrid_agentloop.training.engine  # noqa: F401  (it applies our patches)

    rows = [torch.randint(99, (4, length)) for length in lengths]
    batch = TensorDict({"position_ids": AsyncSimpleStorageManager._pack_field_values(rows)}, batch_size=len(rows))
    engine_workers.maybe_fix_3d_position_ids(batch)
    assert torch.equal(index_select_tensor_dict(batch, [len(rows) - 1])["position_ids"].values(), rows[-1])
