# @package _global_
# From no demonstration, the tiny model learns six-room mazes:  bash launch/grpo_cpu.sh experiment=multiroom
minigrid:
  levels: MiniGrid-MultiRoom-N4-S5-v0
  stop_at: 0.98
  prompt:
    constrained: true
  episode:
    train_max_turns: null
  imitation:
    weights: { shortcut: 1.0, frontier: 1.0 }
  credit: # among wins, it favours the moves that led there sooner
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
    optim:
      lr: 1.0e-3
      lr_scheduler_type: cosine # at a constant rate, success wanders between 80 and 90%
  rollout:
    val_kwargs: { temperature: 1.0, do_sample: true }

trainer:
  total_training_steps: 20
  test_freq: 5
  save_freq: 5
