"""What `eval`, `play` and `demos` share: the settings of a run's folder, and loading the chosen policy."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from minigrid_agentloop.config.address import parse_address, read_token
from minigrid_agentloop.config.compose import TINY, Config, load_config
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.levels import level_names, notes_on_shared_names
from minigrid_agentloop.episode.actions import MOVES
from minigrid_agentloop.episode.play import Rules
from minigrid_agentloop.episode.prompts import unfilled_placeholders
from minigrid_agentloop.episode.types import Policy
from minigrid_agentloop.errors import ConfigError, one_line
from minigrid_agentloop.evaluation.setup import Player, run_of
from minigrid_agentloop.files import is_installed, require
from minigrid_agentloop.models.devices import query_gpus
from minigrid_agentloop.packages import import_model_libraries
from minigrid_agentloop.policies.bot import BotPolicy
from minigrid_agentloop.policies.end_tokens import listed_end_ids
from minigrid_agentloop.policies.random import RandomPolicy
from minigrid_agentloop.policies.vllm_process import prepare_environment
from minigrid_agentloop.storage.inheritance import settings_from
from minigrid_agentloop.storage.resuming import changed_defaults, report_taken
from minigrid_agentloop.storage.run_folder import holds_results, read_run
from minigrid_agentloop.storage.trained import read_note


def load_for_play(overrides: Sequence[str], say: Callable[[str], None], split: str = "val") -> tuple[Config, Settings]:
    """No recipe applies unless one is asked for: recipes shorten episodes to suit their hardware."""
    asked = any(override.startswith("recipe=") for override in overrides)
    config = load_config(overrides if asked else ["~recipe", *overrides])
    for warning in unfilled_placeholders(config.settings):
        say(warning)
    found = run_of(config.settings)
    stored = found[1] if found else read_note(config.settings.eval.adapter or config.settings.eval.model)
    settings = settings_from(config, stored, say) if stored else config.settings
    if found and not config.was_given("minigrid.levels") and not settings.val_levels:
        settings = settings.with_values({"val_levels": found[1]["minigrid"]["val_levels"]})
    if config.was_typed("minigrid.levels") and not config.was_typed("minigrid.val_levels"):
        settings = settings.with_values({"val_levels": None})
    _api_key(settings)  # before anything is stored, in case the key itself was given as the name
    if settings.eval.base_url:
        parse_address(settings.eval.base_url, key="minigrid.eval.base_url")
    if settings.eval.policy == "auto":
        settings = settings.with_values({"eval.policy": _engine(stored)})
    if settings.eval.policy == "openai" and (stored or config.was_given("minigrid.prompt.thinking")):
        # A served model's template may think unless it is told not to. The policy fills these in.
        arguments: dict[str, Any] = {"chat_template_kwargs": {}} | settings.eval.request_args
        settings = settings.with_values({"eval.request_args": arguments})
    settings = settings.with_values({"levels": level_names(settings, split), "val_levels": None})
    settings = _as_begun(config, settings, "demos" if split == "train" else "eval", say)
    for note in notes_on_shared_names(settings.levels):
        say(note)
    return config, settings


def _as_begun(config: Config, settings: Settings, command: str, say: Callable[[str], None]) -> Settings:
    """Going on in a folder that the user names keeps the defaults that it began with."""
    folder = Path(settings.out_dir).expanduser() if settings.out_dir else None
    stored = read_run(folder) if folder and holds_results(folder) else None
    if not stored or stored["command"] != command:
        return settings
    values = changed_defaults(stored, config, settings)
    taken = report_taken(values, folder)
    if taken:
        say(taken)
    return settings.with_values({key.removeprefix("minigrid."): old for key, (old, _) in values.items()})


def _engine(stored: dict[str, Any] | None) -> str:
    """The tiny model is validated in fp32 by the transformers sampler, and is done before vLLM would have started."""
    stored = stored or {}
    is_tiny = TINY in (stored.get("origin"), stored.get("actor_rollout_ref", {}).get("model", {}).get("path"))
    return "vllm" if not is_tiny and is_installed("vllm") and query_gpus() else "hf"


def names_a_policy(config: Config, settings: Settings) -> bool:
    return config.was_given("minigrid.eval.policy") or bool(settings.eval.model or settings.eval.adapter)


@asynccontextmanager
async def open_policy(
    player: Player, settings: Settings, say: Callable[[str], None]
) -> AsyncIterator[tuple[Policy, Rules]]:
    options = settings.eval
    rules = Rules.from_settings(settings)
    if options.policy == "bot":
        yield BotPolicy(rules.prompt_format), rules
    elif options.policy == "random":
        yield RandomPolicy(rules.prompt_format, settings.seed, MOVES), rules
    elif options.policy == "openai":
        from minigrid_agentloop.policies.openai import OpenAiPolicy, reply_limit  # the openai package is slow to import

        with_room = settings.with_values({"prompt.max_reply_tokens": reply_limit(settings)})
        async with OpenAiPolicy(str(player.model), _api_key(settings), settings, say) as policy:
            yield policy, Rules.from_settings(with_room)
    else:
        async with _open_model(player, settings, say) as opened:
            yield opened


def teacher_settings(settings: Settings) -> Settings:
    """For the imitation method `teacher`, which is whoever `minigrid.eval` names, or else the bot."""
    options = settings.eval
    policy: str = options.policy
    if policy == "auto":
        policy = "hf" if options.model or options.adapter else "bot"
    if policy == "vllm":
        raise ConfigError("A teacher gets no GPU. Serve it with `vllm serve`, and set minigrid.eval.policy=openai.")
    constrained = settings.prompt.constrained and policy != "openai"
    return settings.with_values({"eval.policy": policy, "prompt.constrained": constrained})


def _api_key(settings: Settings) -> str | None:
    return read_token(settings.eval.api_key_env, "minigrid.eval.api_key_env", required=False)


@asynccontextmanager
async def _open_model(
    player: Player, settings: Settings, say: Callable[[str], None]
) -> AsyncIterator[tuple[Policy, Rules]]:
    uses_vllm = settings.eval.policy == "vllm"
    trusted = settings.eval.trust_remote_code
    require(*("vllm", "gpu") if uses_vllm else ("peft", "hf"))
    import_model_libraries("gpu" if uses_vllm else "hf", needs_torchvision=uses_vllm or settings.env.has_pictures)
    from transformers.utils import logging

    from minigrid_agentloop.models.shards import unpack_checkpoint
    from minigrid_agentloop.sampler.loading import load_tokenizer

    logging.disable_progress_bar()
    source = player.tokenizer or player.trained_with.get("tokenizer_path") or str(player.model)
    template = player.chat_template or player.trained_with.get("custom_chat_template")
    try:
        tokenizer = await asyncio.to_thread(load_tokenizer, source, settings.env.has_pictures, trusted, template)
    except Exception as error:  # the hub's and the loaders' errors share no base
        raise ConfigError(f"Cannot load the model {source}: {one_line(error)}") from None
    rules = Rules.from_settings(settings, tokenizer, listed_end_ids(str(player.model)))
    with tempfile.TemporaryDirectory(prefix="minigrid-") as scratch:
        model = str(player.model)
        adapter = player.adapter
        if player.checkpoint:
            model, adapter = unpack_checkpoint(player.checkpoint, model, Path(scratch), trusted)
            tokenizer.save_pretrained(scratch)
        if uses_vllm and prepare_environment(has_gpu=bool(query_gpus())):
            say("There is no GPU, so vLLM runs on the CPU, as in a rehearsal.")
        if uses_vllm:
            from minigrid_agentloop.policies.vllm import VllmPolicy

            async with VllmPolicy(model, adapter, rules.prompt_format, settings, Path(scratch, "log")) as policy:
                yield policy, rules
            say(f"vLLM prefilled {policy.prefilled_tokens:,} of {policy.prompt_tokens:,} prompt tokens.")
        else:
            from minigrid_agentloop.policies.hf import HfPolicy

            yield HfPolicy(model, adapter, rules.prompt_format, settings), rules
