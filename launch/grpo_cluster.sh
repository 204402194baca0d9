#!/usr/bin/env bash
# GRPO on a Ray cluster that is already running: all weights trained, sharded with FSDP. See docs/clusters.md.
#
#   on a node of the cluster:  bash launch/grpo_cluster.sh trainer.nnodes=2 minigrid.out_dir=/shared/run
#   from anywhere, as a job:   RAY_ADDRESS=http://head:8265 bash launch/grpo_cluster.sh trainer.nnodes=2 ...
#   on any machine's CPU:      bash launch/grpo_cluster.sh --rehearse
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

if $REHEARSE; then address=${RAY_ADDRESS:-local}; else address=${RAY_ADDRESS:-auto}; fi
if [[ " $* " == *" recipe=cpu "* ]]; then extra=cpu; else extra=gpu; fi

if [[ ! $address =~ ^https?:// ]]; then
  use_environment "$extra"
  # From configs/recipe/node8.yaml and configs/wiring.yaml, main_ppo gets:
  #   algorithm.adv_estimator=grpo
  #   actor_rollout_ref.actor.strategy=fsdp2
  #   actor_rollout_ref.model.lora_rank=0
  # To change one, edit the recipe, or add the override below or on the command line.
  supervised "$PYTHON" -m verl.trainer.main_ppo --config-dir="$ROOT/configs" --config-name=config \
    recipe=node8 \
    "ray_kwargs.ray_init.address='$address'" \
    "$@"
  exit
fi

# The rest submits a job.

has_job_client() {
  "$1" -c 'import aiohttp, requests, ray.job_submission' 2>/dev/null
}

# Sets PYTHON to one that can submit. If there is none, Ray alone is installed, apart from the training environment.
use_job_client() {
  local candidate
  for candidate in python "$VENV/bin/python" "$VENV-submit/bin/python"; do
    PYTHON=$(command -v "$candidate") || PYTHON=$candidate
    if has_job_client "$PYTHON"; then return; fi
  done
  if $DRY_RUN; then return; fi
  VENV=$VENV-submit install_packages 'ray[default]'
}

# Only the head knows which Pythons it has. It runs this with the modules needed, our Python, and the arguments.
# shellcheck disable=SC2016
choose_python='modules=$1 yours=$2; shift 2
probe="import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
for python in "$yours" python python3; do
  if "$python" -c "$probe" $modules 2>/dev/null; then exec "$python" "$@"; fi
done
echo "Error: Neither $yours nor python on the head has all of: $modules. Set CLUSTER_PYTHON to one that does." >&2
exit 2'

if [[ -n ${CLUSTER_PYTHON:-} ]]; then
  job_python=("$CLUSTER_PYTHON")
else
  if suits python cpu; then yours=$(command -v python); else yours=$VENV/bin/python; fi
  modules="minigrid_agentloop verl"
  if [[ $extra == gpu ]]; then modules+=" vllm"; fi
  if $REHEARSE; then modules+=" minigrid_vllm_on_cpu"; fi
  job_python=(sh -c "$choose_python" sh "$modules" "$yours")
fi

# A job inherits nothing from this shell. No secret may be listed here, since Ray logs the command.
variables=()
for name in MINIGRID_HOME HF_HOME HF_HUB_CACHE HF_DATASETS_CACHE VLLM_CACHE_ROOT TRITON_CACHE_DIR \
  GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME; do
  if [[ -n ${!name:-} ]]; then variables+=("$name=${!name}"); fi
done

use_job_client
ray_job=("$PYTHON" -u -m ray.scripts.scripts job)
job=minigrid-$(date +%Y%m%d-%H%M%S)-$RANDOM
submit=(
  "${ray_job[@]}" submit --address="$address" --submission-id="$job" --
  env "${variables[@]}" "${job_python[@]}" -m minigrid_agentloop train
  recipe=node8 ray_kwargs.ray_init.address=auto "$@"
)
if $DRY_RUN; then
  show "${submit[@]}"
  exit
fi

# A run of days should outlive the terminal that submitted it, so a signal ends only the watching.
stop_watching() {
  kill $! 2>/dev/null || true
  echo "Stopped watching. A submitted job goes on. To stop it, run:" >&2
  show "${ray_job[@]}" stop "$job" --address="$address" >&2
  exit 130
}
trap stop_watching INT TERM HUP
"${submit[@]}" &
wait $!
# Ray's client also exits with 0 when the job was stopped, or when the stream of its log broke off.
if [[ $("${ray_job[@]}" status --address="$address" "$job" 2>&1) != *"Job '$job' succeeded"* ]]; then
  echo "Job $job has not finished. If it was stopped, the same command resumes." >&2
  exit 1
fi
