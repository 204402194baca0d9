import random
from math import hypot
from statistics import NormalDist, fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrid_agentloop.evaluation.statistics import interval_over_seeds, paired_difference, wilson_interval


@pytest.mark.parametrize(("successes", "episodes", "interval"), [(50, 100, (0.4038, 0.5962)), (0, 20, (0, 0.1611))])
def test_wilson_against_known_values(successes, episodes, interval):
    assert wilson_interval(successes / episodes, episodes) == pytest.approx(interval, abs=1e-4)


@given(st.integers(0, 500), st.integers(1, 500))
def test_wilson_holds_the_rate_and_mirrors(successes, failures):
    tasks = successes + failures
    low, high = wilson_interval(successes / tasks, tasks)
    assert 0 <= low <= successes / tasks < high <= 1
    assert wilson_interval(failures / tasks, tasks) == pytest.approx((1 - high, 1 - low))


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1))
def test_swapping_a_pair_negates_the_difference(pairs):
    difference, low, high = paired_difference(pairs)
    assert -1 <= low <= difference <= high <= 1
    assert paired_difference([pair[::-1] for pair in pairs]) == pytest.approx((-difference, -high, -low))


def test_both_intervals_cover_about_95_percent():
    chance, single, paired = random.Random(0), 0, 0
    for _ in range(2000):
        pairs = chance.choices([(True, True), (True, False), (False, True), (False, False)], [4, 2, 1, 3], k=80)
        low, high = wilson_interval(fmean(first for first, _ in pairs), 80)
        single += low <= 0.6 <= high
        _, low, high = paired_difference(pairs)
        paired += low <= 0.1 <= high
    assert (single / 2000, paired / 2000) == pytest.approx((0.95, 0.95), abs=0.02)


def test_one_play_of_each_task_gives_bonett_and_prices_interval():
    """With 20 wins and 10 losses of 100: (21 - 11) / 102, plus or minus 1.96 sqrt((32 / 102 - (10 / 102)^2) / 102)."""
    pairs = [(1, 0)] * 20 + [(0, 1)] * 10 + [(1, 1)] * 70
    assert paired_difference(pairs) == pytest.approx((0.1, -0.00898, 0.20506), abs=1e-5)


def test_seeds_that_agree_leave_the_interval_over_their_tasks():
    assert interval_over_seeds([0.98] * 3, 100) == pytest.approx((0.9300, 0.9945), abs=1e-4)


@pytest.mark.parametrize(("skill", "of_seeds", "of_tasks"), [(0, 0.5, 0), (0, 0, 9), (2, 0.5, 2), (0, 1, 1)])
def test_the_interval_over_seeds_covers_the_mean_over_all_seeds_and_tasks(skill, of_seeds, of_tasks):
    """A seed wins a task if skill, its own luck, the task's ease and a unit of noise add up to more than 0."""
    chance = np.random.default_rng(0)
    truth = NormalDist(0, hypot(of_seeds, of_tasks, 1)).cdf(skill)
    luck, ease = chance.normal(0, of_seeds, (500, 3, 1)), chance.normal(0, of_tasks, (500, 1, 100))
    rates = (skill + luck + ease + chance.normal(size=(500, 3, 100)) > 0).mean(axis=2)
    intervals = [interval_over_seeds(each, 100) for each in rates.tolist()]
    assert fmean(low <= truth <= high for low, high in intervals) > 0.92


def test_the_paired_interval_covers_with_several_plays_of_each_task():
    chance = np.random.default_rng(0)
    ease = chance.uniform(0, 0.8, (500, 40))
    ours, theirs = (chance.binomial(8, ease + gain) / 8 for gain in (0.1, 0))
    intervals = [paired_difference(list(zip(*each, strict=True))) for each in zip(ours, theirs, strict=True)]
    assert fmean(low <= 0.1 <= high for _, low, high in intervals) > 0.93
