# The root of the tree. Later entries win, and the command line wins over all.
defaults:
  - ppo_trainer # verl's own config
  - minigrid: default # from minigrid_agentloop/config/settings.py
  - wiring
  - recipe: cpu
  - precision: null
  - model: null
  - game: null
  - experiment: null
  - memory: null
  - method: null
  - _self_
  - override hydra/job_logging: none

hydra: # everything that a run writes goes to minigrid.out_dir
  output_subdir: null
  run:
    dir: .
