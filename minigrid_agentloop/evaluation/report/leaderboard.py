"""Entries ranked on each level, each set against the baselines that a reader can choose, on the seeds both played."""

from collections import defaultdict
from dataclasses import dataclass

from minigrid_agentloop.evaluation.report.entries import Entry
from minigrid_agentloop.evaluation.report.sources import Source
from minigrid_agentloop.evaluation.summary import compare, rates_by_task
from minigrid_agentloop.rl.scores import Figures

MAX_BASELINES = 40  # under one title; each is compared with every entry
_BASELINES_FIRST = ("bot", "random")


@dataclass(frozen=True)
class Standing:
    entry: Entry
    figures: Figures
    # By the baseline's name, with the default first: the difference in words, and 1 or -1 where it is clear.
    comparisons: dict[str, tuple[str, int]]


def leaderboard(sources: list[Source]) -> dict[str, list[Standing]]:
    games = defaultdict(list)
    for source in sources:
        for entry in source.entries:
            for level in entry.levels if entry.is_whole else ():
                games[source.title(level), level].append(entry)
    return {title: _standings(players, level) for (title, level), players in games.items()}


def _standings(players: list[Entry], level: str) -> list[Standing]:
    """The default baseline is the first base model, or else the first entry."""
    default = next((entry for entry in players if entry.kind == "base"), players[0])
    baselines = sorted(players, key=lambda entry: (entry is not default, entry.kind not in _BASELINES_FIRST))
    rates = {entry.name: rates_by_task(entry.scores[level]) for entry in players}
    standings = []
    for entry in players:
        comparisons = {}
        for baseline in baselines[:MAX_BASELINES]:
            if obstacle := _obstacle_to_pairing(entry, baseline, level):
                comparisons[baseline.name] = (obstacle, 0)
            else:
                comparisons[baseline.name] = compare(rates[entry.name], rates[baseline.name])
        standings.append(Standing(entry, entry.levels[level], comparisons))
    return sorted(standings, key=lambda standing: -standing.figures["success_rate"])


def _obstacle_to_pairing(entry: Entry, baseline: Entry, level: str) -> str | None:
    if entry is baseline:
        return "the baseline"
    if differences := entry.worded_apart(baseline):
        return f"not paired: played with a different {', '.join(differences)}"
    for score in entry.scores[level]:
        start = entry.starts.get(score.task)
        if start and baseline.starts.get(score.task, start) != start:
            return "not paired: the same seeds began differently"
    return None
