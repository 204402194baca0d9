"""A stored result is reused only if all that differs is declared harmless. The lists here are the second signature."""

import shutil
from copy import deepcopy
from pathlib import Path

import pytest

from minigrid_agentloop.config.declaration import Role, harmless_to
from minigrid_agentloop.config.dotted_keys import flatten, matches, nest
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.storage.identity import differences, identity_of, method_of, rules_of, wording_of
from minigrid_agentloop.storage.run_folder import check_same_run, claim, describe_run, describe_settings

A = "actor_rollout_ref"
FOR_ALL = """
    out_dir  env.url  env.token_env  env.allow_ignored  *timeout  log.*  play.*  export.*  max_logprob_gap
    max_open_episodes  check_memory_fit  share_prefixes  single_pass  stop_at
"""
OF_TRAINING = """
    val_levels  skip_no_signal  max_refills  credit.*  imitation.*  curriculum.*  rows.*  attempts.discount
    memory.dir  memory.train_last_rewrite
"""
OF_PLAYING = """
    levels  sft.*  tiny.*  eval.episodes  eval.samples  eval.concurrency  eval.name  eval.kind  eval.compare_memory
    eval.trust_remote_code  eval.api_key_env  eval.retries
"""
HARMLESS = {
    "train": f"{FOR_ALL} eval.* demos.* sft.* memory.blank",
    "sft": f"""{FOR_ALL} {OF_TRAINING} eval.* demos.* episode.* reward.* memory.blank missions.play
        sft.micro_batch_size sft.save_freq""",
    "eval": f"{FOR_ALL} {OF_TRAINING} {OF_PLAYING} demos.* episode.train_max_turns",
    "demos": f"{FOR_ALL} {OF_TRAINING} {OF_PLAYING} memory.blank eval.split demos.episodes* demos.chat",
}
# These count by way of the player that they choose, which tests/evaluation/test_identity.py changes.
CHOOSE_THE_PLAYER = ("eval.model", "eval.adapter", "eval.step")
HOOK = "minigrid_agentloop.rl.grpo:grpo"
OTHER_VALUES = {
    "env.actions": "skills",
    "env.text_style": "balrog",
    "env.view": "grid",
    "env.tile_size": 8,
    "env.allow_ignored": ["seed"],
    "episode.on_unreadable": "forward",
    "prompt.format": "thought",
    "reward.weights": {"success": 2.0},
    "curriculum.kind": "stages",
    "curriculum.stages": [["GoTo"]],
    "memory.mode": "shared",
    "attempts.carry": "both",
    "missions.held_out": ["red box"],
    "missions.play": "seen",
    "eval.policy": "vllm",
    "eval.split": "test",
    "eval.kind": "RL",
    "demos.chat": "messages",
    "export.format": "adapter",
    "export.dtype": "float16",
    "tiny.width": 32,
    "tiny.architecture": "qwen3",
    **dict.fromkeys(["env.levels_file", "prompt.instructions_file"], __file__),
    **dict.fromkeys(["prompt.observation", "prompt.parser", "credit.function"], HOOK),
    **{key: {"own": HOOK} for key in ("reward.functions", "imitation.functions")},
    "imitation.weights": {"own": 2.0},
}


def with_another_value(settings, declared):
    """The first of some likely values that the setting accepts."""
    old = declared.default
    likely = [not old] if isinstance(old, bool) else [3, 0.5, "other", ["other"], {"other": 2}]
    for value in [OTHER_VALUES[declared.key]] if declared.key in OTHER_VALUES else likely:
        try:
            changed = settings.with_values({declared.key: value})
        except ConfigError:
            continue
        if changed != settings:
            return changed
    raise AssertionError(f"Add a value for {declared.key} to OTHER_VALUES.")


@pytest.mark.slow
@pytest.mark.parametrize("command", HARMLESS)
def test_each_setting_in_turn_is_refused_unless_it_is_declared_harmless(command, tmp_path):
    needed_by_others = {
        "prompt.instructions": "Win.",
        "prompt.example_actions": ["left"],
        "imitation.functions": {"own": "minigrid_agentloop.rl.gigpo:gigpo"},
        "imitation.weights": {"own": 1.0},
    }
    settings = Settings().with_values(needed_by_others)
    with claim(tmp_path, describe_settings(command, settings, tmp_path)):
        (tmp_path / "metrics.jsonl").touch()
    for declared in Settings.declarations():
        if declared.key in CHOOSE_THE_PLAYER:
            continue
        try:
            check_same_run(tmp_path, describe_settings(command, with_another_value(settings, declared), tmp_path))
            is_reused = True
        except ConfigError as error:
            assert f"minigrid.{declared.key.removesuffix('_file')}" in str(error)
            is_reused = False
        is_declared = harmless_to(command) in declared.roles
        assert is_reused == is_declared == matches(declared.key, HARMLESS[command]), declared.key


@pytest.fixture(scope="module")
def trained():
    return describe_run("train", resolve(["recipe=l40s", "minigrid.out_dir=/a/run"]))


