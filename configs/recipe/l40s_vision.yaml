# @package _global_
# The l40s recipe with pictures and a vision model. docs/recipes.md has the memory budget.
defaults:
  - l40s
  - _self_

minigrid:
  env:
    view: image

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-VL-4B-Instruct
  rollout:
    engine_kwargs:
      vllm: # else it would keep memory for a video, and for the largest picture that the model can take
        limit_mm_per_prompt: { video: 0, image: { count: 999, width: 1024, height: 1024 } }
