"""Putting the report together."""

import asyncio
from collections.abc import Sequence
from importlib.resources import files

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
from minigrid_agentloop.evaluation.report.replays import MAX_CHARACTERS, MAX_TURNS, Replays, embed, gather_replays
from minigrid_agentloop.evaluation.report.sources import Source
from minigrid_agentloop.evaluation.report.table import make_table
from minigrid_agentloop.evaluation.summary import caveats
from minigrid_agentloop.rl.scores import counted, cut_off_note


def render(sources: list[Source], threshold: float, version: str = "", notices: Sequence[str] = ()) -> str:
    """With a `version`, the page asks its server for the latest one. `notices` stand at its top."""
    arms = group_into_arms(sources)
    entries = [entry for source in sources for entry in source.entries]
    finished = [entry for entry in entries if entry.is_whole]
    repeated = [entry for entry in finished if entry.attempts > 1]
    replays = Replays([], 0)
    with server_url(Settings().env) as url:  # it starts while the charts are drawn
        curves = plots.learning_curves(arms)
        inside = inside_charts(arms)
        if any(entry.plays for entry in entries):
            replays = asyncio.run(gather_replays(entries, url()))
    groups = gather_groups(sources)
    standings = leaderboard(sources)

    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.globals |= {"asset": _asset, "embed": embed, "counted": counted, "caveats": caveats}
    return environment.from_string(_asset("page.html")).render(
        sources=sources,
        version=version,
        notices=notices,
        unfinished=[(source, _progress(source)) for source in sources if source.is_unfinished],
        patterns=[(source.name, pattern) for source in sources for pattern in patterns_in(source)],
        table=make_table(arms, threshold),
        curves=curves + ([plots.success_by_attempt(repeated)] if repeated else []),
        inside=inside,
        legend=legend(arms),
        groups=groups,
        leaderboard=standings,
        baselines=dict.fromkeys(name for rows in standings.values() for name in rows[0].comparisons),
        stop_reasons=plots.stop_reasons(finished) if finished else "",
        notebooks=[(source.name, each) for source in sources for each in histories(source.folder)],
        replays=replays,
        max_turns=MAX_TURNS,
        max_characters=MAX_CHARACTERS,
    )


def _progress(source: Source) -> str:
    if source.run["command"] == "train":
        return f"step {max(source.series('step'), default=0)} of {source.run['trainer']['total_training_steps']}"
    (entry,) = source.entries
    assert entry.plan
    parts = [f"{len(entry.plays):,} of {counted(entry.plan.episodes, 'episode')}"]
    if entry.plays:
        figures = entry.overall
        won = f"{counted(figures['successes'], 'success', 'successes')} ({figures['success_rate']:.1%})"
        parts.append(f"with {won} and {counted(figures['errors'], 'error')} so far")
        parts.append(cut_off_note(figures["cut_off"]))
    return ", ".join(filter(None, parts))


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")
