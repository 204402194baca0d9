import asyncio
from argparse import Namespace
from functools import partial

from minigrid_agentloop.cli.report import leave_report
from minigrid_agentloop.client.bundled import server_url
from minigrid_agentloop.errors import ConfigError, RunError
from minigrid_agentloop.evaluation.players import load_for_play, open_policy
from minigrid_agentloop.evaluation.run import describe_evaluation, evaluate_player
from minigrid_agentloop.evaluation.setup import choose_player
from minigrid_agentloop.evaluation.summary import format_gain, format_table
from minigrid_agentloop.launcher.console import say, show_config, warn
from minigrid_agentloop.policies.bot import LOST
from minigrid_agentloop.storage.run_folder import own_folder


def run(options: Namespace) -> None:
    config, settings = load_for_play(options.overrides, warn if options.cfg else say)
    if options.cfg:
        show_config({"minigrid": settings.model_dump(mode="json")})
        return
    player = choose_player(settings, config)
    name = player.name
    if settings.memory.blank or settings.env.blank_pictures:
        name += "-blank"
    if settings.eval.split == "test":
        name += "-test"
    if settings.missions.play == "seen":
        name += "-seen"
    is_random = settings.eval.policy == "random" or (settings.eval.temperature and settings.eval.policy != "bot")
    if settings.eval.samples > 1 and not is_random:
        raise ConfigError("The samples of a task would all be the same. For a model, add minigrid.eval.temperature=1.")
    out_dir = own_folder(settings, name, partial(describe_evaluation, settings, player))
    wanted = {out_dir: settings}
    if settings.eval.compare_memory:
        if settings.memory.blank or (settings.memory.mode == "none" and settings.attempts.count == 1):
            raise ConfigError("There is no memory to compare. Use a notebook, or minigrid.attempts.count above 1.")
        wanted[out_dir / "blank"] = settings.with_values({"memory.blank": True})
    done = []
    with server_url(settings.env) as url:
        for folder, each in wanted.items():
            opened = open_policy(player, each, say)
            scores, summary = asyncio.run(evaluate_player(url(), each, player, opened, folder, say))
            say(format_table(summary))
            done.append((scores, summary))
    if settings.eval.compare_memory:
        say(format_gain(*(scores for scores, _ in done)))
    leave_report(*wanted)
    for _, summary in done:
        errors = summary["overall"]["errors"]
        if errors and summary["first_error"] == LOST:
            raise RunError(f"The bot lost its way on {errors} layouts, and always will. They count as errors.")
        if errors:
            raise RunError(
                f"{errors} episodes failed; the same command plays them again. The first: {summary['first_error']}"
            )
