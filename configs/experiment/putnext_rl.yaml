# @package _global_
# From no demonstration, the tiny model learns PutNextLocal with skills:  bash launch/grpo_cpu.sh experiment=putnext_rl
minigrid:
  levels: PutNextLocal
  stop_at: 0.95
  env:
    actions: skills
  prompt:
    constrained: true
  episode:
    max_turns: 6
    train_max_turns: null
  imitation:
    weights: { hindsight: 1.0, shortcut: 1.0 }
  credit: # a win goes mostly to the two skills that made it, and not to the wrong tries before them
    step_weight: 2.0
    discount: 0.7
  rows:
    train: 4096
  eval:
    split: test
    episodes: 100

actor_rollout_ref:
  model:
    lora_rank: 0
  actor:
    ppo_mini_batch_size: 2
    optim:
      lr: 1.0e-3

trainer:
  total_training_steps: 156
  test_freq: 10
