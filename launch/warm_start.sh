#!/usr/bin/env bash
# The whole loop: demonstrations, fine-tuning, GRPO, an evaluation of each stage, and one report.
# Overrides go to every stage, but a policy that you name gives only the demonstrations. Run it again to resume.
#
#   bash launch/warm_start.sh [--dry-run] [--rehearse] [--no-untrained] [-m] minigrid.out_dir=FOLDER [KEY=VALUE...]
#   bash launch/warm_start.sh recipe=l40s minigrid.levels=PutNextLocal minigrid.out_dir=runs/putnext
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

out="" recipe=cpu shared=() start=() teacher=() trainers=() sweep=false untrained=true words=()
for argument in "$@"; do
  if [[ $argument == -m || $argument == --multirun ]]; then sweep=true; else words+=("$argument"); fi
  case $argument in
    minigrid.out_dir=*) out=${argument#*=} out=${out/#\~/$HOME} ;;
    recipe=*) recipe=${argument#*=} ;;
    actor_rollout_ref.model.path=*) start=("$argument") ;;
    minigrid.eval.policy=* | minigrid.eval.model=* | minigrid.eval.adapter=*) teacher+=("$argument") ;;
    --no-untrained) untrained=false ;;
    --rehearse) trainers=("$argument") ;;
    *) shared+=("$argument") ;;
  esac
done
[[ -n $out ]] || fail "Say where the results go: minigrid.out_dir=FOLDER"
if [[ $recipe == cpu ]]; then use_environment cpu; else require_gpu; use_environment gpu; fi
if $sweep; then
  run_command sweep bash "${BASH_SOURCE[0]}" "${words[@]}"
  exit
fi

# stage FOLDER COMMAND OVERRIDE...
stage() {
  local words=("$2" "${shared[@]}" "${@:3}" "minigrid.out_dir=$out/$1")
  if $DRY_RUN; then show minigrid-agentloop "${words[@]}"; return; fi
  echo "== $1, after $SECONDS s"
  "$PYTHON" -m minigrid_agentloop "${words[@]}"
}

stage demos demos "${teacher[@]}" minigrid.episode.train_max_turns=null
stage sft sft "${trainers[@]}" "recipe=$recipe" "${start[@]}" "minigrid.sft.demos=$out/demos"
stage grpo train "${trainers[@]}" "recipe=$recipe" "actor_rollout_ref.model.path=$out/sft"
# A recipe may shorten validation to suit its hardware. These must all play the same game.
shared=(minigrid.eval.episodes=100 minigrid.episode.max_turns=null "${shared[@]}")
last="minigrid.eval.model=$out/grpo"
if $untrained; then
  stage eval/1-untrained eval "minigrid.eval.model=$out/sft" minigrid.eval.step=0 minigrid.eval.name=untrained
fi
stage eval/2-sft eval "$last" minigrid.eval.step=0 minigrid.eval.name=SFT
stage eval/3-grpo eval "$last" minigrid.eval.name=SFT+GRPO
stage eval/4-random eval "$last" minigrid.eval.policy=random
stage eval/5-bot eval "$last" minigrid.eval.policy=bot
if ! $DRY_RUN; then
  for file in eval/3-grpo/summary.json grpo/metrics.jsonl; do
    cp "$out/$file" "$out/.copy" && mv "$out/.copy" "$out/${file##*/}"
  done
  "$PYTHON" -m minigrid_agentloop report "$out/sft" "$out/grpo" "$out"/eval/* --output "$out/report.html"
  echo "Done after $SECONDS s. The last stage's figures are in $out/summary.json"
fi
