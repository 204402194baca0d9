"""Intervals for success rates. All are 95%."""

from collections.abc import Sequence
from math import comb, sqrt
from statistics import NormalDist, fmean, stdev

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(successes: float, episodes: int) -> tuple[float, float]:
    """Unlike the usual plus-or-minus, this does not shrink to nothing at 0% and 100%."""
    center = (successes + _Z**2 / 2) / (episodes + _Z**2)
    half = _Z * sqrt(successes * (episodes - successes) / episodes + _Z**2 / 4) / (episodes + _Z**2)
    return center - half if successes else 0.0, center + half if successes < episodes else 1.0


def paired_difference(pairs: list[tuple[bool, bool]]) -> tuple[float, float, float]:
    """Return the first's success rate less the second's on the same seeds, and Bonett and Price's interval."""
    wins = sum(ours and not theirs for ours, theirs in pairs)
    losses = sum(theirs and not ours for ours, theirs in pairs)
    size = len(pairs) + 2
    gain = (wins + 1) / size
    loss = (losses + 1) / size
    half = _Z * sqrt((gain + loss - (gain - loss) ** 2) / size)
    return (wins - losses) / len(pairs), max(-1.0, gain - loss - half), min(1.0, gain - loss + half)


def seed_interval(rates: Sequence[float]) -> tuple[float, float] | None:
    """Student's interval for the mean over training seeds. One seed says nothing of their spread."""
    if len(rates) < 2:
        return None
    from scipy.special import stdtrit  # slow to import, and only a report needs it

    half = float(stdtrit(len(rates) - 1, 0.975)) * stdev(rates) / sqrt(len(rates))
    return max(0.0, fmean(rates) - half), min(1.0, fmean(rates) + half)


def pass_at_k(samples: int, successes: int, k: int) -> float:
    """The chance that k of a task's samples, drawn without replacement, hold a success. It is unbiased."""
    return 1 - comb(samples - successes, k) / comb(samples, k)
