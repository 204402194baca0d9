"""The `verl.plugins` entry point: importing this registers the CPU platform, the agent loop and the trainer."""

import sys

from minigrid_agentloop.files import is_installed

# isort: off
# verl loads this package while it is itself being imported, and swallows any error. Importing verl first makes
# either order work. The platform comes next, because verl asks for it while the trainer is being imported.
import verl  # noqa: F401
import minigrid_agentloop.training.cpu.platform
import minigrid_agentloop.training.plugin.loop
import minigrid_agentloop.training.plugin.trainer  # noqa: F401

if not is_installed("trl"):  # verl would take a folder by that name in the working directory for it, and crash
    sys.modules["trl"] = None  # type: ignore[assignment]
