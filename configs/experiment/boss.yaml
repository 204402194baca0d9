# @package _global_
# RL on BossLevel, from the ladder's fine-tuned model. docs/results.md has the commands.
minigrid:
  levels: BossLevel
  env:
    actions: skills
  prompt:
    constrained: true # a fifth of the fine-tuned model's free replies name no legal skill
  episode:
    max_turns: 100
    train_max_turns: 32
  imitation:
    weights: { teacher: 1.0, hindsight: 1.0 }
    max_turns: 400
    replay_steps: 4
  credit:
    step_weight: 1.0
  eval:
    split: test
    episodes: 100
    temperature: 1.0 # a greedy policy repeats a skill that did not help

data:
  train_batch_size: 16

actor_rollout_ref:
  model:
    lora_rank: 0
  actor:
    ppo_mini_batch_size: 2
    optim:
      lr: 1.0e-3
      lr_scheduler_type: cosine
  rollout:
    n: 2

trainer:
  total_training_steps: 40
  test_freq: -1
  val_before_train: false
