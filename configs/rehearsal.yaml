# How `--rehearse` departs from the run that it is given. docs/rehearsal.md says what that leaves untried.

always:
  trainer.device: cpu
  ray_kwargs.ray_init.runtime_env.env_vars.VERL_PLATFORM: cpu
  ray_kwargs.ray_init.runtime_env.env_vars.MINIGRID_VLLM_ON_CPU: "1"
  # Many busy processes share few cores, and threads that spin on each other slow all of them.
  ray_kwargs.ray_init.runtime_env.env_vars.OMP_NUM_THREADS: "1"
  ray_kwargs.ray_init.runtime_env.env_vars.TQ_NUM_THREADS: "1"
  # A rehearsal must not write over the real run's notebooks, or read its checkpoints.
  minigrid.memory.dir: null
  trainer.resume_from_path: null

# A model with at most 1 GiB of weights is rehearsed itself. Each entry holds unless you set one of its keys.
with_real_weights:
  # Most CPUs compute in bf16 many times slower than in fp32.
  - actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype: fp32
    actor_rollout_ref.rollout.dtype: float32
  # Each is a process with verl imported, and takes memory that the weights need.
  - actor_rollout_ref.rollout.agent.num_workers: 1
  # A small model may word no valid reply. Without a gradient its weights would not change, and syncing go untested.
  - actor_rollout_ref.actor.entropy_coeff: 0.001
    actor_rollout_ref.actor.loss_agg_mode: token-mean
  - minigrid.rows.val: 2

# A larger one keeps its tokenizer, chat template and architecture: tokenizer_path and hf_config_path then name it.
with_a_shrunk_model:
  actor_rollout_ref.model.path: tiny
  actor_rollout_ref.model.lora_adapter_path: null

# For both of these: at most this much, unless one of the command's keys is on the command line.
batch_with_a_real_tokenizer:
  train:
    data.train_batch_size: 2
    actor_rollout_ref.actor.ppo_mini_batch_size: 2
    actor_rollout_ref.rollout.n: 4
  sft: # which also stops after trainer.total_training_steps, unless minigrid.sft.epochs is on the command line
    minigrid.sft.batch_size: 4
    minigrid.sft.micro_batch_size: 2

# Where the recipe's own model cannot be fetched, or minigrid.tiny.architecture is on the command line.
with_the_tiny_model:
  actor_rollout_ref.model.path: tiny
  actor_rollout_ref.model.tokenizer_path: null
  actor_rollout_ref.model.hf_config_path: null
  actor_rollout_ref.model.custom_chat_template: null
  actor_rollout_ref.model.lora_adapter_path: null
  minigrid.tiny.architecture: qwen3

at_most:
  trainer.n_gpus_per_node: 2
  actor_rollout_ref.rollout.n_gpus_per_node: 2
  actor_rollout_ref.rollout.tensor_model_parallel_size: 2

at_most_unless_given:
  trainer.total_training_steps: 3
  minigrid.episode.max_turns: 4
  minigrid.rows.train: 256
  minigrid.rows.val: 8
  actor_rollout_ref.rollout.agent.num_workers: 2
