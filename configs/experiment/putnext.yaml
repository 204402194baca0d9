# @package _global_
# GRPO teaches the tiny model PutNextLocal with skills, after a short look at the bot:  bash launch/putnext_cpu.sh
minigrid:
  levels: PutNextLocal
  env:
    actions: skills
  prompt:
    constrained: true
  episode:
    train_max_turns: 6
  credit: # a win goes mostly to the two skills that made it, and not to the wrong tries before them
    step_weight: 2.0
    discount: 0.7
  demos:
    episodes: 100
  sft:
    epochs: 5.5 # it then picks up and puts down, and seldom heeds the mission
  eval:
    split: test

data:
  train_batch_size: 8

actor_rollout_ref:
  model:
    lora_rank: 0
  actor:
    optim:
      lr: 5.0e-4
  rollout:
    n: 8

trainer:
  total_training_steps: 180
  test_freq: 10
