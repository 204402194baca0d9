"""Whether the server can serve the built-in imitation methods, and which of them would help a run."""

from minigrid_agentloop.client.dialect import EVENTS
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.data.levels import is_babyai
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.evaluation.players import teacher_settings
from minigrid_agentloop.evaluation.run import check_bot
from minigrid_agentloop.evaluation.setup import choose_player

_WEIGHTS = "minigrid.imitation.weights"


async def check_imitation(server: EnvServer, settings: Settings) -> str:
    imitation = settings.imitation
    built_in = sorted(imitation.active.keys() - imitation.functions.keys())
    if built_in and EVENTS not in (await server.wake()).offers:
        raise ConfigError(f"This server cannot serve {_WEIGHTS}.{built_in[0]}. Unset minigrid.env.url, or upgrade it.")
    if "hindsight" in built_in and not any(map(is_babyai, settings.levels)):
        raise ConfigError(f"Only BabyAI's levels can be given another mission. Set {_WEIGHTS}.hindsight=0.")
    finding = " + ".join(f"{imitation.weights[name]:g} x {name}" for name in imitation.active)
    if "teacher" in built_in:
        teaching = teacher_settings(settings)
        await check_bot(server, teaching)
        finding += f"; the teacher is {choose_player(teaching).name}"
    return finding


def advice_without_signal(settings: Settings) -> str:
    """The first way out that this run does not use, and that its settings allow."""
    ways_out = [["frontier", "shortcut"], ["teacher"]]
    if all(map(is_babyai, settings.levels)) and settings.env.actions == "skills":
        ways_out.insert(0, ["hindsight"])
    for methods in ways_out:
        try:
            settings.with_values({f"imitation.weights.{method}": 1 for method in methods})
        except ConfigError:
            continue
        if not settings.env.url and not settings.imitation.active.keys() >= {*methods}:
            return f"To learn from failures, add {' '.join(f'{_WEIGHTS}.{method}=1' for method in methods)}."
    return "Start from demonstrations (launch/warm_start.sh), or add an easier level to minigrid.levels."
