"""A fine-tuning run from start to end: read the demonstrations, make sequences, train, and export the result."""

import math
import os
import random
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from omegaconf import OmegaConf

from minigrid_agentloop.config.compose import ENV_VARS, MODEL, TINY, Config
from minigrid_agentloop.data.demos import in_format
from minigrid_agentloop.data.logs import read_log
from minigrid_agentloop.data.redraw import with_pictures
from minigrid_agentloop.data.splits import Start
from minigrid_agentloop.episode.context import PromptTooLong
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.types import Episode
from minigrid_agentloop.errors import ConfigError, RunError
from minigrid_agentloop.files import write_text
from minigrid_agentloop.launcher.checks import machine
from minigrid_agentloop.launcher.checks.doctor import Report
from minigrid_agentloop.launcher.checks.model_files import ModelFacts, inspect_model, is_shrunk, model_values
from minigrid_agentloop.launcher.console import LOG, cause_of_failure, say, size_of
from minigrid_agentloop.launcher.process import supervise
from minigrid_agentloop.launcher.sft_config import SEQUENCES, lora_rank, sft_config
from minigrid_agentloop.launcher.sft_console import SftProgress
from minigrid_agentloop.launcher.tracking import check_wandb_login, uses_wandb, wandb_run_values
from minigrid_agentloop.launcher.train import announce_start, last_saved_step, make_tiny_model
from minigrid_agentloop.models.hub import download_model
from minigrid_agentloop.policies.vllm_process import ON_LOOPBACK
from minigrid_agentloop.storage.run_folder import (
    EPISODES,
    TINY_FOLDER,
    check_same_run,
    claim,
    describe_run,
    note_download,
)
from minigrid_agentloop.storage.run_log import RunLog
from minigrid_agentloop.storage.trained import SFT_MODEL, find_checkpoint, write_layouts
from minigrid_agentloop.training.sft.sequences import leave_out_long_replies, write_sequences

_EPISODES_FOR_TINY = 2000


def check_sft(config: Config) -> None:
    devices, batch = config.get("trainer.n_gpus_per_node"), config.settings.sft.batch_size
    if config.get("trainer.nnodes") != 1:
        raise ConfigError("sft runs on one machine. Leave trainer.nnodes at 1; its result can start a cluster's run.")
    unit = devices * (config.settings.sft.micro_batch_size or 1)
    if batch % unit:
        raise ConfigError(f"minigrid.sft.batch_size must be a multiple of {unit}: devices times micro_batch_size.")
    sft_config(config, config.get(MODEL), steps=1)


def fine_tune(config: Config, report: Report) -> None:
    out_dir, logs = config.out_dir, [Path(folder) / EPISODES for folder in config.settings.sft.demos]
    run = describe_run("sft", config)
    check_same_run(out_dir, run)
    report("packages", machine.check_packages(config))
    report("gpus", machine.check_gpus(config))
    if uses_wandb(config):
        report("wandb", check_wandb_login())
    with claim(out_dir, run):
        if not (out_dir / SFT_MODEL).exists():
            model, steps = _prepare(config, logs, report)
            note_download(out_dir, run)
            _train(config, model, steps)
            from minigrid_agentloop.models.export import export  # imports torch

            checkpoint = find_checkpoint(out_dir, run, None)
            trusted = bool(config.get("actor_rollout_ref.model.trust_remote_code"))
            export(checkpoint, out_dir / SFT_MODEL, "merged", config.settings.export.dtype, trusted)
    say(f"The fine-tuned model is in {out_dir / SFT_MODEL}. To start GRPO from it, add: {MODEL}={out_dir}")


