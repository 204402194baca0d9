"""Putting the report together."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from minigrid_agentloop.client.bundled import server_url
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.evaluation.report import plots
from minigrid_agentloop.evaluation.report.arms import group_into_arms
from minigrid_agentloop.evaluation.report.groups import gather_groups
from minigrid_agentloop.evaluation.report.inside import inside_charts, legend
from minigrid_agentloop.evaluation.report.leaderboard import leaderboard
from minigrid_agentloop.evaluation.report.notebooks import histories
from minigrid_agentloop.evaluation.report.patterns import patterns_in
from minigrid_agentloop.evaluation.report.replays import MAX_CHARACTERS, MAX_TURNS, embed, gather_replays
from minigrid_agentloop.evaluation.report.sources import Source, find_results, read_source
from minigrid_agentloop.evaluation.report.table import make_table


def read_sources(given: Sequence[Path]) -> list[Source]:
    """A folder within a given one is named from there."""
    names: dict[Path, str] = {}
    for root in (folder.resolve() for folder in given):
        for folder in find_results(root) or [root]:
            names.setdefault(folder, root.name if folder == root else str(folder.relative_to(root)))
    uses = Counter(names.values())
    return [
        read_source(folder, name if uses[name] == 1 else f"{folder.parents[name.count('/')].name}/{name}")
        for folder, name in names.items()
    ]


def render(sources: list[Source], threshold: float, version: str = "") -> str:
    """With a `version`, the page asks its server for the latest one."""
    arms = group_into_arms(sources)
    with server_url(Settings().env) as url:
        entries = [entry for source in sources for entry in source.entries]
        uses = Counter(entry.name for entry in entries)
        for source in sources:
            for entry in source.entries:
                if uses[entry.name] > 1:
                    entry.name += f" ({source.name})"
        curves = plots.learning_curves(arms)
        inside = inside_charts(arms)
        replays = asyncio.run(gather_replays(entries, url()))
    finished = [entry for entry in entries if not entry.unfinished]
    repeated = [entry for entry in finished if entry.attempts > 1]
    assets = files(__package__)
    page = Environment(autoescape=True, undefined=StrictUndefined).from_string(
        (assets / "page.html").read_text("utf-8")
    )
    groups = gather_groups(sources)
    return page.render(
        sources=sources,
        curves=curves + ([plots.success_by_attempt(repeated)] if repeated else []),
        version=version,
        patterns=[(source.name, pattern) for source in sources for pattern in patterns_in(source)],
        table=make_table(arms, threshold),
        inside=inside,
        legend=legend(arms),
        has_groups=bool(groups),
        group_data=embed(groups),
        group_script=(assets / "groups.js").read_text("utf-8"),
        notebooks=[(source.name, each) for source in sources for each in histories(source.folder)],
        leaderboard=leaderboard(finished),
        unfinished=[entry for entry in entries if entry.unfinished],
        stop_reasons=plots.stop_reasons(finished) if finished else "",
        replays=replays,
        replay_data=embed(replays.episodes),
        max_turns=MAX_TURNS,
        max_characters=MAX_CHARACTERS,
        style=(assets / "page.css").read_text("utf-8"),
        script=(assets / "replay.js").read_text("utf-8"),
    )
