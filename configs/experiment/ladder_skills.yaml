# @package _global_
# The tiny model learns the ten levels of `ladder` with skills, from the bot and then by GRPO:  bash launch/ladder_cpu.sh
minigrid:
  levels: ladder
  env:
    actions: skills
  tiny:
    width: 96
    layers: 3
  episode:
    train_max_turns: 24
  reward:
    weights:
      level: 1.0 # most episodes are won already, so what is left to learn is a shorter way
  demos:
    episodes: 1000
    episodes_of: { GoToObj: 300, GoToRedBall: 300, UnlockLocal: 300, GoTo: 300, PutNextLocal: 1500, BossLevel: 1500 }
  sft:
    epochs: 1
  eval:
    split: test
    temperature: 1.0 # a greedy policy repeats a skill that did not help
    concurrency: 256

data:
  train_batch_size: 10

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 5
    optim:
      lr: 3.0e-4
  rollout:
    n: 6

trainer:
  total_training_steps: 24
  val_before_train: false # the launcher evaluates each stage
  test_freq: -1
