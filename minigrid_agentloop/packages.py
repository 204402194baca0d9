"""Importing what a run will import, so that a broken environment is told in a sentence and not by a worker's crash.

python -m minigrid_agentloop.packages EXTRA MODULE...    does so in a process of its own
"""

import os
import sys
from importlib import import_module
from pathlib import Path

from minigrid_agentloop.errors import ConfigError, one_line

_WITHOUT_TORCHVISION = Path(__file__).with_name("without_torchvision")


def import_or_explain(module: str, extra: str) -> None:
    try:
        import_module(module)
    except Exception as error:  # a mismatch of binary packages raises anything
        cause: BaseException = error
        while cause.__cause__:  # transformers wraps the cause in errors that name something else
            cause = cause.__cause__
        raise ConfigError(
            f"{module} cannot be imported ({one_line(cause, 200)}), so install the tested versions from a checkout: "
            f"pip install --force-reinstall -c launch/constraints.txt -e '.[{extra}]'"
        ) from None


def import_model_libraries(extra: str, needs_torchvision: bool) -> None:
    """Call it before transformers is imported, which imports torchvision wherever that is installed."""
    import_or_explain("torch", extra)
    try:
        import_or_explain("torchvision", extra)
    except ConfigError:
        if needs_torchvision:
            raise
        _hide_torchvision()
    import_or_explain("peft", extra)


def _hide_torchvision() -> None:
    """From this process, and from those that it starts."""
    import_module(f"{__package__}.{_WITHOUT_TORCHVISION.name}.sitecustomize")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_WITHOUT_TORCHVISION), os.environ.get("PYTHONPATH")]))


if __name__ == "__main__":
    try:
        for name in sys.argv[2:]:
            import_or_explain(name, extra=sys.argv[1])
    except ConfigError as problem:
        print(f"\n{problem}")
        sys.exit(1)
