# @package _global_
# The tiny model learns the ten levels of `ladder` with skills, from the bot and then by GRPO:  bash launch/ladder_cpu.sh
minigrid:
  levels: ladder
  env:
    actions: skills
  prompt:
    constrained: true
  tiny:
    width: 96
    layers: 3
  demos:
    episodes: 500
    episodes_of: { GoToObj: 100, PickupLoc: 1000, OpenDoor: 1000, Synth: 1000, BossLevel: 2000 }
  sft:
    epochs: 1
