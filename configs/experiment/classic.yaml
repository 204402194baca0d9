# @package _global_
# The tiny model learns three classic levels from the expert, with single moves:
#   bash launch/warm_start.sh --no-untrained experiment=classic minigrid.out_dir=runs/classic
minigrid:
  levels: [DoorKey-8x8, LavaCrossingS9N1, MultiRoom-N4-S5]
  episode:
    train_max_turns: 40
  demos:
    episodes: 500
    episodes_of: { DoorKey-8x8: 900, LavaCrossingS9N1: 400 }
    noise: 0.2 # the crossing has only 42 layouts, so it is the stumbles that show it from all sides
  sft:
    epochs: 1
  eval:
    split: test
    temperature: 1.0 # with no history, a greedy policy that errs once turns to and fro for ever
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
