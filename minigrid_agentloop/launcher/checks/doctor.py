"""Checks, in seconds, of what would otherwise fail after minutes or not be noticed at all."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

from minigrid_agentloop.client import probe
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.compose import MODEL, TINY, Config
from minigrid_agentloop.config.settings import MemorySettings, Settings
from minigrid_agentloop.data.notebooks import Notebooks
from minigrid_agentloop.data.splits import tasks
from minigrid_agentloop.episode.context import Context, PromptTooLong
from minigrid_agentloop.episode.play import Rules, play
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.types import Episode, Reply, Task
from minigrid_agentloop.errors import ConfigError, MinigridError
from minigrid_agentloop.launcher.checks import machine
from minigrid_agentloop.launcher.checks.cluster import check_cluster
from minigrid_agentloop.launcher.checks.consistency import check_consistency
from minigrid_agentloop.launcher.checks.imitation import check_imitation
from minigrid_agentloop.launcher.checks.model_files import (
    ModelFacts,
    check_vllm_runs_on_a_cpu,
    inspect_model,
    is_shrunk,
    model_name,
)
from minigrid_agentloop.launcher.ray import check_ray, is_local
from minigrid_agentloop.launcher.tasks import check_own_task_files
from minigrid_agentloop.launcher.tracking import check_wandb_login, uses_wandb
from minigrid_agentloop.models.memory_fit import workload_to_check
from minigrid_agentloop.policies.random import RandomPolicy
from minigrid_agentloop.rl.rollout_state import open_notebooks

Report = Callable[[str, str], None]
_SAMPLES_PER_LEVEL = 8
_SAMPLES_FOR_TINY = 192  # over all levels; it learns its words and the reply format from them
_SAMPLE_TURNS = 12
_MOST_SESSIONS_PROBED = 64


@dataclass(frozen=True)
class Findings:
    model: ModelFacts
    samples: list[Episode]  # of random play on training seeds


def examine(config: Config, url: Callable[[], str], report: Report) -> Findings:
    """Run the checks, quickest first, and stop at the first that fails. `check_packages` comes before them."""
    settings = config.settings
    tiny = config.get(MODEL) == TINY and not is_shrunk(config)
    report("batches", check_consistency(config))
    report("ray", check_ray(config))
    for finding in check_own_task_files(config):
        report("tasks", finding)
    if is_local(config):
        report("gpus", machine.check_gpus(config))
        if uses_wandb(config):
            report("wandb", check_wandb_login())
    rules = Rules.from_settings(settings)
    report("reward", _check_reward(settings))
    per_level = _SAMPLES_PER_LEVEL
    if tiny:
        per_level = max(per_level, _SAMPLES_FOR_TINY // len(settings.levels))
    at_once = config.get("data.train_batch_size") * config.get("actor_rollout_ref.rollout.n")
    samples = asyncio.run(_examine_server(url(), settings, rules, per_level, at_once, report))

    if tiny:
        from minigrid_agentloop.models.tiny_tokenizer import make_tokenizer  # imports torch

        model = ModelFacts(make_tokenizer(samples, settings))
    else:
        model = inspect_model(config, config.get(MODEL))
        if config.rehearsing:
            check_vllm_runs_on_a_cpu(model.architecture)
    prompt_format = PromptFormat(settings, model.tokenizer)
    report("model", f"{model_name(config)}; its chat template can be joined turn by turn")
    if prompt_format.settings.thinking:
        report("thinking", f"a reply may take {prompt_format.settings.reply_budget} tokens")
    if prompt_format.tools:
        report("tools", f"{len(prompt_format.tools)}; a call that the template writes is read back")
    report("tokens", _check_budgets(prompt_format, model, samples, settings.memory))
    if settings.memory.mode != "none":
        report("memory", _check_notebooks(open_notebooks(config.tree, settings, model.tokenizer)))
    report("disk", machine.check_disk(config, model.weight_bytes, config.get("actor_rollout_ref.model.lora_rank")))
    with_room = config.with_values({"minigrid.prompt.max_reply_tokens": prompt_format.settings.reply_budget})
    workload = workload_to_check(with_room, model.shape)
    if not is_local(config):
        report("cluster", check_cluster(config, workload))
    elif workload:
        report("fit", machine.check_memory(workload))
    return Findings(model, samples)


def _check_reward(settings: Settings) -> str:
    weights = settings.reward.weights
    formula = " + ".join(f"{weight:g} x {name}" for name, weight in weights.items() if weight)
    if weights["success"] <= abs(weights["format"]) + abs(weights["wasted"]) + max(0, -weights["level"]):
        return f"warning: {formula} can rank a failure above a success"
    return formula


async def _examine_server(
    url: str, settings: Settings, rules: Rules, per_level: int, at_once: int, report: Report
) -> list[Episode]:
    async with EnvServer(url, settings.env) as server:
        dialect = await server.wake(on_wait=lambda cause: report("server", f"waiting for {server.address}: {cause}"))
        name = server.address if settings.env.url else "bundled"
        report("server", f"{name}; actions in `{dialect.action_field}`, text in `{'`, `'.join(dialect.text_fields)}`")
        if settings.env.url:
            report("capacity", await _check_capacity(server, min(at_once, _MOST_SESSIONS_PROBED)))
        report("level", await probe.check_levels(server, settings.all_levels))
        await probe.check_variants(server, settings.attempts)
        report("seed", await probe.check_seeds(server, settings.levels[0], settings.prompt.example_commands))
        if settings.imitation.active:
            report("imitation", await check_imitation(server, settings))

        short = rules.with_limits(train_max_turns=_SAMPLE_TURNS)
        at_most = asyncio.Semaphore(16)

        async def sample(task: Task) -> Episode:
            async with at_most:
                with server.environment() as env:
                    return await play(task, env, RandomPolicy(rules.prompt_format, settings.seed), short)

        wanted = [task for level in settings.all_levels for task in tasks(level, "train", per_level)]
        played = await asyncio.gather(*map(sample, wanted))
    failed = [episode for episode in played if episode.error]
    if len(failed) > len(played) / 4:
        raise MinigridError(f"{len(failed)} of {len(played)} trial episodes failed, such as: {failed[0].error}")
    return [episode for episode in played if not episode.error]


async def _check_capacity(server: EnvServer, wanted: int) -> str:
    granted = await probe.count_sessions(server, wanted)
    if granted < wanted:
        return f"warning: {granted} free sessions for {wanted} or more episodes at once, so they will queue"
    return f"{granted} sessions or more"


def _check_notebooks(notebooks: Notebooks) -> str:
    texts = notebooks.read()
    if notebooks.flawed:
        return f"warning: {notebooks.flawed[0]} is over minigrid.memory's limits, and is cut at a line's end"
    return f"{len(texts)} notebooks, {sum(map(bool, texts.values()))} of them with text"


def _tokens_needed(prompt_format: PromptFormat, attempt: Episode, message: str, reply_budget: int) -> int:
    context = Context(prompt_format)
    context.begin(attempt)
    try:
        return len(context.show(message, reply_budget, attempt.turns[0].picture).token_ids) + reply_budget
    except PromptTooLong as error:
        return error.needed


def _check_budgets(
    prompt_format: PromptFormat, model: ModelFacts, samples: list[Episode], memory: MemorySettings
) -> str:
    limit = prompt_format.context.max_tokens
    budget = prompt_format.settings.reply_budget
    if model.max_positions and limit > model.max_positions:
        raise ConfigError(f"The model has {model.max_positions} positions. Set minigrid.context.max_tokens to that.")
    codec = prompt_format.require_codec()
    longest_reply = max(len(codec.reply_ids(turn.reply)) for episode in samples for turn in episode.turns)
    if longest_reply > budget:
        raise ConfigError(
            f"A plain reply takes {longest_reply} tokens, and minigrid.prompt.max_reply_tokens allows {budget}. "
            f"Set it to {longest_reply} or more."
        )
    notice = prompt_format.invalid_action_notice(Reply(""), fallback=None)
    needed = 0
    for attempt in chain.from_iterable(episode.attempts for episode in samples):
        text = max((turn.observation for turn in attempt.turns), key=len)
        messages = {f"{notice}\n{text}": budget}
        if attempt.rewrite:
            messages[attempt.rewrite.request] = memory.max_tokens + prompt_format.settings.thinking_budget
        for message, reply_budget in messages.items():
            full_notebook = 0 if attempt.notebook is None else memory.max_tokens
            needed = max(needed, _tokens_needed(prompt_format, attempt, message, reply_budget) + full_notebook)
    if needed > limit:
        raise ConfigError(str(PromptTooLong(needed, limit)))
    warning = "warning: " if needed > 0.8 * limit else ""
    return f"{warning}the longest turn seen needs {needed} of a sequence's {limit}"
