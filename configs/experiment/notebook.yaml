# @package _global_
# HiddenKey, where only a note is carried to the second attempt:  bash launch/grpo_cpu.sh experiment=notebook
# The tiny model gains nothing from its notes; see docs/results.md.
minigrid:
  levels: HiddenKey
  attempts:
    count: 2
    carry: notebook
  memory:
    max_tokens: 3
  prompt:
    constrained: true
  episode:
    max_turns: 3
    train_max_turns: null
  credit:
    step_weight: 1.0
  rows:
    val: 100

actor_rollout_ref:
  actor:
    entropy_coeff: 0.03 # meant to keep the notes varied
  rollout:
    n: 8

data:
  train_batch_size: 8

trainer:
  total_training_steps: 80
  test_freq: 20
