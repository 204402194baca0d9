#!/usr/bin/env bash
# The whole loop: demonstrations, fine-tuning, GRPO, an evaluation of each stage, and one report.
# Overrides go to every stage, but a policy that you name gives only the demonstrations. Run it again to resume.
#
#   bash launch/warm_start.sh [--dry-run] [--rehearse] [--no-untrained] [-m] minigrid.out_dir=FOLDER [KEY=VALUE...]
#   bash launch/warm_start.sh recipe=l40s minigrid.levels=PutNextLocal minigrid.out_dir=runs/putnext
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

recipe=cpu
for argument in "$@"; do
  if [[ $argument == recipe=* ]]; then recipe=${argument#*=}; fi
done
if [[ $recipe == cpu ]]; then
  use_environment cpu
else
  require_gpu
  use_environment gpu
fi
run_command warm-start "$@"
