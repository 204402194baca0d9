#!/usr/bin/env bash
# The tiny model learns the ten levels of `ladder` with skills, on a CPU. The settings are in
# configs/experiment/ladder_skills.yaml.
#
#   bash launch/ladder_cpu.sh [--dry-run] [-m] [minigrid.out_dir=FOLDER] [KEY=VALUE...]
set -euo pipefail
# The cap on turns is given here, since warm_start.sh lifts an experiment's own for the evaluations.
exec bash "$(dirname "${BASH_SOURCE[0]}")/warm_start.sh" experiment=ladder_skills --no-untrained \
  minigrid.episode.max_turns=100 "minigrid.out_dir=${MINIGRID_HOME:-.}/runs/ladder_cpu" "$@"
