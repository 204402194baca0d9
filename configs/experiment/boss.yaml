# @package _global_
# RL with a teacher improves the ladder's fine-tuned model on BossLevel. docs/results.md has the commands.
minigrid:
  levels: BossLevel
  env:
    actions: skills
  prompt:
    constrained: true # a fifth of the fine-tuned model's free replies name no legal skill
  episode:
    max_turns: 100
    train_max_turns: 24
  imitation:
    weights: { teacher: 1.0 }
    max_turns: 300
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
      lr: 3.0e-4
      lr_scheduler_type: cosine
  rollout:
    n: 2

trainer:
  total_training_steps: 24
  test_freq: -1
  val_before_train: false
