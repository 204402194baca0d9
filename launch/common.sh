# shellcheck shell=bash
# Sourced by the launchers: finds or makes a Python environment, and runs the trainer under supervision.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv
PYTHON=python
DRY_RUN=false
REHEARSE=false
WITH_XLAND=""
for argument in "$@"; do
  if [[ $argument == --dry-run || $argument == --cfg* ]]; then DRY_RUN=true; fi
  if [[ $argument == --rehearse ]]; then REHEARSE=true; fi
  if [[ ${argument,,} =~ ^(game|minigrid\.levels)=.*xland ]]; then WITH_XLAND=,xland; fi
done

# One variable keeps the environment, the caches and the runs on a disk that outlives the machine.
if [[ -n ${MINIGRID_HOME:-} ]]; then
  [[ $MINIGRID_HOME == /* ]] || MINIGRID_HOME=$PWD/$MINIGRID_HOME
  VENV=$MINIGRID_HOME/venv
  export MINIGRID_HOME
  export HF_HUB_CACHE=${HF_HUB_CACHE:-$MINIGRID_HOME/cache/huggingface}
  export HF_DATASETS_CACHE=${HF_DATASETS_CACHE:-$MINIGRID_HOME/cache/datasets}
  export UV_CACHE_DIR=${UV_CACHE_DIR:-$MINIGRID_HOME/cache/uv}
  export VLLM_CACHE_ROOT=${VLLM_CACHE_ROOT:-$MINIGRID_HOME/cache/vllm}
  export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$MINIGRID_HOME/cache/triton}
fi

fail() {
  echo "Error: $*" >&2
  exit 2
}

# show COMMAND...: prints it for a dry run. A URL's login or query may be a secret, and is left out.
show() {
  local word
  for word in "$@"; do
    if [[ $word == *url=* && $word == *[@?]* ]]; then word=${word%%=*}=hidden; fi
    [[ $word == --dry-run ]] || printf '%q ' "$word"
  done
  echo
}

# require_driver: fails before the install, which takes 11 GB, if the NVIDIA driver cannot run its wheels.
require_driver() {
  local driver
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || return 0
  # NVIDIA's compatibility package lets an older data-centre driver run CUDA 13.
  if [[ $driver =~ ^[0-9]+ ]] && ((BASH_REMATCH[0] < 580)) && [[ ${LD_LIBRARY_PATH:-} != *compat* ]]; then
    fail "Driver ${driver%%$'\n'*} is too old for CUDA 13, and nothing was installed. Install 580 or newer."
  fi
}

require_gpu() {
  if ! $DRY_RUN && ! $REHEARSE && ! nvidia-smi -L >/dev/null 2>&1; then
    fail "No NVIDIA GPU was found, and nothing was installed." \
      "Add --rehearse to try this command on a CPU, or train a tiny model with: bash launch/grpo_cpu.sh"
  fi
}

# suits PYTHON EXTRAS: whether that interpreter has this checkout and everything that the extras need.
suits() {
  "$1" -I - "$ROOT" "$2" 2>/dev/null <<'PYTHON'
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

root, extras = Path(sys.argv[1]).resolve(), sys.argv[2].split(",")
modules = ["openenv", "transfer_queue", *["vllm"] * ("gpu" in extras), *["mypy", "xdist"] * ("dev" in extras)]
modules += ["xminigrid"] * ("xland" in extras) + ["minigrid_vllm_on_cpu"] * ("rehearsal" in extras)
ours = Path(find_spec("minigrid_agentloop").origin).resolve().parents[1] == root
sys.exit(not (ours and version("verl") == "0.9.1" and all(map(find_spec, modules))))
PYTHON
}

make_venv() {
  local candidate
  for candidate in python3 python python3.12 python3.11; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null; then
      "$candidate" -m venv "$VENV" || fail "$candidate cannot make environments. On Ubuntu, install python3-venv."
      return
    fi
  done
  fail "Python 3.11 or 3.12 is needed, and neither is on the PATH."
}

# install_packages REQUIREMENT...: into $VENV, at the tested versions. If all is there, it takes no time and no network.
install_packages() (
  cd "$ROOT" || exit
  local python=$VENV/bin/python index
  if [[ ! -x $VENV/bin/uv ]]; then
    echo "Installing into $VENV. This takes a minute or more, once." >&2
    [[ -x $VENV/bin/pip ]] || make_venv
    "$python" -m pip install --quiet -c launch/constraints.txt uv || fail "pip could not install uv."
  fi
  # uv reads none of pip's settings, and many machines reach packages only through the mirror that those name.
  index=${PIP_INDEX_URL:-$("$python" -m pip config get global.index-url 2>/dev/null || true)}
  if [[ -n $index ]]; then export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-${UV_INDEX_URL:-$index}}; fi
  # Given a folder as an argument, uv would build and install it again each time.
  printf '%s\n' "$@" | "$VENV/bin/uv" pip install --python "$python" -c launch/constraints.txt -r - ||
    fail "The install failed, for the reason above. The same command goes on from there."
)

# use_environment EXTRAS: sets PYTHON to the active environment if it suits, or else to our own, brought up to date.
use_environment() {
  local extras=$1$WITH_XLAND packages=()
  if [[ $extras == gpu* ]] && $REHEARSE; then
    extras+=,rehearsal
  elif [[ $extras == gpu* && $extras != *rehearsal* ]] && ! $DRY_RUN; then
    require_driver
  fi
  if suits python "$extras"; then
    PYTHON=$(command -v python)
    return
  fi
  PYTHON=$VENV/bin/python
  if $DRY_RUN; then return; fi
  packages=("-e .[${extras//,rehearsal/}]")
  if [[ $extras == *rehearsal* ]]; then packages+=("-e ./vllm_on_cpu"); fi
  install_packages "${packages[@]}"
}

# run_command ARGUMENT...: becomes `minigrid-agentloop ARGUMENT...`.
run_command() {
  if $DRY_RUN && ! suits "$PYTHON" cpu; then
    echo "# Nothing is installed yet, so the overrides are unchecked and the derived ones are missing."
    show minigrid-agentloop "$@"
    return
  fi
  exec "$PYTHON" -m minigrid_agentloop "$@"
}

# supervised COMMAND...: runs the checks, prepares the tasks and the model, runs COMMAND, and cleans up after it.
supervised() {
  run_command supervise "$@"
}
