# @package _global_
# The tiny model learns GoToObj from the bot, in whichever view is given, and GRPO then goes on:
#   bash launch/warm_start.sh experiment=views minigrid.env.view=image minigrid.out_dir=runs/views/image
minigrid:
  levels: GoToObj
  demos:
    episodes: 1000
    noise: 0.1
  sft:
    epochs: 3
  eval:
    split: test

actor_rollout_ref:
  model:
    lora_rank: 0
  actor:
    optim:
      lr: 1.0e-4

trainer:
  total_training_steps: 10
  test_freq: 10
