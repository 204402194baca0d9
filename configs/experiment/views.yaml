# @package _global_
# The tiny model learns GoToObj from the bot, in whichever view is given. It is for `demos`, `sft` and `eval`.
minigrid:
  levels: GoToObj
  demos:
    episodes: 1000
    noise: 0.1
  sft:
    epochs: 4
    lr: 1.5e-3
  eval:
    split: test
    episodes: 200
