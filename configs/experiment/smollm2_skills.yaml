# @package _global_
# GRPO with LoRA teaches SmolLM2 to choose skills, on a CPU:  bash launch/grpo_cpu.sh experiment=smollm2_skills
minigrid:
  levels: UnlockLocal
  env:
    actions: skills
  prompt: # every token costs time, so the prompt is short and has no history
    instructions: Reply with one skill.
    constrained: true
  context:
    max_turns: 1
    keep_turns: 0
    max_tokens: 512
  episode:
    max_turns: 6
  rows:
    val: 20
  eval:
    episodes: 100

data:
  train_batch_size: 4

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    enable_gradient_checkpointing: false
  actor:
    ppo_mini_batch_size: 2
    ppo_max_token_len_per_gpu: 512
    optim:
      lr: 3.0e-4
  rollout:
    n: 4

trainer:
  total_training_steps: 10
  val_before_train: false
  test_freq: 10
