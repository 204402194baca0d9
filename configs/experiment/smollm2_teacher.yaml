# @package _global_
# With LoRA and a teacher, SmolLM2 learns PutNextLocal on a CPU:  bash launch/grpo_cpu.sh experiment=smollm2_teacher
defaults:
  - smollm2_skills

minigrid:
  levels: PutNextLocal
  episode:
    max_turns: 4
  imitation:
    weights: { teacher: 1.0 }
    max_turns: 24
  eval:
    split: test

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 1
    optim:
      lr: 5.0e-4
  rollout:
    n: 2

trainer:
  total_training_steps: 8
  test_freq: -1
