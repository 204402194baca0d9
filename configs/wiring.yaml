# @package _global_
# What every recipe needs of verl: our loop and trainer, and lengths that follow minigrid.context.
algorithm:
  adv_estimator: grpo

data:
  train_files: null # null: tasks are made for minigrid.levels
  val_files: null
  seed: ${minigrid.seed}
  max_prompt_length: ${minigrid.context.max_tokens}
  max_response_length: ${minigrid.context.max_tokens}
  dataloader_num_workers: 0

actor_rollout_ref:
  model:
    external_lib: minigrid_agentloop.training.engine
    override_config:
      attn_implementation: sdpa # becomes flash_attention_2 on a GPU where flash-attn is installed
  actor:
    strategy: fsdp2
    ppo_mini_batch_size: ${data.train_batch_size} # one optimizer step for each batch
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: ${minigrid.context.max_tokens}
    optim:
      zero_indexed_step: false # else a warm-up spends its first step at a learning rate of 0
    checkpoint:
      save_lora_only: true # no effect without LoRA
  rollout:
    seed: ${minigrid.seed}
    load_format: safetensors
    tensor_model_parallel_size: 1
    max_model_len: ${minigrid.context.max_tokens}
    agent:
      default_agent_loop: minigrid
      num_workers: ${trainer.nnodes}

critic: # for algorithm.adv_estimator=gae. It is made like the actor, with a value head
  strategy: ${actor_rollout_ref.actor.strategy}
  ppo_max_token_len_per_gpu: ${actor_rollout_ref.actor.ppo_max_token_len_per_gpu}
  ppo_infer_max_token_len_per_gpu: ${.ppo_max_token_len_per_gpu} # verl bounds the critic's updates by this one too
  model:
    _target_: minigrid_agentloop.training.critic.CriticModelConfig
    path: ${actor_rollout_ref.model.path}
    trust_remote_code: ${oc.select:actor_rollout_ref.model.trust_remote_code,false}
    external_lib: ${actor_rollout_ref.model.external_lib}
    override_config: ${actor_rollout_ref.model.override_config}
    lora_rank: ${oc.select:actor_rollout_ref.model.lora_rank,0}
    lora_alpha: ${oc.select:actor_rollout_ref.model.lora_alpha,16}
    use_remove_padding: ${oc.select:actor_rollout_ref.model.use_remove_padding,true}
    enable_gradient_checkpointing: ${oc.select:actor_rollout_ref.model.enable_gradient_checkpointing,true}
  optim:
    lr: ${oc.select:actor_rollout_ref.actor.optim.lr,1.0e-5}
  fsdp:
    mixed_precision: ${oc.select:actor_rollout_ref.actor.fsdp_config.mixed_precision,null}
    param_offload: ${oc.select:actor_rollout_ref.actor.fsdp_config.param_offload,false}
    optimizer_offload: ${oc.select:actor_rollout_ref.actor.fsdp_config.optimizer_offload,false}
    use_torch_compile: false
  checkpoint:
    save_lora_only: true

reward:
  num_workers: 0 # the loop scores its own episodes; the launcher adds a worker for other loops' tasks

transfer_queue: # verl starts it for any trainer. Only its own trainers put a batch there
  backend:
    SimpleStorage:
      num_data_storage_units: 1 # each reserves a Ray CPU
      total_storage_size: 1000000

trainer:
  v1:
    trainer_mode: minigrid
    sampler:
      max_off_policy_strategy: wait # `drop` would throw away just the long episodes
  project_name: minigrid-agentloop
  experiment_name: null # null: the name of out_dir
  default_local_dir: ${minigrid.out_dir}/checkpoints
  logger: [console]
  n_gpus_per_node: 1
  nnodes: 1
  max_actor_ckpt_to_keep: 2

ray_kwargs:
  ray_init:
    address: local # never joins a cluster that happens to run here
    runtime_env:
      env_vars:
        HF_UPDATE_DOWNLOAD_COUNTS: "0" # else `datasets` reports each reading of a local parquet file
        HF_HUB_DISABLE_TELEMETRY: "1"
        VLLM_NO_USAGE_STATS: "1"
