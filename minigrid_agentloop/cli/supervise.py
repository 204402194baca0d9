"""`train` for shell launchers, which write the `main_ppo` command out so that it can be read and copied."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from minigrid_agentloop.cli.arguments import MAIN_PPO_MODULE
from minigrid_agentloop.cli.train import start
from minigrid_agentloop.config.compose import CONFIG_DIR, CONFIG_NAME
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.launcher.resolve import resolve


def run(options: Namespace) -> None:
    if MAIN_PPO_MODULE not in options.words:
        raise ConfigError(f"Give a command of the form: python -m {MAIN_PPO_MODULE} KEY=VALUE...")
    end = options.words.index(MAIN_PPO_MODULE) + 1
    parser = ArgumentParser(prog=MAIN_PPO_MODULE, allow_abbrev=False)
    parser.add_argument("--config-dir", type=Path, default=CONFIG_DIR)
    parser.add_argument("--config-name", default=CONFIG_NAME)
    parser.add_argument("--dry-run", action="store_true", default=options.dry_run)
    parser.add_argument("--rehearse", action="store_true", default=options.rehearse)
    parser.add_argument("--cfg", choices=["job"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    given = parser.parse_intermixed_args(options.words[end:])
    program = [*options.words[:end], f"--config-dir={given.config_dir.resolve()}", f"--config-name={given.config_name}"]
    config = resolve(given.overrides, given.config_dir, given.config_name, given.rehearse)
    start(config, program, given.dry_run, given.cfg)
