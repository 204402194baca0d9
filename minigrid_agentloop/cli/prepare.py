import asyncio
from argparse import Namespace

from minigrid_agentloop.client.bundled import server_url
from minigrid_agentloop.config.compose import MODEL, TINY
from minigrid_agentloop.data.task_files import SPLITS, task_file
from minigrid_agentloop.launcher.checks.doctor import examine
from minigrid_agentloop.launcher.checks.machine import check_packages
from minigrid_agentloop.launcher.console import say
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.launcher.tasks import provide_tasks
from minigrid_agentloop.launcher.train import provide_model
from minigrid_agentloop.storage.run_folder import TINY_FOLDER, check_same_tasks

# The sizes of the batches are up to whichever script trains on these tasks.
_ANY_BATCH = {"data.train_batch_size": 1, "actor_rollout_ref.actor.ppo_mini_batch_size": 1}


def run(options: Namespace) -> None:
    config = resolve(options.overrides)
    settings = config.settings
    out_dir = config.out_dir
    check_same_tasks(out_dir, settings)
    with server_url(settings.env) as url:
        _, overlaps = asyncio.run(provide_tasks(config, url()))
        if options.tiny_model and config.get(MODEL) == TINY and not (out_dir / TINY_FOLDER).exists():
            check_packages(config)
            findings = examine(config.with_values(_ANY_BATCH), url, report=lambda *_: None)
            say(provide_model(config, findings, resuming=False))
    for warning in overlaps:
        say(warning)
    for level in settings.all_levels:
        for split in SPLITS:
            if level in settings.levels_for(split):
                say(str(task_file(out_dir, level, split)))
