import asyncio
from argparse import Namespace

from minigrid_agentloop.client.bundled import server_url
from minigrid_agentloop.client.probe import check_listening
from minigrid_agentloop.launcher.checks.doctor import examine
from minigrid_agentloop.launcher.checks.machine import check_packages, checking_imports
from minigrid_agentloop.launcher.console import report, say
from minigrid_agentloop.launcher.resolve import chosen_config, with_derived_values
from minigrid_agentloop.launcher.smoke import smoke_test
from minigrid_agentloop.storage.run_folder import check_same_run, describe_run


def run(options: Namespace) -> None:
    chosen = chosen_config(options.overrides, rehearsing=options.rehearse)
    config = with_derived_values(chosen)
    check_same_run(config.out_dir, describe_run("train", config))
    if config.settings.env.url:
        asyncio.run(check_listening(config.settings.env.url, config.settings.env))
    report("packages", check_packages(config))
    with server_url(config.settings.env) as url, checking_imports(config):
        examine(config, url, report)
    if options.smoke:
        for name, finding in smoke_test(chosen).items():
            report(name, finding)
    say("Ready to train.")
