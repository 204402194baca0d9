# @package _global_
# From no demonstration, the tiny model learns KeyCorridorS3R3:  bash launch/grpo_cpu.sh experiment=keycorridor
defaults:
  - doorkey

minigrid:
  # In the smaller corridors, a win comes soon enough to show that the key must be dropped.
  levels: [MiniGrid-KeyCorridorS3R1, MiniGrid-KeyCorridorS3R2, MiniGrid-KeyCorridorS3R3]
  val_levels: MiniGrid-KeyCorridorS3R3
  episode:
    max_turns: null
  rows:
    train: 256
    val: 20

actor_rollout_ref:
  actor:
    entropy_coeff: 0
    optim:
      lr_scheduler_type: constant

trainer:
  total_training_steps: 30
  test_freq: 10
  val_before_train: false
