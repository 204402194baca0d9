# @package _global_
# From no demonstration, the tiny model learns PutNextLocal with skills:  bash launch/grpo_cpu.sh experiment=putnext_rl
minigrid:
  levels: PutNextLocal
  stop_at: 0.97
  env:
    actions: skills
  prompt:
    constrained: true
  episode:
    train_max_turns: 6 # with 3 it never learns to explore
  imitation:
    weights: { hindsight: 1.0, shortcut: 1.0 }
  credit: # a win goes mostly to the two skills that made it, and not to the wrong tries before them
    step_weight: 2.0
    discount: 0.7
  rows:
    train: 2048
  eval:
    split: test
    episodes: 100
    temperature: 1.0 # a greedy policy repeats a skill that did not help

actor_rollout_ref:
  model:
    lora_rank: 0
  actor:
    ppo_mini_batch_size: 2
    entropy_coeff: 0.02 # hindsight finds only what the policy tries
    optim:
      lr: 1.5e-3
      lr_scheduler_type: cosine
      min_lr_ratio: 0.1
  rollout:
    val_kwargs: { temperature: 1.0, do_sample: true }

trainer:
  total_training_steps: 120
  test_freq: 20
