# @package _global_
# One node of eight 80 GB GPUs: all weights trained and sharded, vLLM over pairs of GPUs.
minigrid:
  max_logprob_gap: 0.1 # well above the rounding of bf16; see docs/rehearsal.md
  context:
    max_tokens: 8192
  sft:
    lr: 1.0e-5 # for all weights; the default suits an adapter

data:
  train_batch_size: 32

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-8B
    lora_rank: 0
    enable_gradient_checkpointing: true
  actor:
    ppo_mini_batch_size: 16
    optim:
      lr: 1.0e-6
      lr_warmup_steps: 5
  rollout:
    name: vllm
    n: 8
    tensor_model_parallel_size: 2
    gpu_memory_utilization: 0.6
    agent:
      num_workers: 8

trainer:
  n_gpus_per_node: 8
  total_training_steps: 200
  test_freq: 20
  save_freq: 20
