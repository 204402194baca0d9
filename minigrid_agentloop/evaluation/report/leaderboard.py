"""Entries ranked on each level, each set against a reference on the seeds that both played."""

from collections import defaultdict
from dataclasses import dataclass

from minigrid_agentloop.evaluation.report.sources import Entry, title_of
from minigrid_agentloop.evaluation.statistics import paired_difference, wilson_interval


@dataclass(frozen=True)
class Standing:
    entry: Entry
    episodes: int
    errors: int
    success: float
    interval: tuple[float, float]
    comparison: str
    clear: int = 0  # 1 or -1 where the difference's interval leaves out zero


def leaderboard(entries: list[Entry]) -> dict[str, list[Standing]]:
    """The reference is the first base model that played the level, or else the first entry that did."""
    games = defaultdict(list)
    for entry in entries:
        for level in entry.outcomes:
            games[title_of(level, entry.settings), level].append(entry)
    tables = {}
    for (title, level), players in games.items():
        reference = next((entry for entry in players if entry.kind == "base"), players[0])
        standings = [_standing(entry, reference, level) for entry in players]
        tables[title] = sorted(standings, key=lambda standing: -standing.success)
    return tables


def _standing(entry: Entry, reference: Entry, level: str) -> Standing:
    outcomes = entry.outcomes[level].values()
    successes = sum(each.success for each in outcomes)
    errors = sum(each.error for each in outcomes)
    interval = wilson_interval(successes, len(outcomes))
    return Standing(
        entry, len(outcomes), errors, successes / len(outcomes), interval, *_compare(entry, reference, level)
    )


def _compare(entry: Entry, reference: Entry, level: str) -> tuple[str, int]:
    if entry is reference:
        return "the reference", 0
    if differences := entry.differences(reference):
        return f"not paired: played with a different {', '.join(differences)}", 0
    ours = entry.outcomes[level]
    theirs = reference.outcomes[level]
    shared = [(ours[seed], theirs[seed]) for seed in ours.keys() & theirs.keys()]
    shared = [(a, b) for a, b in shared if not (a.error or b.error)]
    if not shared:
        return "not paired: no seed that both finished", 0
    if any(a.start != b.start for a, b in shared):
        return "not paired: the same seeds began differently", 0
    difference, low, high = paired_difference([(a.success, b.success) for a, b in shared])
    text = f"{100 * difference:+.0f} points ({100 * low:+.0f} to {100 * high:+.0f}) on {len(shared)} shared seeds"
    return text, (low > 0) - (high < 0)
