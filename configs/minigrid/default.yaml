# docs/settings.md says what each key means. minigrid_agentloop/config/settings.py declares them, with these defaults.
levels: GoToRedBall
val_levels: null
seed: 0
out_dir: null
max_logprob_gap: null
max_open_episodes: null
check_memory_fit: true
skip_no_signal: true
share_prefixes: true
single_pass: true
max_refills: 0

env:
  url: null
  token_env: null
  max_steps: null
  actions: primitive
  text_style: null
  view: text
  whole_map: false
  tile_size: 32
  blank_pictures: false
  xland_file: null
  level_kwargs: {}
  levels_file: null
  reset_args: {}
  seed_arg: seed
  level_args: [level, level_name]
  level_template: "{level}"
  action_field: null
  text_field: null
  mission_field: mission
  cumulative_text: false
  allow_ignored: []
  call_timeout: 60
  outage_timeout: 300
  queue_timeout: 3600

episode:
  max_turns: null
  train_max_turns: null
  on_unreadable: tell
  success_above: 0.0
  timeout: 3600

prompt:
  format: action
  max_actions: 1
  constrained: false
  max_reply_tokens: null
  instructions: null
  instructions_file: null
  thinking: false
  template_kwargs: {}
  action_pattern: null
  example_actions: []
  observation: null
  parser: null

context:
  max_tokens: 4096
  max_turns: null
  keep_turns: 4
  max_prompt_tokens: null
  max_response_tokens: null

reward:
  weights:
    success: 1.0
    level: 0.2
    format: 0.1
    wasted: 0.0
  functions: {}

imitation:
  functions: {}
  weights: {}

credit:
  function: null
  step_weight: 0.0
  discount: 0.95
  lam: 0.95

curriculum:
  kind: mix
  weights: {}
  stages: null
  stage_success: 0.7
  stage_steps: null
  replay: 0.25
  probe: 0.2
  window: 32
  first_max_turns: null
  turn_cap_steps: 50

memory:
  mode: none
  dir: null
  max_lines: 20
  max_tokens: 256
  request: >-
    Rewrite your notebook for next time, in at most {max_lines} lines of markdown. Keep what will help, and add what
    you have learned. Reply with the notebook alone.
  train_last_rewrite: false
  blank: false

attempts:
  count: 1
  until_success: false
  new_layout: false
  carry: transcript
  discount: 0.6

rows:
  train: 4096
  val: 200

missions:
  held_out: []
  play: unseen

log:
  train_share: 0.1
  tokens_every: 10
  verbose: false

eval:
  policy: auto
  model: null
  adapter: null
  step: null
  episodes: null
  samples: 1
  split: val
  temperature: 0.0
  concurrency: 64
  name: null
  kind: null
  compare_memory: false
  trust_remote_code: false
  vllm_args: {}
  base_url: null
  api_model: null
  api_key_env: OPENAI_API_KEY
  request_args: {}
  request_timeout: 120
  retries: 6

play:
  seed: null
  log: null
  gif: null

demos:
  episodes: 1000
  episodes_of: {}
  best_of: 1
  noise: 0.0
  only_successes: true
  min_reward: null
  max_turns: null
  source: null
  chat: null

sft:
  demos: []
  epochs: 1.0
  batch_size: 32
  micro_batch_size: null
  lr: 2.0e-4
  lora_rank: null
  save_freq: 200
  verl_overrides: []

export:
  run: null
  step: null
  format: merged
  dtype: float32

tiny:
  width: 64
  layers: 2
  architecture: llama
