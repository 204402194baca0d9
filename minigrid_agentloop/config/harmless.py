"""The keys of verl and vLLM that change no result. Any other does, including one that a later version brings."""

from typing import Any

from minigrid_agentloop.config.dotted_keys import matches

_WHERE_AND_HOW_LONG = """
    trainer.total_*  trainer.*_freq  trainer.val_before_train  trainer.val_only  trainer.resume_mode  trainer.*_dir
    trainer.*_to_keep  trainer.del_local_*  trainer.remove_previous_*  *.checkpoint.*  ray_kwargs.*  transfer_queue.*
    *_timeout  trainer.esi_*  *._target_  *.trust_remote_code  *.use_shm
"""
_LOGGING = """
    trainer.*_name  trainer.logger  trainer.log_*  *profiler.*  *.trace.*  *.prometheus.*  *.disable_log_stats
    *.calculate_entropy  *.calculate_sum_pi_squared  *.moe_load_balance_*
"""
# These change the order of sums, and so the last digits.
_TRAINERS_SPEED = """
    *_micro_batch_size*  *_max_token_len_per_gpu  *use_dynamic_bsz  *offload*  *.use_torch_compile  *_checkpointing
    *.entropy_from_logits_*  *.use_remove_padding  *.pad_to_length*  *.use_liger  *fused*  *.foreach  *.tiled_mlp.*
    *.attn_implementation  *.wrap_policy.*  *.reshard_after_forward  *.forward_prefetch  *.use_no_sync_*
    *.use_prefix_grouper  *.full_determinism  *num_workers  data.val_batch_size  trainer.balance_batch
"""
_SAMPLERS_SPEED = """
    *_parallel_size  *.gpu_memory_utilization  *.kv_cache_memory_bytes  *.swap_space  *.enforce_eager  *.cudagraph_*
    *.compilation_config*  *.max_num_seqs  *.max_num_batched_tokens  *.enable_chunked_prefill  *.enable_prefix_caching
    *.limit_mm_per_prompt*  *.free_cache_engine  *.layered_summon  *.multi_stage_wake_up  *.scheduling_policy
    *.checkpoint_engine.*  *.rollout.nnodes  *.rollout.n_gpus_per_node  *.disaggregation.*  *.num_gpu_blocks_*
"""
_HARMLESS = _WHERE_AND_HOW_LONG + _LOGGING + _TRAINERS_SPEED + _SAMPLERS_SPEED

_ONLY_FOR_REINFORCEMENT = """
    algorithm.*  data.*  critic.*  reward*  custom_reward_function.*  sandbox_fusion.*  distillation.*  skip.*
    trainer.v1.*  trainer.critic_warmup  actor_rollout_ref.hybrid_engine  actor_rollout_ref.rollout.*
    actor_rollout_ref.ref.*  actor_rollout_ref.actor.*
"""
_ALSO_FOR_SFT = "*.actor.strategy  *.actor.*.model_dtype  *.actor.*.mixed_precision*  *.actor.*.override_optimizer_*"


def is_harmless(key: str, run: dict[str, Any]) -> bool:
    """`run` is the stored config that holds the key."""
    if matches(key, _HARMLESS):
        return True
    if run["command"] == "sft":
        return matches(key, _ONLY_FOR_REINFORCEMENT) and not matches(key, _ALSO_FOR_SFT)
    if key.startswith("critic."):
        return run["algorithm"]["adv_estimator"] != "gae" and not run["critic"].get("enable")
    if key.startswith("distillation."):
        return not run["distillation"]["enabled"]
    return False
