import asyncio
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from minigrid_agentloop.client import probe
from minigrid_agentloop.client.bundled import server_url
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.compose import Config
from minigrid_agentloop.config.hooks import absolute, hook_paths
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.chats import CHATS, write_chats
from minigrid_agentloop.data.collect import best_in_log, collect, training_tasks
from minigrid_agentloop.data.demos import DROPPED, DemoFilter, DemoSet
from minigrid_agentloop.data.logs import read_log
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.errors import ConfigError, RunError, one_line
from minigrid_agentloop.evaluation.players import load_for_play, names_a_policy, open_policy
from minigrid_agentloop.evaluation.run import check_bot, describe_play
from minigrid_agentloop.evaluation.setup import choose_player
from minigrid_agentloop.launcher.console import say, show_config, warn
from minigrid_agentloop.storage.inheritance import check_same_observation, settings_from
from minigrid_agentloop.storage.run_folder import (
    check_same_run,
    claim,
    describe_settings,
    find_log,
    own_folder,
    read_run,
)


def run(options: Namespace) -> None:
    config, settings = load_for_play(options.overrides, warn if options.cfg else say, "train")
    if options.cfg:
        show_config({"minigrid": settings.model_dump(mode="json")})
        return
    make = _from_log if settings.demos.source else _from_play
    out_dir, counts = make(config, settings)
    for level, each in counts.items():
        dropped = ", ".join(f"{count} {why}" for why, count in each["dropped"].items()) or "none"
        say(f"{one_line(level, 40)}: kept {each['kept']}; dropped {dropped}")
    if not any(each["kept"] for each in counts.values()):
        raise RunError(f"No episode was kept. {out_dir / DROPPED} says why; minigrid.demos has the filters.")
    if settings.demos.chat:
        say(f"For other trainers: {out_dir / CHATS}")
    say(f"To fine-tune on them: minigrid-agentloop sft minigrid.sft.demos={out_dir}")


def _from_log(config: Config, settings: Settings) -> tuple[Path, dict[str, Any]]:
    log = find_log(str(settings.demos.source), "minigrid.demos.source")
    levels = settings.levels if config.was_given("minigrid.levels") else None
    stored = read_run(log.parent)
    if stored:
        settings = settings_from(config, stored, say)
        check_same_observation(stored, settings)
    best = best_in_log(log, levels, _filter(settings))
    settings = settings.with_values({"levels": sorted({task.level for task in best})})
    settings = _with_absolute_hooks(settings)
    out_dir = own_folder(settings, log.parent.name, partial(describe_settings, "demos", settings))
    with claim(out_dir, describe_settings("demos", settings, out_dir)):
        demos = DemoSet(out_dir, _filter(settings))
        for place, (_, episode) in enumerate(read_log(log)):
            if best.get(episode.task) == place and demos.missing([episode.task]):
                demos.offer([episode])
        write_chats(out_dir, settings)
        return out_dir, demos.write_counts()


def _with_absolute_hooks(settings: Settings) -> Settings:
    """`sft` takes the prompt's hooks from this folder, and may run in another directory."""
    hooks = hook_paths(settings)
    return settings.with_values({key: absolute(hooks[key]) for key in hooks if key.startswith("prompt.")})


def _filter(settings: Settings) -> DemoFilter:
    return DemoFilter(settings, PromptFormat(settings))


def _from_play(config: Config, settings: Settings) -> tuple[Path, dict[str, Any]]:
    if not names_a_policy(config, settings):
        settings = settings.with_values({"eval.policy": "bot"})
    _check_options(settings)
    settings = _with_absolute_hooks(settings)
    key = "train_max_turns" if settings.episode.train_max_turns else "max_turns"
    cap = getattr(settings.episode, key)
    if cap:
        say(f"Warning: minigrid.episode.{key}={cap} cuts longer demonstrations off. Set it to null to keep them.")
    player = choose_player(settings, config)
    describe = partial(describe_play, "demos", settings, player)
    out_dir = own_folder(settings, player.name, describe)
    described = describe(out_dir)
    check_same_run(out_dir, described)

    async def fill(url: str) -> dict[str, Any]:
        async with EnvServer(url, settings.env) as server:
            await server.wake(on_wait=lambda cause: say(f"Waiting for {server.address}: {cause}"))
            await probe.check_levels(server, settings.levels)
            await probe.check_seeds(server, settings.levels[0], settings.prompt.example_commands)
            await check_bot(server, settings)
            tasks = await training_tasks(server, settings, out_dir)
            with claim(out_dir, described):
                demos = DemoSet(out_dir, _filter(settings))
                say(f"{player.name}: {len(demos.missing(tasks))} of {len(tasks)} seeds to play, into {out_dir}")
                if demos.missing(tasks):
                    async with open_policy(player, settings, say) as (policy, rules):
                        await collect(demos, tasks, server, policy, rules, settings)
                await asyncio.to_thread(write_chats, out_dir, settings)  # it may run an event loop of its own
                return demos.write_counts()

    with server_url(settings.env) as url:
        return out_dir, asyncio.run(fill(url()))


def _check_options(settings: Settings) -> None:
    demos = settings.demos
    policy = settings.eval.policy
    if settings.memory.mode != "none" or settings.attempts.count > 1:
        raise ConfigError("Demonstrations are single attempts. Add memory=none minigrid.attempts.count=1.")
    unknown = sorted(demos.episodes_of.keys() - set(settings.levels))
    if unknown:
        raise ConfigError(
            f"minigrid.demos.episodes_of names {unknown[0]}. The levels are {', '.join(settings.levels)}."
        )
    if demos.noise and policy != "bot":
        raise ConfigError("minigrid.demos.noise needs the bot, which corrects the random moves. Unset one of them.")
    randomness = {"random": 1, "bot": demos.noise}.get(policy, settings.eval.temperature)
    if demos.best_of > 1 and not randomness:
        raise ConfigError(
            "The tries of minigrid.demos.best_of would all be the same. For a model, add minigrid.eval.temperature=1."
        )
