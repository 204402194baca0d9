# @package _global_
# The tiny model learns the ten levels of `ladder` from the bot, in single moves. It is for demos, sft and eval.
minigrid:
  levels: ladder
  env:
    text_style: balrog # a colour is then the same token in the view as in the mission
  tiny:
    width: 96
    layers: 3
  context:
    max_turns: 8
    keep_turns: 2
  demos:
    episodes: 5000
    episodes_of: # a maze takes ten times the turns of a room
      { GoToRedBall: 1500, GoToObj: 300, OpenDoor: 1500, UnlockLocal: 800, GoTo: 500, Synth: 300, BossLevel: 100 }
    noise: 0.1
  sft:
    epochs: 1.5
  eval:
    episodes: 100
    temperature: 1.0 # in a maze, a greedy policy with a short memory walks in circles
    concurrency: 256