def noticed(run, keys):
    changed = nest(dict.fromkeys(keys, "other"), into=deepcopy(run))
    return set(differences(identity_of(run), identity_of(changed)))


def test_a_key_of_verls_counts_even_if_nobody_has_heard_of_it(trained):
    keys = {
        *(f"{A}.actor.{key}" for key in ("optim.lr", "clip_ratio_high", "policy_loss.loss_mode", "grad_clip", "new")),
        *(f"{A}.actor.fsdp_config.{key}" for key in ("mixed_precision.param_dtype", "model_dtype", "seed")),
        *(f"{A}.rollout.{key}" for key in ("n", "top_k", "dtype", "engine_kwargs.vllm.kv_cache_dtype", "quantization")),
        *(f"{A}.model.{key}" for key in ("lora_rank", "override_config.attention_dropout", "external_lib")),
        *("algorithm.norm_adv_by_std_in_grpo", "data.shuffle", "trainer.v1.trainer_mode", "new_section.key"),
        "reward.custom_reward_function.path",
    }
    assert noticed(trained, keys) == keys


def test_where_how_long_and_how_fast_do_not_count(trained):
    rollout = ("tensor_model_parallel_size", "gpu_memory_utilization", "engine_kwargs.vllm.swap_space")
    actor = ("use_torch_compile", "fsdp_config.param_offload", "ppo_max_token_len_per_gpu")
    keys = [
        *(f"{A}.rollout.{key}" for key in rollout),
        *(f"{A}.actor.{key}" for key in actor),
        *(f"trainer.{key}" for key in ("total_training_steps", "logger", "experiment_name", "max_actor_ckpt_to_keep")),
        *(f"{A}.model.override_config.attn_implementation", f"{A}.nccl_timeout", "data.dataloader_num_workers"),
        *("critic.optim.lr", "ray_kwargs.ray_init.address"),
    ]
    assert noticed(trained, keys) == set()


def test_fine_tuning_minds_only_the_keys_of_verls_that_it_reads(trained):
    read = {f"{A}.model.lora_rank", f"{A}.actor.fsdp_config.mixed_precision.param_dtype", "trainer.n_gpus_per_node"}
    assert noticed(trained | {"command": "sft"}, [*read, f"{A}.actor.optim.lr", f"{A}.rollout.n"]) == read


def test_seeds_are_pooled_and_lengths_are_not(trained):
    def method(values):
        return method_of(nest(values, into=deepcopy(trained)))

    seeds = dict.fromkeys(["minigrid.seed", "data.seed", f"{A}.rollout.seed"], 42)
    assert method(seeds) == method({}) != method({"trainer.total_training_steps": 41})
    assert method({}) != method({"rescheduled": {20: 20}})


def test_what_changes_an_evaluation_is_a_rule_unless_it_is_the_players_or_the_wording(trained):
    def evaluation(**values):
        return {"command": "eval", "minigrid": nest(values, into={})}

    plain = evaluation()
    assert rules_of(trained) == rules_of(plain) and wording_of(trained) == wording_of(plain)
    other = evaluation(**{"episode.max_turns": 6, "env.level_template": "x", "prompt.format": "tool", "seed": 1})
    assert differences(rules_of(plain), rules_of(other)).keys() == {"episode.max_turns", "env.level_template"}
    assert differences(wording_of(plain), wording_of(other)) == {"prompt.format": ("action", "tool")}
    assert not set(Settings.keys_with(Role.PLAYER)) & {key for key, _ in flatten(rules_of(other))}


def test_a_module_for_verl_counts_by_its_code_and_ours_do_not(tmp_path, monkeypatch):
    def identity(libraries):
        model = {"model": {"external_lib": libraries}}
        return identity_of(describe_settings("train", Settings(), tmp_path, actor_rollout_ref=model))

    monkeypatch.chdir(tmp_path)
    Path("own_loss.py").write_text("WEIGHT = 1")
    first = identity("own_loss")
    assert first == identity(["minigrid_agentloop.training.engine", "own_loss"])
    Path("own_loss.py").write_text("WEIGHT = 20")
    assert first != identity("own_loss") != identity("minigrid_agentloop.training.engine") == identity(None)


def test_code_counts_by_what_it_and_its_imports_hold_wherever_it_lies(tmp_path, monkeypatch):
    def identity(folder, function="score"):
        monkeypatch.syspath_prepend(folder)
        settings = Settings().with_values({"reward.functions.own": f"{folder}/own.py:{function}"})
        return identity_of(describe_settings("eval", settings, Path("/a/run")))

    first = tmp_path / "first"
    first.mkdir()
    (first / "own.py").write_text("from bonus_size import SIZE\nscore = other = lambda episode: SIZE")
    (first / "bonus_size.py").write_text("SIZE = 1")
    second = shutil.copytree(first, tmp_path / "second")
    assert identity(first) == identity(second) != identity(second, "other")
    (second / "bonus_size.py").write_text("SIZE = 2")
    assert identity(first) != identity(second)
