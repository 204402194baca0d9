"""Settings that verl accepts, and then fails on minutes later or follows to a wrong result.

Each function yields a sentence for each problem. The launcher asks before anything starts. A raw `main_ppo` command
meets the same checks in our trainer or, under verl's own trainers, in the agent loop.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from omegaconf import OmegaConf

from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.config.hooks import Hook
from minigrid_agentloop.config.modes import OUR_MODES, asynchrony_problems, is_ours, mode_of, updates_per_step
from minigrid_agentloop.config.settings import Settings

VISION_TOWER = ".*visual.*"  # its modules, as PEFT matches them
_A = "actor_rollout_ref"
# key: (the only value that works, why)
_ALWAYS_FIXED = {"trainer.use_v1": (True, "the loop is written for verl's V1 trainer")}
_FIXED_FOR_OUR_TRAINER = {
    "algorithm.use_kl_in_reward": (False, f"rewards are for episodes, not tokens; use {_A}.actor.use_kl_loss"),
    "algorithm.use_pf_ppo": (False, "it would draw sequences apart from their episodes"),
    "algorithm.filter_groups.enable": (False, "verl would draw new groups for ever; use minigrid.max_refills"),
    "trainer.v1.sampler.sync_refill_failed_groups": (False, "verl would draw new groups for ever in an outage"),
    "trainer.v1.sampler.custom_sampler.path": (None, "our trainer has no replay buffer"),
    f"{_A}.rollout.agent.agent_loop_manager_class": (None, "our trainer has workers of its own"),
    "trainer.val_only": (False, "minigrid-agentloop eval does that without the trainer"),
    "trainer.validation_data_dir": (None, "every validation episode is in episodes.jsonl"),
    f"{_A}.actor.use_dynamic_bsz": (True, "the number of sequences differs from step to step"),
    "reward.reward_model.enable": (False, "the loop scores episodes; see minigrid.reward.functions"),
    "distillation.enabled": (False, "a teacher would see only an episode's last sequence"),
}
_LIMITS_LOGITS = "only our own FSDP2 engine takes log-probs under minigrid.prompt.constrained"
_FOR_OUR_LOGITS = {  # with any other value, verl's own code takes the log-probs
    f"{_A}.actor.strategy": "fsdp2",
    f"{_A}.model.use_fused_kernels": False,
    f"{_A}.actor.calculate_sum_pi_squared": False,
    f"{_A}.actor.ulysses_sequence_parallel_size": 1,
    f"{_A}.actor.fsdp_config.ulysses_sequence_parallel_size": 1,
}
_FIXED_FOR_CONSTRAINED_CHOICE = {
    **{key: (value, _LIMITS_LOGITS) for key, value in _FOR_OUR_LOGITS.items()},
    f"{_A}.ref.strategy": ("fsdp2", _LIMITS_LOGITS),
    f"{_A}.ref.fsdp_config.ulysses_sequence_parallel_size": (1, _LIMITS_LOGITS),
    f"{_A}.rollout.logprobs_mode": ("processed_logprobs", "raw log-probs ignore minigrid.prompt.constrained"),
}
_UNFIT_ESTIMATORS = {
    "remax": "a greedy rollout for its baseline",
    "gdpo": "each part of the reward on its own",
    **dict.fromkeys(("optimal_token_baseline", "tir_optimal_token_baseline"), "rollouts that line up token by token"),
}


def problems(tree: Any, settings: Settings) -> Iterator[str]:
    yield from _under_any_trainer(tree, settings)
    yield from asynchrony_problems(tree, settings)
    yield from _token_limits(tree, settings)
    if settings.env.has_pictures:
        yield from _with_pictures(tree)
    if is_ours(tree):
        yield from _fixed(tree, _FIXED_FOR_OUR_TRAINER)
        if settings.prompt.constrained:
            yield from _fixed(tree, _FIXED_FOR_CONSTRAINED_CHOICE)
        yield from _estimator(tree, settings)
        yield from _methods(tree, settings)
        yield from _batch_sizes(tree)
    else:
        yield from _under_verls_trainers(tree, settings)
    splits = settings.context.max_turns or (settings.attempts.count > 1 and settings.attempts.carry == "notebook")
    if splits and (obstacle := obstacle_to_splitting(tree)):
        yield obstacle


def curriculum_problems(settings: Settings, levels: Collection[str]) -> Iterator[str]:
    """`levels` are those of the training tasks, with the data sources of other agent loops."""
    plan = settings.curriculum
    staged = [level for stage in settings.curriculum.stages or () for level in stage]
    for level in sorted({*plan.weights, *staged} - {*levels}):
        yield f"minigrid.curriculum names {level}, which is not in minigrid.levels. Add it there, or leave it out."
    if plan.stages and plan.kind != "stages":
        yield "minigrid.curriculum.stages has no effect without minigrid.curriculum.kind=stages."
    unused = [level for level in levels if level not in staged]
    if plan.stages and unused:
        yield f"{unused[0]} is in no stage. Add it to minigrid.curriculum.stages, or take it out of minigrid.levels."
    if plan.kind == "stages" and plan.stage_steps is None and plan.stage_success is None:
        yield "The first stage would never end. Set minigrid.curriculum.stage_success or stage_steps."
    if plan.first_max_turns and plan.first_max_turns > (settings.episode.train_max_turns or 0):
        yield "minigrid.curriculum.first_max_turns grows to minigrid.episode.train_max_turns. Set that, and higher."


def with_our_engine(libraries: str | Sequence[str] | None, device: str) -> list[str]:
    """The value for `model.external_lib`: our engine for this device, and then the user's own modules."""
    ours = "minigrid_agentloop.training.cpu.engine" if device == "cpu" else "minigrid_agentloop.training.engine"
    theirs = [libraries] if isinstance(libraries, str) else libraries or []
    return list(dict.fromkeys([ours, *theirs]))


