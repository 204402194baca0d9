#!/usr/bin/env bash
# verl's own config and trainer, with our agent loop. Without a GPU, a tiny model learns GoToObj on the CPU.
#
#   bash examples/stock_trainer.sh [KEY=VALUE...]
#   bash examples/stock_trainer.sh minigrid.levels=GoToLocal minigrid.out_dir=runs/stock trainer.total_training_steps=10
#
# docs/verl.md explains it. Only the array `minigrid` is about us; the rest is any verl script.
set -euo pipefail

# find_python EXTRA MODULE: takes the active Python if it has this package and MODULE, and else the checkout's own.
find_python() {
  PYTHON=python
  if python -I -c "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ['minigrid_agentloop', '$2'])))"; then
    return
  fi 2>/dev/null
  # shellcheck source=launch/common.sh
  source "$(dirname "${BASH_SOURCE[0]}")/../launch/common.sh" "${overrides[@]}"
  use_environment "$1"
}

out_dir=runs/stock_trainer
for_prepare=(minigrid.levels=GoToObj minigrid.rows.train=1024 minigrid.rows.val=100)
overrides=()
for argument in "$@"; do
  plain=${argument#+} && plain=${plain#+}
  case $plain in
  minigrid.out_dir=*) out_dir=${plain#*=} ;;
  minigrid.levels=* | minigrid.rows.*) for_prepare+=("$plain") ;;
  minigrid.* | actor_rollout_ref.model.path=*) for_prepare+=("++$plain") overrides+=("++$plain") ;;
  *) overrides+=("$argument") ;;
  esac
done
out_dir=$(realpath -m "$out_dir")

if nvidia-smi -L >/dev/null 2>&1; then
  find_python gpu vllm
  for_prepare=(recipe=l40s "${for_prepare[@]}")
  machine=(
    actor_rollout_ref.model.path=Qwen/Qwen2.5-1.5B-Instruct
    actor_rollout_ref.rollout.name=vllm
    actor_rollout_ref.rollout.load_format=safetensors
    actor_rollout_ref.rollout.max_model_len=4096
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu=4096
    actor_rollout_ref.actor.optim.lr=2e-5
    data.max_prompt_length=1024
    data.max_response_length=3072
  )
else
  find_python cpu verl
  export VERL_PLATFORM=cpu OMP_NUM_THREADS=1 TQ_NUM_THREADS=1
  machine=(
    trainer.device=cpu
    +ray_kwargs.ray_init.num_gpus=1 # a slot, since verl's resource pools count nothing else
    actor_rollout_ref.model.external_lib=minigrid_agentloop.training.cpu.engine
    "actor_rollout_ref.model.path='$out_dir/tiny-model'"
    actor_rollout_ref.model.use_remove_padding=false
    actor_rollout_ref.model.enable_gradient_checkpointing=false
    actor_rollout_ref.rollout.name=cpu
    actor_rollout_ref.actor.use_torch_compile=false
    actor_rollout_ref.actor.fsdp_config.use_torch_compile=false
    "+actor_rollout_ref.actor.fsdp_config.mixed_precision={param_dtype:fp32,reduce_dtype:fp32,buffer_dtype:fp32}"
    actor_rollout_ref.actor.optim.lr=4e-4
    "actor_rollout_ref.actor.optim.betas=[0.9,0.95]"
    # The tiny model cannot read instructions, and learns far sooner with no history to sort out.
    "+minigrid.prompt.instructions=Complete the mission."
    +minigrid.episode.train_max_turns=10
    +minigrid.context.max_turns=1
    +minigrid.context.keep_turns=0
  )
fi

prepared=$("$PYTHON" -m minigrid_agentloop prepare --tiny-model "${for_prepare[@]}" "minigrid.out_dir=$out_dir")
echo "$prepared"
files() { grep "/$1.parquet$" <<<"$prepared" | sed "s/.*/'&'/" | paste -sd,; }
minigrid=(
  "data.train_files=[$(files train)]"
  "data.val_files=[$(files val)]"
  actor_rollout_ref.rollout.agent.default_agent_loop=minigrid
)

# Ray stays on loopback, and nothing reports usage. Without that file in its home, Ray asks cloud metadata addresses.
private=$(mktemp -d)
trap 'rm -r "$private"' EXIT
echo '{}' >"$private/ray_bootstrap_config.yaml"
(umask 077 && head -c 32 /dev/urandom | od -An -tx1 | tr -d ' \n' >"$private/token")
export RAY_AUTH_TOKEN_PATH=$private/token RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
export GLOO_SOCKET_IFNAME=lo VLLM_HOST_IP=127.0.0.1 VLLM_NO_USAGE_STATS=1 HF_HUB_DISABLE_TELEMETRY=1
export HF_UPDATE_DOWNLOAD_COUNTS=0 HF_HOME=${HF_HOME:-$HOME/.cache/huggingface} DIST_INIT_METHOD=file://$private/meet
export VERL_FILE_LOGGER_PATH=$out_dir/verl_metrics.jsonl
unset PYTHONDONTWRITEBYTECODE

HOME=$private "$PYTHON" -m verl.trainer.main_ppo \
  algorithm.adv_estimator=grpo \
  data.train_batch_size=16 \
  data.dataloader_num_workers=0 \
  data.seed=0 \
  actor_rollout_ref.model.lora_rank=32 \
  actor_rollout_ref.model.lora_alpha=64 \
  +actor_rollout_ref.model.override_config.attn_implementation=sdpa \
  actor_rollout_ref.actor.strategy=fsdp2 \
  actor_rollout_ref.actor.use_dynamic_bsz=true \
  actor_rollout_ref.actor.ppo_mini_batch_size=16 \
  actor_rollout_ref.rollout.n=4 \
  actor_rollout_ref.rollout.tensor_model_parallel_size=1 \
  actor_rollout_ref.rollout.agent.num_workers=1 \
  reward.num_workers=0 \
  transfer_queue.backend.SimpleStorage.num_data_storage_units=1 \
  ray_kwargs.ray_init.num_cpus=6 \
  +ray_kwargs.ray_init.address=local \
  +ray_kwargs.ray_init.include_dashboard=false \
  trainer.n_gpus_per_node=1 \
  trainer.total_training_steps=50 \
  trainer.test_freq=10 \
  trainer.save_freq=10 \
  "trainer.logger=[console,file]" \
  "trainer.default_local_dir='$out_dir/checkpoints'" \
  "hydra.run.dir='$out_dir'" \
  "${machine[@]}" "${minigrid[@]}" "${overrides[@]}"
