"""A training run from start to end: make what it needs, then hand over to verl's `main_ppo`."""

import asyncio
import shlex
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from minigrid_agentloop.client.bundled import server_url
from minigrid_agentloop.config.compose import CONFIG_DIR, CONFIG_NAME, MODEL, TINY, Config
from minigrid_agentloop.data.task_files import SPLITS
from minigrid_agentloop.episode.prompts import load_instructions
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.errors import ConfigError, RunError
from minigrid_agentloop.files import read_jsonl, write_text
from minigrid_agentloop.launcher.branching import SOURCE, begin_branch, check_branch, is_branch
from minigrid_agentloop.launcher.checks.consistency import check_consistency
from minigrid_agentloop.launcher.checks.doctor import Findings, Report, examine
from minigrid_agentloop.launcher.checks.imitation import advice_without_signal
from minigrid_agentloop.launcher.checks.machine import check_packages, checking_imports
from minigrid_agentloop.launcher.checks.model_files import ARCHITECTURE_FROM, ModelFacts, is_shrunk, model_values
from minigrid_agentloop.launcher.console import LOG, Progress, cause_of_failure, say, size_of
from minigrid_agentloop.launcher.forking import PY_EXECUTABLE, quick_python
from minigrid_agentloop.launcher.process import supervise
from minigrid_agentloop.launcher.ray import check_ray, driver_environment, is_local, local_ray_values
from minigrid_agentloop.launcher.tasks import other_sources, provide_tasks
from minigrid_agentloop.launcher.tracking import wandb_run_values
from minigrid_agentloop.models.hub import download_model
from minigrid_agentloop.rl.metrics import final_step
from minigrid_agentloop.storage.checkpoints import last_checkpoint
from minigrid_agentloop.storage.run_folder import (
    METRICS,
    TINY_FOLDER,
    check_same_run,
    claim,
    describe_run,
    note_download,
    read_run,
)
from minigrid_agentloop.storage.trained import join_layouts, read_layouts, write_layouts

MAIN_PPO = [sys.executable, "-m", "verl.trainer.main_ppo", f"--config-dir={CONFIG_DIR}", f"--config-name={CONFIG_NAME}"]
_INSTRUCTIONS = "instructions.txt"


def train(config: Config, program: Sequence[str], report: Report) -> bool:
    """Return whether there was anything to do. If not, the folder is as it was."""
    out_dir = config.out_dir
    settings = config.settings
    steps = config.get("trainer.total_training_steps")
    run = describe_run("train", config)
    check_same_run(out_dir, run)
    check_branch(config, run)
    shown = settings.all_levels + other_sources(config, SPLITS)
    logged = list(read_jsonl(out_dir / METRICS)) if (out_dir / METRICS).exists() else []
    done = _steps_done(config, logged)
    advice = advice_without_signal(settings)
    if done >= final_step(steps, logged, settings):
        limit = "trainer.total_training_steps" if done >= steps else "minigrid.stop_at"
        say(f"This run has finished its {done} steps. Raise {limit} to go on.")
        say(Progress(out_dir, shown, done, settings.log.verbose, say, advice).summary())
        return False
    run |= _rescheduled(config)
    report("packages", check_packages(config))
    with ExitStack() as whole_run:
        python = whole_run.enter_context(quick_python(config))
        with server_url(settings.env) as url, checking_imports(config, python):
            findings = examine(config, url, report)
            whole_run.enter_context(claim(out_dir, run))
            begin_branch(config, run)
            trained_on, overlaps = asyncio.run(provide_tasks(config, url()))
        saved = last_saved_step(config)
        write_layouts(out_dir, join_layouts(read_layouts(out_dir) if saved else {}, trained_on))
        for warning in overlaps:
            say(warning)
        progress = Progress(out_dir, shown, steps, settings.log.verbose, say, advice)
        _copy_instructions(config)
        model = provide_model(config, findings, resuming=saved > 0)
        note_download(out_dir, run)
        for_verl = config.with_values(_launch_values(config, model) | wandb_run_values(config, resuming=saved > 0))
        if python and program[0] == sys.executable:
            for_verl = for_verl.with_values({PY_EXECUTABLE: shlex.quote(python)})
            program = [python, *program[1:]]
        _run_trainer(for_verl, program, progress)
        say("\n".join([progress.summary(), *overlaps]))
        if config.rehearsing:
            _conclude_rehearsal(config)
    return True


def _steps_done(config: Config, logged: list[dict[str, Any]]) -> int:
    """Those that will not be taken again. A run that saves no checkpoints is done once it has logged its last."""
    step = last_saved_step(config)
    stored = read_run(config.out_dir)
    if not step and stored and stored["command"] == "train" and stored["trainer"]["save_freq"] <= 0:
        step = final_step(stored["trainer"]["total_training_steps"], logged, config.settings)
    return step if any(line["step"] == step for line in logged) else step - 1


