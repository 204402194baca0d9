# @package _global_
# GRPO alone teaches the tiny model UnlockLocal with skills:  bash launch/grpo_cpu.sh experiment=unlock
minigrid:
  levels: UnlockLocal
  env:
    actions: skills
  prompt:
    constrained: true
  episode: # given the level's own 576 steps, a random choice of skills wins every time
    max_turns: 6
    train_max_turns: null
  eval:
    episodes: 100

data:
  train_batch_size: 8

actor_rollout_ref:
  rollout:
    n: 8

trainer:
  total_training_steps: 15
  test_freq: 3
  save_freq: 5
