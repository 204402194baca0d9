#!/usr/bin/env bash
# GRPO with LoRA on one 48 GB GPU: Qwen3-4B, vLLM and FSDP.
#
#   bash launch/grpo_l40s.sh [--dry-run] [--rehearse] [KEY=VALUE...]
#   bash launch/grpo_l40s.sh minigrid.levels=PickupLoc actor_rollout_ref.model.path=Qwen/Qwen2.5-1.5B-Instruct
#
# --rehearse runs the same command on a CPU, with real vLLM; a large model is shrunk. See docs/rehearsal.md.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

require_gpu
use_environment gpu

# From configs/recipe/l40s.yaml and configs/wiring.yaml, main_ppo gets:
#   algorithm.adv_estimator=grpo
#   actor_rollout_ref.actor.strategy=fsdp2
#   actor_rollout_ref.actor.fsdp_config.param_offload=true
#   actor_rollout_ref.actor.fsdp_config.optimizer_offload=false
#   actor_rollout_ref.model.lora_rank=32
#   actor_rollout_ref.model.lora_alpha=64
#   actor_rollout_ref.model.target_modules=all-linear
#   actor_rollout_ref.rollout.name=vllm
# To change one, edit the recipe, or add the override below or on the command line.
supervised "$PYTHON" -m verl.trainer.main_ppo --config-dir="$ROOT/configs" --config-name=config \
  recipe=l40s \
  "$@"