def _prepare(config: Config, logs: list[Path], report: Report) -> tuple[str, int]:
    """Write the sequences and what they were made from. Return the model's folder and the number of steps."""
    settings, out_dir = config.settings, config.out_dir
    wording = PromptFormat(settings)
    episodes = [
        in_format(each, wording) for log in logs for _, each in read_log(log) if each.task.level in settings.levels
    ]
    episodes.sort(key=lambda episode: (episode.task.level, episode.task.seed))  # they were logged as they ended
    if not any(turn.reply.trained for episode in episodes for turn in episode.turns):
        raise ConfigError("No demonstration has a reply for these minigrid.levels and this minigrid.prompt.format.")
    path = config.get(MODEL)
    has_real_tokenizer = path != TINY or is_shrunk(config)
    if has_real_tokenizer and settings.env.has_pictures:
        inspect_model(config, path)  # before the pictures, which take a while
    episodes = list(with_pictures(episodes, settings.env))
    if path == TINY:
        path = str(out_dir / TINY_FOLDER)
        if not Path(path).exists() or not last_saved_step(config):
            _make_tiny_model(config, episodes)
    model = inspect_model(config.with_values(model_values(config, path)), path)
    report("disk", machine.check_disk(config, model.weight_bytes, lora_rank(config), exports=True))
    prompt_format = PromptFormat(settings, model.tokenizer)
    over_long = leave_out_long_replies(episodes, prompt_format)
    if over_long:
        say(f"Warning: {over_long:,} replies are over minigrid.prompt.max_reply_tokens, and are not trained on.")
    try:
        sequences, tokens = write_sequences(out_dir / SEQUENCES, episodes, prompt_format)
    except PromptTooLong as error:
        raise ConfigError(str(error)) from None
    layouts: dict[str, set[str]] = defaultdict(set)
    for episode in episodes:
        first_state = episode.turns[0].state if episode.turns else None
        layouts[episode.task.level] |= Start(episode.task, first_state, episode.layout).hashes
    write_layouts(out_dir, layouts)
    steps = math.ceil(sequences * settings.sft.epochs / settings.sft.batch_size)
    if config.rehearsing and has_real_tokenizer and not config.was_typed("minigrid.sft.epochs"):
        steps = min(steps, config.get("trainer.total_training_steps"))  # an epoch could take a CPU hours
    weights = f"LoRA of rank {lora_rank(config)}" if lora_rank(config) else "all weights"
    report(
        "data",
        f"{len(episodes):,} episodes make {sequences:,} sequences of {tokens:,} tokens: {steps:,} steps of {weights}",
    )
    return str(download_model(path)), steps


def _make_tiny_model(config: Config, episodes: list[Episode]) -> None:
    """Replies are dealt out anew, so that before fine-tuning it knows only how one is worded."""
    from minigrid_agentloop.models.tiny_tokenizer import make_tokenizer  # imports torch

    chance = random.Random(config.settings.seed)
    sample = chance.sample(episodes, min(len(episodes), _EPISODES_FOR_TINY))
    replies = [turn.reply for episode in sample for turn in episode.turns if turn.reply.trained]
    dealt = [
        replace(each, turns=[replace(turn, reply=chance.choice(replies)) for turn in each.turns[:8]]) for each in sample
    ]
    if is_shrunk(config):
        make_tiny_model(config, inspect_model(config, TINY), dealt)
    else:
        make_tiny_model(config, ModelFacts(make_tokenizer(sample, config.settings)), dealt)


def _train(config: Config, model: str, steps: int) -> None:
    out_dir, saved = config.out_dir, last_saved_step(config)
    if saved >= steps:
        return
    log = RunLog(out_dir, train_share=0)
    log.rewind(saved)
    for_verl = sft_config(config.with_values(model_values(config, model)), model, steps)
    write_text(out_dir / "verl_sft.yaml", OmegaConf.to_yaml(for_verl))
    announce_start(config)
    log_start = size_of(out_dir / LOG)
    with tempfile.TemporaryDirectory(prefix="minigrid-") as scratch:
        progress = SftProgress(Path(scratch, "losses"), log, steps, say)
        # The recipe's thread limits are for Ray's many processes.
        variables = dict(config.with_values(wandb_run_values(config, resuming=saved > 0)).get(ENV_VARS))
        environment = os.environ | {name: value for name, value in variables.items() if "_THREADS" not in name}
        environment |= {"VERL_FILE_LOGGER_PATH": f"{scratch}/losses", "TQDM_DISABLE": "1", **ON_LOOPBACK}
        command = [sys.executable, "-u", "-m", "minigrid_agentloop.training.sft.worker", str(out_dir / "verl_sft.yaml")]
        failed = supervise(command, environment, out_dir / LOG, progress.show_news)
    if failed:
        raise RunError(cause_of_failure(out_dir / LOG, log_start, last_saved_step(config)))
