"""The `verl.plugins` entry point, which every verl job imports. It registers names, and does nothing else."""

from typing import Any

# isort: off
# verl loads this package while it is itself being imported, and swallows any error. Importing verl first makes
# either order work. The platform comes next, because verl asks for it while its trainers are being imported.
import verl  # noqa: F401
import minigrid_agentloop.training.cpu.platform
import minigrid_agentloop.training.plugin.loop  # noqa: F401
from verl.trainer.ppo.v1.trainer_base import TRAINER_REGISTRY

from minigrid_agentloop.config.modes import OUR_MODES, mode_of


def make_trainer(config: Any) -> Any:
    from minigrid_agentloop.training.trainer import TRAINERS  # only our own runs import it

    return TRAINERS[mode_of(config)](config)


TRAINER_REGISTRY.update(dict.fromkeys(OUR_MODES.values(), make_trainer))
