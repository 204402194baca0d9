"""The commands, their flags, and what `--help` says of each."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

SWEEP_FLAGS = ("-m", "--multirun")
ONLY_SHOWING = {"--dry-run", "--cfg", "--cfg=job"}
THRESHOLD = 0.8
MAIN_PPO_MODULE = "verl.trainer.main_ppo"


@dataclass(frozen=True)
class _Command:
    summary: str
    example: str
    keys: tuple[str, ...] = ()  # sections and single keys of `minigrid`; a command that has some takes overrides
    other_keys: str = ""


_GAME = ("levels", "seed", "out_dir", "env", "episode", "prompt", "context", "reward", "missions")
_TRAINING = ("", *_GAME, "credit", "curriculum", "memory", "attempts", "rows", "log", "tiny")  # "" is the top level
_VERL = """\
  recipe=cpu|l40s|l40s_vision|node8, method=dr_grpo|dapo|gspo, experiment=NAME, game=NAME,
  memory=none|shared|branch, precision=fp32
  and any key of verl's, such as actor_rollout_ref.model.path, actor_rollout_ref.actor.optim.lr,
  actor_rollout_ref.rollout.n, data.train_batch_size and trainer.total_training_steps
"""
_COMMANDS = {
    "train": _Command("check, prepare and run verl's main_ppo", "recipe=cpu minigrid.levels=GoToObj", _TRAINING, _VERL),
    "doctor": _Command(
        "check the machine, the model and the server for a run",
        "recipe=cpu minigrid.levels=GoToLocal",
        _TRAINING,
        _VERL,
    ),
    "prepare": _Command(
        "write the parquet files of the chosen levels' tasks",
        "minigrid.levels=GoToObj minigrid.out_dir=runs/tasks",
        ("levels", "val_levels", "out_dir", "rows", "missions", "env"),
    ),
    "eval": _Command(
        "play a policy on held-out seeds, and report its success",
        "minigrid.eval.policy=bot minigrid.levels=GoToLocal minigrid.eval.episodes=20",
        (*_GAME, "memory", "attempts", "eval"),
    ),
    "play": _Command(
        "play a level yourself, or watch a policy or a logged episode",
        "minigrid.levels=UnlockLocal minigrid.eval.policy=bot",
        ("levels", "env", "episode", "prompt", "eval", "play"),
    ),
    "demos": _Command(
        "collect demonstrations from the bot, a model or a log",
        "minigrid.levels=GoToObjS6 minigrid.demos.episodes=100 minigrid.out_dir=runs/demos",
        (*_GAME, "eval", "demos"),
    ),
    "sft": _Command(
        "fine-tune on demonstrations with verl's SFT trainer",
        "minigrid.sft.demos=runs/demos minigrid.out_dir=runs/sft",
        ("levels", "seed", "out_dir", "env.tile_size", "prompt", "context", "sft", "tiny"),
        "  recipe=cpu|l40s|l40s_vision|node8, actor_rollout_ref.model.path and trainer.n_gpus_per_node\n",
    ),
    "warm-start": _Command(
        "run demos, sft and train, evaluate each stage, and write one report",
        "minigrid.levels=GoToObjS6 minigrid.out_dir=runs/warm",
        (*_TRAINING, "demos", "sft", "eval"),
        _VERL,
    ),
    "export": _Command(
        "turn a checkpoint into a Hugging Face model or a PEFT adapter",
        "minigrid.export.run=runs/sft minigrid.out_dir=runs/model",
        ("out_dir", "export"),
    ),
    "supervise": _Command(
        "like train, around a main_ppo command that you write out",
        "--dry-run python -m verl.trainer.main_ppo recipe=cpu",
    ),
    "sweep": _Command(
        "like -m, for a script of your own that takes overrides",
        "bash launch/warm_start.sh --dry-run minigrid.seed=0,1 minigrid.out_dir=runs/seeds",
    ),
    "report": _Command("turn run and evaluation folders into one HTML file", "runs/sft --output report.html"),
    "levels": _Command("list the levels and suites", ""),
    "serve": _Command("serve the levels over OpenEnv", "--port 8000"),
}


class _CommandParser(argparse.ArgumentParser):
    def __init__(self, command: _Command, **options: Any) -> None:
        super().__init__(description=command.summary, **options)
        self._command = command

    def format_help(self) -> str:
        text = super().format_help()
        if self._command.keys:
            from minigrid_agentloop.config.reference import help_text  # only now, since pydantic is slow to import

            text += "\nkeys, with the defaults that hold unless a recipe or a run's folder has others:\n"
            text += f"{help_text(self._command.keys)}\n{self._command.other_keys}"
        return f"{text}\nexample:\n  {self.prog} {self._command.example}\n"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="minigrid-agentloop",
        description="Post-train language models on MiniGrid and BabyAI with verl.",
        epilog="Each command's --help shows its keys and an example.",
    )
    parser.add_argument("--version", action="version", version=metadata.version("minigrid-agentloop"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", parser_class=_CommandParser)
    commands = {name: subparsers.add_parser(name, help=each.summary, command=each) for name, each in _COMMANDS.items()}

    for name, command in _COMMANDS.items():
        if command.keys:
            commands[name].add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    for name in ("train", "sft", "supervise"):
        commands[name].add_argument("--dry-run", action="store_true", help="print what verl would be given, and stop")
    commands["warm-start"].add_argument("--dry-run", action="store_true", help="print each stage's command, and stop")
    commands["warm-start"].add_argument("--no-untrained", action="store_true", help="do not evaluate the first model")
    for name in ("train", "sft", "warm-start", "supervise", "doctor"):
        commands[name].add_argument(
            "--rehearse", action="store_true", help="run a GPU recipe on a CPU with real vLLM; a large model is shrunk"
        )
    for name in ("train", "sft", "warm-start", "eval", "demos"):
        commands[name].add_argument(*SWEEP_FLAGS, action="store_true", help="run each combination of KEY=A,B,...")
    for name in ("train", "sft", "eval", "demos"):
        commands[name].add_argument("--cfg", choices=["job"], help="print the config, and stop")
    commands["sweep"].add_argument("words", nargs=argparse.REMAINDER, metavar="PROGRAM KEY=A,B ...")
    commands["doctor"].add_argument("--smoke", action="store_true", help="then train two steps, and report their cost")
    commands["prepare"].add_argument(
        "--tiny-model", action="store_true", help="also make the tiny model for these levels, unless another is named"
    )
    commands["supervise"].add_argument("words", nargs=argparse.REMAINDER, metavar="python -m verl.trainer.main_ppo ...")
    _add_report_flags(commands["report"])
    _add_serve_flags(commands["serve"])
    return parser


def _add_report_flags(report: argparse.ArgumentParser) -> None:
    report.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="runs, evaluations, or folders of them")
    report.add_argument("--output", "-o", type=Path, help="default: report.html, inside DIR if there is just one")
    report.add_argument("--table", type=Path, metavar="FILE", help="also write the table: .csv, .md or .tex")
    report.add_argument("--figure", type=Path, metavar="FILE", help="also write the curves: .pdf, .png or .svg")
    report.add_argument(
        "--threshold", type=_share, default=THRESHOLD, help="count the episodes to this success (%(default)s)"
    )
    report.add_argument("--watch", action="store_true", help="serve the page on loopback, and follow the runs")
    report.add_argument("--port", type=int, default=0, help="for --watch; by default a free one")


def _share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError("give a share above 0 and at most 1, such as 0.8")
    return float(text)


def _add_serve_flags(serve: argparse.ArgumentParser) -> None:
    serve.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    serve.add_argument("--host", default="127.0.0.1", help="address to listen on")
    serve.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    serve.add_argument("--workers", type=_positive(int), default=1, help="processes")
    serve.add_argument("--max-sessions", type=_positive(int), default=4096, help="over all workers")
    serve.add_argument("--token-env", metavar="NAME", help="demand the bearer token in this environment variable")
    serve.add_argument("--idle-timeout", type=_positive(float), default=600, help="seconds until a silent client goes")
    serve.add_argument("--drain-timeout", type=_positive(float), default=30, help="seconds for episodes after SIGTERM")
    serve.add_argument(
        "--xland-file", metavar="PATH", help="the benchmark of XLand-file levels; a pickle that you trust"
    )
    serve.add_argument("--levels-file", metavar="PATH", help="a Python file that registers more levels")
    serve.add_argument("--stop-with-stdin", action="store_true", help=argparse.SUPPRESS)


def _positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        value = kind(text)
        if not value > 0:
            raise ValueError(text)
        return value

    return positive_number