def _rescheduled(config: Config) -> dict[str, Any]:
    """A run whose schedule was stretched on the way is not pooled with one that was that long from the start."""
    stored = read_run(config.out_dir)
    saved = last_saved_step(config)
    if not stored or not saved:
        return {}
    old = stored["trainer"]["total_training_steps"]
    new = config.get("trainer.total_training_steps")
    if old == new or config.get("actor_rollout_ref.actor.optim.lr_scheduler_type") == "constant":
        return {}
    say(f"From step {saved} on, the learning rate follows a schedule of {new} steps instead of {old}.")
    return {"rescheduled": {saved: old}}


def command_line(config: Config, program: Sequence[str]) -> str:
    """What `train` would run, for `--dry-run`."""
    check_consistency(config)
    check_ray(config)
    model = str(config.out_dir / TINY_FOLDER) if config.get(MODEL) == TINY else config.get(MODEL)
    overrides = config.with_values(_launch_values(config, model)).overrides
    return " \\\n  ".join([shlex.join(program), *map(shlex.quote, overrides)])


def last_saved_step(config: Config) -> int:
    return last_checkpoint(Path(config.get("trainer.default_local_dir")))


def announce_start(config: Config) -> None:
    saved = last_saved_step(config)
    metrics = config.out_dir / METRICS
    logged = max((line["step"] for line in read_jsonl(metrics)), default=0) if metrics.exists() else 0
    if logged > saved:
        say(f"The last whole checkpoint is of step {saved}, so the logs up to step {logged} move to *.abandoned.jsonl.")
    say(f"{f'Resuming from step {saved}' if saved else 'Starting'}. verl's own output: {config.out_dir / LOG}")


def _launch_values(config: Config, model: str) -> dict[str, Any]:
    """What verl is told beyond the run's config: where every node finds the files, and how Ray starts."""
    values = model_values(config, model) | local_ray_values(config)
    if is_branch(config):  # the checkpoint has been copied, and there may be later ones by now
        values |= {SOURCE: None, "trainer.resume_mode": "auto"}
    elif config.get(SOURCE):
        values["trainer.resume_mode"] = "resume_path"
    if config.settings.prompt.instructions_file:
        values["minigrid.prompt.instructions_file"] = str(config.out_dir / _INSTRUCTIONS)
    return values


def _copy_instructions(config: Config) -> None:
    given = config.settings.prompt.instructions_file
    copy = config.out_dir / _INSTRUCTIONS
    if given and Path(given).expanduser().resolve() != copy:
        write_text(copy, load_instructions(config.settings))


def provide_model(config: Config, findings: Findings, resuming: bool) -> str:
    """Download or make the model, and return its path."""
    if config.get(MODEL) != TINY:
        return str(download_model(config.get(MODEL))) if is_local(config) else config.get(MODEL)
    folder = config.out_dir / TINY_FOLDER
    if not resuming:
        make_tiny_model(config, findings.model, findings.samples)
    elif not folder.is_dir():
        raise ConfigError(f"The checkpoints belong to {folder}, which is gone. Use a new minigrid.out_dir.")
    return str(folder)


def make_tiny_model(config: Config, model: ModelFacts, random_play: list[Episode]) -> None:
    from minigrid_agentloop.models.tiny import make_model  # these import torch
    from minigrid_agentloop.models.tiny_shrunk import make_shrunk_model

    folder = config.out_dir / TINY_FOLDER
    if is_shrunk(config):
        say(f"Shrinking {config.get(ARCHITECTURE_FROM)}, and teaching its new weights the reply format.")
        trusted = bool(config.get("actor_rollout_ref.model.trust_remote_code"))
        make_shrunk_model(folder, model.architecture, model.tokenizer, random_play, config.settings, trusted)
    else:
        say("Making the tiny model, and teaching it the reply format from random play.")
        make_model(folder, model.tokenizer, random_play, config.settings)


def _run_trainer(config: Config, program: Sequence[str], progress: Progress) -> None:
    announce_start(config)
    log = config.out_dir / LOG
    log_start = size_of(log)
    with tempfile.TemporaryDirectory(prefix="minigrid-") as private_home:
        environment = driver_environment(config, Path(private_home))
        failed = supervise([*program, *config.overrides], environment, log, progress.show_news)
    if failed:
        raise RunError(cause_of_failure(log, log_start, last_saved_step(config)))


def _conclude_rehearsal(config: Config) -> None:
    if not any(line.get("actor/grad_norm") for line in read_jsonl(config.out_dir / METRICS)):
        say(
            "Warning: no step had a gradient, so the weights that were synced never changed. To have one although "
            "a group's rewards are equal, rehearse anew with actor_rollout_ref.actor.entropy_coeff=0.001."
        )
    if config.get(MODEL) == TINY:
        say("The rehearsal passed. Its scores say nothing of your own model's.")
    else:
        say("The rehearsal passed.")
