#!/usr/bin/env bash
# GRPO teaches the tiny model PutNextLocal on a CPU, after 100 demonstrations. The settings are in
# configs/experiment/putnext.yaml.
#
#   bash launch/putnext_cpu.sh [--dry-run] [-m] [minigrid.out_dir=FOLDER] [KEY=VALUE...]
set -euo pipefail
exec bash "$(dirname "${BASH_SOURCE[0]}")/warm_start.sh" experiment=putnext \
  "minigrid.out_dir=${MINIGRID_HOME:-.}/runs/putnext_cpu" "$@"
