# @package _global_
# One tiny model learns the 19 levels of the BabyAI paper from the bot, with skills.
# It is for `demos`, `sft` and `eval`.
minigrid:
  levels: babyai
  env:
    actions: skills
  tiny:
    width: 96
    layers: 3
  episode:
    max_turns: 100
  demos:
    episodes: 300
    episodes_of: { GoToLocal: 1000, PickupLoc: 1000, PutNextLocal: 1500, Unlock: 500, PutNext: 2000, BossLevel: 1000 }
  sft:
    epochs: 1
  eval:
    split: test
    episodes: 100
    temperature: 1.0 # a greedy policy repeats a skill that did not help
    concurrency: 256