def has_critic(tree: Any) -> bool:
    return tree.algorithm.adv_estimator == "gae"


def one_pass_is_enough(tree: Any) -> bool:
    """Whether a step's only update starts from the old policy, and nothing needs its log-probs before that update."""
    correction = tree.algorithm.get("rollout_correction") or {}
    is_corrected = any(correction.get(key) for key in ("rollout_is", "rollout_rs", "bypass_mode"))
    updates = updates_per_step(tree) * tree.actor_rollout_ref.actor.ppo_epochs
    takes_our_logits = all(OmegaConf.select(tree, key) == value for key, value in _FOR_OUR_LOGITS.items())
    return updates == 1 and takes_our_logits and mode_of(tree) == "sync" and not is_corrected and not has_critic(tree)


def compares_within_groups(tree: Any) -> bool:
    return tree.algorithm.adv_estimator not in ("gae", "reinforce_plus_plus")


def averages_each_sequence(actor: Any) -> bool:
    return actor.loss_agg_mode == "seq-mean-token-mean" or actor.policy_loss.loss_mode == "sapo"


def obstacle_to_splitting(tree: Any) -> str | None:
    """Why the loss would be another if an episode were cut into several sequences. Scaled advantages fix the rest."""
    actor = tree.actor_rollout_ref.actor
    estimator = tree.algorithm.adv_estimator
    if not is_ours(tree) and estimator != "grpo":
        cause = f"verl's trainer would take each sequence for an episode under adv_estimator={estimator}"
    elif not is_ours(tree) and averages_each_sequence(actor):
        cause = "verl's trainer would weigh an episode by its sequences under a mean for each sequence"
    elif actor.policy_loss.loss_mode in ("gspo", "geo_mean"):
        cause = f"loss_mode={actor.policy_loss.loss_mode} takes its ratio over a sequence"
    elif actor.loss_agg_mode == "seq-mean-token-mean" and (actor.use_kl_loss or actor.entropy_coeff):
        cause = "under seq-mean-token-mean, a KL or entropy term counts once for each sequence"
    else:
        return None
    length = "minigrid.context.max_tokens" if is_ours(tree) else "data.max_response_length"
    return (
        f"An episode must be one sequence here, since {cause}. Set minigrid.context.max_turns=null and a "
        f"{length} that holds a whole episode, or choose another {'loss' if is_ours(tree) else 'trainer'}."
    )


