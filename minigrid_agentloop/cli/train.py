from argparse import Namespace
from collections.abc import Sequence

from minigrid_agentloop.cli.report import leave_report
from minigrid_agentloop.config.compose import Config
from minigrid_agentloop.launcher.console import report, say, show_config, warn
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.launcher.train import MAIN_PPO, command_line, train

# The command always shows the method, as a verl script does.
_SHOWN = (
    "algorithm.adv_estimator",
    "actor_rollout_ref.actor.strategy",
    "actor_rollout_ref.actor.fsdp_config.param_offload",
    "actor_rollout_ref.actor.fsdp_config.optimizer_offload",
    "actor_rollout_ref.model.lora_rank",
    "actor_rollout_ref.model.lora_alpha",
    "actor_rollout_ref.model.target_modules",
    "actor_rollout_ref.rollout.name",
)


def run(options: Namespace) -> None:
    start(resolve(options.overrides, rehearsing=options.rehearse), MAIN_PPO, options.dry_run, options.cfg)


def start(config: Config, program: Sequence[str], dry_run: bool, cfg: str | None) -> None:
    if cfg:
        show_config(config.resolved())
        return
    config = config.spelling_out(_SHOWN)
    if dry_run:
        say(command_line(config, program))
        warn(
            "# To run it, give your own command again without --dry-run. That first makes the tasks and the model "
            "that it names, and keeps Ray from calling out."
        )
        return
    has_trained = train(config, program, report)
    say(f"Everything is in {config.out_dir}")
    if has_trained or not (config.out_dir / "report.html").exists():
        leave_report(config.out_dir)
