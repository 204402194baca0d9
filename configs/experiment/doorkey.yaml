# @package _global_
# From no demonstration, the tiny model learns DoorKey-8x8:  bash launch/grpo_cpu.sh experiment=doorkey
minigrid:
  levels: DoorKey-8x8
  stop_at: 1.0
  prompt:
    constrained: true
  episode:
    train_max_turns: 100
    max_turns: 100
  imitation:
    weights: { shortcut: 1.0, frontier: 1.0 }
  credit:
    step_weight: 1.0
  rows:
    val: 50
  eval:
    split: test
    episodes: 100
    temperature: 1.0 # as in validation: with no history, a greedy policy can loop

actor_rollout_ref:
  model:
    lora_rank: 0
  actor:
    ppo_mini_batch_size: 2
    entropy_coeff: 0.02 # `frontier` can settle on looking through the door, and never going through it
    optim:
      lr: 1.0e-3
      lr_scheduler_type: cosine
  rollout:
    val_kwargs: { temperature: 1.0, do_sample: true }

trainer:
  total_training_steps: 24
  test_freq: 5
  save_freq: 5
