#!/usr/bin/env bash
# Brings up a Ray cluster on a Slurm allocation and trains on it. Submit from a checkout that all nodes share:
#
#   sbatch --nodes=2 launch/slurm.sh minigrid.levels=GoToLocal
#   sbatch --nodes=2 --gpus-per-node=0 launch/slurm.sh --rehearse      # on nodes without GPUs
#
#SBATCH --job-name=minigrid-agentloop
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
set -euo pipefail
# Slurm runs a copy of this file, so the checkout is found from where it was submitted.
if [[ ! -f ${SLURM_SUBMIT_DIR:?Submit this script with sbatch.}/launch/common.sh ]]; then
  echo "Error: $SLURM_SUBMIT_DIR is not the checkout. Run sbatch in the folder that holds launch/." >&2
  exit 2
fi
# shellcheck source=launch/common.sh
source "$SLURM_SUBMIT_DIR/launch/common.sh"

if [[ " $* " == *" recipe=cpu "* ]]; then
  use_environment cpu
  gpus=${SLURM_GPUS_ON_NODE:-1}
else
  use_environment gpu
  if $REHEARSE; then gpus=${SLURM_GPUS_ON_NODE:-1}; else gpus=${SLURM_GPUS_ON_NODE:-8}; fi
fi
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
if ((${#nodes[@]} == 1)); then
  # One node needs no cluster. The run starts a Ray of its own, and nothing listens beyond the loopback interface.
  RAY_ADDRESS=local exec bash "$ROOT/launch/grpo_cluster.sh" "trainer.n_gpus_per_node=$gpus" "$@"
fi

# Ray's CPU slots are bookkeeping, so a node with few cores is still given as many as a run reserves.
cpus=$((3 * gpus + 4))
if ((${SLURM_CPUS_ON_NODE:-0} > cpus)); then cpus=$SLURM_CPUS_ON_NODE; fi
port=$((20000 + SLURM_JOB_ID % 10000))
export RAY_ADDRESS=${nodes[0]}:$port

clean_up() {
  trap '' TERM
  rm -rf "$ray_home" # first, because Slurm kills a cancelled job that is slow to end
  # shellcheck disable=SC2046
  kill $(jobs -p) 2>/dev/null || true
  wait
  rm -rf "$ray_home"
}

# Ray gets a private home, with a token that admits only this job. The empty bootstrap file keeps its head
# from asking the clouds' metadata addresses.
mkdir -p "${MINIGRID_HOME:-$ROOT}"
ray_home=$(mktemp -d "${MINIGRID_HOME:-$ROOT}/.ray-XXXXXX")
trap clean_up EXIT
echo '{}' >"$ray_home/ray_bootstrap_config.yaml"
head -c 32 /dev/urandom | od -An -tx1 | tr -d ' \n' >"$ray_home/token"
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$ray_home/token
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0 # else Ray lingers after scancel until Slurm kills it
export PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local} # packages from `pip install --user` stay in the real home
unset PYTHONDONTWRITEBYTECODE # each of Ray's processes would compile verl anew

declare -A steps
start_ray() {
  # Slurm sets ROCR_VISIBLE_DEVICES anew in each step, and verl refuses it beside CUDA_VISIBLE_DEVICES.
  srun --nodes=1 --ntasks=1 --nodelist="$1" env -u ROCR_VISIBLE_DEVICES HOME="$ray_home" \
    "$PYTHON" -m ray.scripts.scripts start --block --num-gpus="$gpus" --num-cpus="$cpus" "${@:2}" &
  steps[$1]=$!
}

check_steps() {
  local node status=0
  for node in "${!steps[@]}"; do
    if kill -0 "${steps[$node]}" 2>/dev/null; then continue; fi
    wait "${steps[$node]}" || status=$?
    fail "Ray did not start on $node: srun ended with status $status. Its own message is above."
  done
}

wait_for_nodes() {
  local enough="import ray; ray.init(); assert sum(node['Alive'] for node in ray.nodes()) >= $1"
  local deadline=$((SECONDS + 600))
  while ((SECONDS < deadline)); do
    # In the background, because it waits long for a head that has died.
    timeout 60 "$PYTHON" -c "$enough" >/dev/null 2>&1 &
    while kill -0 $! 2>/dev/null; do
      sleep 1
      check_steps
    done
    if wait $!; then return; fi
  done
  fail "Ray did not come up on $1 nodes within 10 minutes. Check that they can reach $RAY_ADDRESS."
}

if ! $DRY_RUN; then
  start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
  wait_for_nodes 1
  for node in "${nodes[@]:1}"; do start_ray "$node" --address="$RAY_ADDRESS"; done
  wait_for_nodes "${#nodes[@]}"
fi

# The workers get the real home back, for model caches and logins.
bash "$ROOT/launch/grpo_cluster.sh" "trainer.nnodes=${#nodes[@]}" "trainer.n_gpus_per_node=$gpus" \
  "++ray_kwargs.ray_init.runtime_env.env_vars.HOME='$HOME'" "$@" &
wait $!
