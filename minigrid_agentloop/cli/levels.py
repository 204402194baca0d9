from argparse import Namespace
from collections import defaultdict

from rich.columns import Columns
from rich.console import Console

from minigrid_agentloop.data.levels import notes_on_shared_names
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.server.bot import adviser_for
from minigrid_agentloop.server.levels import SUITES, level_ids, start_level
from minigrid_agentloop.server.skills.game import why_no_skills
from minigrid_agentloop.server.xland.names import XLAND_NAMES


def run(_: Namespace) -> None:
    console = Console(highlight=False, markup=False)
    groups = defaultdict(list)
    for name, level_id in level_ids().items():
        groups[f"{level_id.partition('-')[0]}, {_what_it_has(name)}"].append(name)
    for heading, names in groups.items():
        console.print(f"{heading} ({len(names)})", style="bold")
        console.print(Columns(names, column_first=True), "")
    console.print("XLand, with no expert and no skills", style="bold")
    console.print(f"{XLAND_NAMES}\n")
    console.print("Suites", style="bold")
    for suite, names in SUITES.items():
        console.print(f"{suite}: {', '.join(names)}")
    console.print("\nShared names", style="bold")
    for note in notes_on_shared_names(level_ids()):
        console.print(note, soft_wrap=True)
    console.print(
        "\nChoose with minigrid.levels=NAME. To see a level, run: minigrid-agentloop play minigrid.levels=NAME"
        "\nThe expert plays with minigrid.eval.policy=bot, and minigrid.env.actions=skills turns skills on."
    )


def _what_it_has(level: str) -> str:
    try:
        env = start_level(level, seed=0).unwrapped
    except ConfigError:  # the WFC levels, whose patterns are not in minigrid's wheel
        return "with an expert and skills once minigrid is installed from its source tree"
    skills = "no skills" if why_no_skills(env) else "skills"
    try:
        adviser_for(env, level)
    except ConfigError:
        return f"with {skills} and no expert"
    return f"with an expert and {skills}"