def _fixed(tree: Any, values: dict[str, Any]) -> Iterator[str]:
    for key, (value, reason) in values.items():
        if OmegaConf.select(tree, key) != value:
            yield f"{key} must stay {'null' if value is None else value}: {reason}."


def _under_any_trainer(tree: Any, settings: Settings) -> Iterator[str]:
    model = tree.actor_rollout_ref.model
    rollout = tree.actor_rollout_ref.rollout
    yield from _fixed(tree, _ALWAYS_FIXED)
    if tree.actor_rollout_ref.actor.strategy.startswith("fsdp"):
        if model.lora.rank:
            yield f"{_A}.model.lora.rank must stay 0: FSDP would train all weights; use {_A}.model.lora_rank."
        if model.lora_adapter_path and not model.lora_rank:
            yield f"verl ignores lora_adapter_path while {_A}.model.lora_rank is 0. Set it to the adapter's rank."
    if not rollout.temperature > 0:
        yield f"{_A}.rollout.temperature must be above 0, or a group's episodes are all the same. Try 1.0."
    if rollout.n < 2 and compares_within_groups(tree):
        yield f"{tree.algorithm.adv_estimator} compares the episodes of a group, so {_A}.rollout.n must be 2 or more."
    if settings.memory.blank:
        yield "minigrid.memory.blank is for eval. To train without a notebook, use memory=none."
    if settings.prompt.action_pattern and settings.episode.on_unreadable == "forward":
        yield "minigrid.episode.on_unreadable=forward is for MiniGrid's actions. With an action_pattern, use tell."


def _with_pictures(tree: Any) -> Iterator[str]:
    model = tree.actor_rollout_ref.model
    if has_critic(tree):
        yield "The critic of algorithm.adv_estimator=gae reads no pictures. Choose another estimator, or another view."
    if tree.data.get("mm_processor_kwargs"):
        yield "data.mm_processor_kwargs would change a picture's tokens. Set its size with minigrid.env.tile_size."
    sends_adapter = model.lora_rank and not model.lora.get("merge") and tree.actor_rollout_ref.rollout.name == "vllm"
    if sends_adapter and "visual" not in str(model.exclude_modules):
        yield f"vLLM would ignore an adapter on the vision tower. Set \"{_A}.model.exclude_modules='{VISION_TOWER}'\"."


def _under_verls_trainers(tree: Any, settings: Settings) -> Iterator[str]:
    defaults = Settings().values(Role.OUR_TRAINER)
    ours = OUR_MODES.get(mode_of(tree), "minigrid")
    for key, value in settings.values(Role.OUR_TRAINER).items():
        if value != defaults.get(key):
            yield (
                f"minigrid.{key} needs the minigrid trainer. Leave it out, or train with `minigrid-agentloop train`, "
                f"which sets trainer.v1.trainer_mode={ours}."
            )
    if tree.reward.reward_model.enable and not tree.reward.reward_model.enable_resource_pool:
        yield "A colocated reward model would replace the rewards. Set reward.reward_model.enable_resource_pool."


def _estimator(tree: Any, settings: Settings) -> Iterator[str]:
    estimator = tree.algorithm.adv_estimator
    if estimator in _UNFIT_ESTIMATORS:
        yield f"algorithm.adv_estimator={estimator} needs {_UNFIT_ESTIMATORS[estimator]}. Choose another, such as rloo."
    if tree.critic.enable not in (None, has_critic(tree)):
        yield "critic.enable must stay null: there is a critic just when algorithm.adv_estimator is gae."
    if not has_critic(tree):
        if tree.trainer.critic_warmup > 1:
            yield "Without a critic, the steps of trainer.critic_warmup would train nothing. Set it to 0."
        return
    of_groups = {"credit.step_weight": settings.credit.step_weight, "max_refills": settings.max_refills}
    for key, value in of_groups.items():
        if value:
            yield f"minigrid.{key} compares the episodes of a group, and gae has a critic for that. Set it to 0."
    if settings.memory.train_last_rewrite:
        yield "Under gae no reward reaches the last rewrite. Set minigrid.memory.train_last_rewrite=false."


