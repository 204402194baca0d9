#!/usr/bin/env bash
# GRPO with verl's trainer on a CPU. By default a tiny model, made on the spot, learns GoToObj.
#
#   bash launch/grpo_cpu.sh [--dry-run] [KEY=VALUE...]
#   bash launch/grpo_cpu.sh actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment cpu

# From configs/recipe/cpu.yaml and configs/wiring.yaml, main_ppo gets:
#   algorithm.adv_estimator=grpo
#   actor_rollout_ref.actor.strategy=fsdp2
#   actor_rollout_ref.model.lora_rank=32
#   actor_rollout_ref.model.lora_alpha=64
#   actor_rollout_ref.model.target_modules=all-linear
# To change one, edit the recipe, or add the override below or on the command line.
supervised "$PYTHON" -m verl.trainer.main_ppo --config-dir="$ROOT/configs" --config-name=config \
  recipe=cpu \
  "$@"
