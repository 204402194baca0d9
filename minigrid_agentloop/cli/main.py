"""The `minigrid-agentloop` command. Each command's module is imported only when it runs, so `--help` is quick."""

import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module

from minigrid_agentloop.cli.arguments import MAIN_PPO_MODULE, ONLY_SHOWING, SWEEP_FLAGS, make_parser
from minigrid_agentloop.errors import ConfigError, MinigridError

_RESUMABLE = ("train", "supervise", "eval", "demos", "sft", "warm-start", "sweep")


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = make_parser()
    options, later_overrides = parser.parse_known_args(arguments)  # argparse stops taking overrides at a flag
    unknown = [word for word in later_overrides if word.startswith("-") or not hasattr(options, "overrides")]
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if later_overrides:
        options.overrides += later_overrides
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # torch's threads would spin while they wait for one that another program has pushed off its core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        _run(options, arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # whoever read our output has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(f"Error: {where}{error.strerror or error}.", file=sys.stderr)
        sys.exit(1)
    except MinigridError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        message = "Stopped. The same command resumes." if options.command in _RESUMABLE else "Stopped."
        print(message, file=sys.stderr)
        sys.exit(130)


def _run(options: Namespace, arguments: list[str]) -> None:
    start = arguments.index(MAIN_PPO_MODULE) + 1 if MAIN_PPO_MODULE in arguments else 1  # past Python's own -m
    words = [word for word in arguments[start:] if word not in SWEEP_FLAGS]
    if (start > 1 or hasattr(options, "multirun")) and options.command != "sweep" and words != arguments[start:]:
        import_module("minigrid_agentloop.cli.sweep").run_command(arguments[:start], words)
        return
    if options.command in ("train", "supervise", "sft") and not ONLY_SHOWING & {*arguments}:
        print("Checking the setup.", file=sys.stderr)  # the imports take some seconds
    import_module(f"minigrid_agentloop.cli.{options.command.replace('-', '_')}").run(options)