def _methods(tree: Any, settings: Settings) -> Iterator[str]:
    credit = settings.credit
    if has_critic(tree) and (credit.function or settings.imitation.active):
        yield "Under gae the critic gives all credit. Choose grpo for minigrid.credit.function and minigrid.imitation."
    elif credit.function:
        takes = Hook("credit.function", credit.function, settings=None, estimator=None).takes
        if credit.step_weight and "settings" not in takes:
            yield "minigrid.credit.function takes GiGPO's place. Set minigrid.credit.step_weight=0."
        if tree.algorithm.adv_estimator != "grpo" and "estimator" not in takes:
            yield "minigrid.credit.function takes the estimator's place. Leave algorithm.adv_estimator at grpo."
    if settings.imitation.active and OmegaConf.select(tree, "algorithm.rollout_correction.bypass_mode"):
        yield "What is imitated has no sampler's log-probs. Set algorithm.rollout_correction.bypass_mode=false."
    if settings.max_refills and not has_critic(tree) and (credit.function or not compares_within_groups(tree)):
        method = "minigrid.credit.function" if credit.function else tree.algorithm.adv_estimator
        yield f"minigrid.max_refills replaces groups of equal rewards, from which {method} can learn. Set it to 0."


def _batch_sizes(tree: Any) -> Iterator[str]:
    batch = tree.data.train_batch_size
    rollout = tree.actor_rollout_ref.rollout
    gpus = tree.trainer.n_gpus_per_node * tree.trainer.nnodes
    group = rollout.n
    parallel = rollout.tensor_model_parallel_size
    roles = [f"{_A}.actor"]
    if has_critic(tree):
        roles.append("critic")
    for role in roles:
        mini = OmegaConf.select(tree, f"{role}.ppo_mini_batch_size")
        if batch % mini:
            yield (
                f"{role}.ppo_mini_batch_size={mini} does not divide data.train_batch_size={batch}. "
                f"The nearest that does is {_nearest_divisor(batch, mini)}."
            )
            break
        if mini * group % gpus:
            fitting = [size for size in range(2, group + gpus + 1) if mini * size % gpus == 0]
            yield (
                f"A mini-batch of {mini} groups of {group} does not divide among {gpus} GPUs. "
                f"The nearest {_A}.rollout.n that does is {min(fitting, key=lambda size: abs(size - group))}."
            )
            break
    if mode_of(tree) == "separate_async":
        gpus = rollout.n_gpus_per_node * rollout.nnodes
    if gpus % parallel or (parallel > 1 and rollout.name == "cpu"):
        nearest = _nearest_divisor(gpus, parallel) if gpus % parallel else 1
        yield f"{_A}.rollout.tensor_model_parallel_size={parallel} does not suit these {gpus} devices. Use {nearest}."


def _token_limits(tree: Any, settings: Settings) -> Iterator[str]:
    longest = settings.context.max_tokens
    keys = []
    if tree.actor_rollout_ref.actor.use_dynamic_bsz:
        keys += ["actor.ppo_max_token_len_per_gpu", "rollout.log_prob_max_token_len_per_gpu"]
        keys += ["ref.log_prob_max_token_len_per_gpu"]
    for key in [*keys, "rollout.max_model_len"]:
        limit = OmegaConf.select(tree, f"{_A}.{key}")
        if limit is not None and limit < longest:
            yield (
                f"{_A}.{key}={limit} cannot hold a sequence of minigrid.context.max_tokens={longest}. "
                f"Set it to {longest} or more."
            )
            return  # the later ones follow the first by default


def _nearest_divisor(number: int, wanted: int) -> int:
    return min((size for size in range(1, number + 1) if number % size == 0), key=lambda size: abs(size - wanted))
