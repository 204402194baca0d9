# @package _global_
# One 48 GB GPU. docs/recipes.md has the memory budget.
minigrid:
  max_logprob_gap: 0.1 # well above the rounding of bf16; see docs/rehearsal.md

data:
  train_batch_size: 4

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-4B
    lora_rank: 32
    lora_alpha: 64
    target_modules: all-linear
    enable_gradient_checkpointing: true
  actor:
    optim:
      lr: 2.0e-5
      lr_scheduler_type: cosine
      lr_warmup_steps: 3
      min_lr_ratio: 0.1
    fsdp_config:
      model_dtype: fp32 # of what is trained, since bf16 would round small updates away; the frozen weights are in bf16
      param_offload: true # leaves the GPU to vLLM's cache during rollout
      optimizer_offload: false
  rollout:
    name: vllm
    n: 8
    temperature: 1.1
    gpu_memory_utilization: 0.7
    agent:
      num_workers: 2

trainer:
  total_training_steps: 40
  test_freq: 20
  save_freq: 5
