# @package _global_
# The tiny model learns three classic levels from the expert, with single moves:
#   bash launch/warm_start.sh --no-untrained experiment=classic minigrid.out_dir=runs/classic
minigrid:
  levels: [DoorKey-8x8, LavaCrossingS9N1, MultiRoom-N4-S5]
  episode:
    train_max_turns: 40
  demos:
    episodes: 600
    episodes_of: { LavaCrossingS9N1: 400 }
    noise: 0.15
  sft:
    epochs: 1
  eval:
    split: test
    concurrency: 256

data:
  train_batch_size: 6

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 6
    optim:
      lr: 5.0e-5

trainer:
  total_training_steps: 4
  val_before_train: false # the launcher evaluates each stage
  test_freq: -1
