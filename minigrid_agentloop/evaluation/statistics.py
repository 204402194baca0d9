"""Intervals for success rates. All are 95%, and count tasks, since the plays of one task are not independent."""

from collections.abc import Sequence
from math import comb, hypot, sqrt
from statistics import NormalDist, fmean, stdev

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(rate: float, tasks: int) -> tuple[float, float]:
    """Unlike the usual plus-or-minus, this does not shrink to nothing at 0% and 100%."""
    center = (rate * tasks + _Z**2 / 2) / (tasks + _Z**2)
    half = _Z * sqrt(tasks * rate * (1 - rate) + _Z**2 / 4) / (tasks + _Z**2)
    return center - half if rate else 0.0, center + half if rate < 1 else 1.0


def interval_over_seeds(rates: Sequence[float], tasks: int) -> tuple[float, float]:
    """For the mean of several training seeds' rates, which both other seeds and other tasks would change.

    Each side is the root of the summed squares of Student's margin over seeds and Wilson's over tasks. The seeds share
    their tasks, so more seeds do not narrow Wilson's. One seed says nothing of their spread, and has only Wilson's.
    """
    mean = fmean(rates)
    low, high = wilson_interval(mean, tasks)
    if len(rates) == 1:
        return low, high
    from scipy.special import stdtrit  # slow to import, and only a report needs it

    margin = float(stdtrit(len(rates) - 1, 0.975)) * stdev(rates) / sqrt(len(rates))
    return max(0.0, mean - hypot(mean - low, margin)), min(1.0, mean + hypot(high - mean, margin))


def paired_difference(pairs: Sequence[tuple[float, float]]) -> tuple[float, float, float]:
    """From two success rates on each task, return the first's mean less the second's, and its interval.

    That is the normal one after adding a task that each alone won. With one play of a task, it is Bonett and Price's.
    """
    differences = [ours - theirs for ours, theirs in pairs]
    padded = [*differences, 1, -1]
    center = fmean(padded)
    half = _Z * sqrt(fmean((each - center) ** 2 for each in padded) / len(padded))
    return fmean(differences), max(-1.0, center - half), min(1.0, center + half)


def pass_at_k(samples: int, successes: int, k: int) -> float:
    """The chance that k of a task's samples, drawn without replacement, hold a success. It is unbiased."""
    return 1 - comb(samples - successes, k) / comb(samples, k)
