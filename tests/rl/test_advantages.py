from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrid_agentloop import Episode, Move, Reply, Rewrite, Task
from minigrid_agentloop.config.requirements import problems
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.rl.methods import has_no_signal
from tests.support.credit import advantages, episode
from tests.support.playing import make_settings
from tests.support.servers import ROOT

CREDIT = f"{ROOT}/examples/turn_credit.py:credit"
HALVING = make_settings(credit={"step_weight": 1, "discount": 0.5}, attempts={"discount": 0.5})


def approx(table):
    return [pytest.approx(row, abs=1e-5) for row in table]


@pytest.mark.parametrize("hashed", [True, False])
def test_step_credit_on_paper(hashed):
    """Returns: 1/2, 1; then 1/8, 1/4, 1/2, 1; then 0, 0. The episodes have a mean of 2/3, and pool b of 1."""
    group = [episode("ab", 1, hashed), episode("acab", 1, hashed), episode("ad", 0, hashed)]
    mean_a = (1 / 2 + 1 / 8 + 1 / 2 + 0) / 4
    won, lost = 1 / 3, -2 / 3
    assert advantages(group, HALVING, divide_by_std=False) == approx(
        [[won + 1 / 2 - mean_a, won], [won + 1 / 8 - mean_a, won, won + 1 / 2 - mean_a, won], [lost - mean_a, lost]]
    )


def test_states_that_read_alike_are_told_apart_by_their_hash():
    won, lost = episode("a", 1), episode("a", 0)
    lost.turns[0] = replace(lost.turns[0], state="elsewhere")
    assert advantages([won, lost], HALVING, False) == approx([[0.5], [-0.5]])


def test_without_a_hash_a_notice_does_not_make_a_new_state():
    won, lost = episode("a", 1, hashed=False), episode("a", 0, hashed=False)
    lost.turns[0] = replace(lost.turns[0], observation="Unreadable.\nview a", notice="Unreadable.")
    assert advantages([won, lost], HALVING, False) == approx([[1], [-1]])


def test_a_penalty_falls_on_the_invalid_turn_alone():
    credits = advantages([episode("aBbC", 0), episode("ab", 0)], HALVING, False)
    assert credits == approx([[0, -0.1, 0, -0.1], [0, 0]])


@pytest.mark.parametrize("ending", [-1, 0, 1])
@pytest.mark.parametrize("weight", [0, 0.1])
def test_a_wasted_move_never_gains_on_the_useful_one_from_the_same_state(ending, weight):
    settings = make_settings(credit={"step_weight": 1}, reward={"weights": {"wasted": weight}})
    played = episode("aab", ending)
    played.reward -= weight / 3
    played.turns[0] = replace(played.turns[0], reward=-weight / 3)
    played.turns = [replace(turn, moves=(Move("drop", 0, wasted=not n),)) for n, turn in enumerate(played.turns)]
    (wasted, useful, _), _ = advantages([played, episode("c", 0)], settings, True)
    assert wasted <= useful - weight + 1e-9


def test_the_levels_reward_counts_at_the_turn_that_earned_it():
    early, none = episode("ab", 0.2), episode("ab", 0)
    early.turns = [replace(early.turns[0], reward=0.2), replace(early.turns[1], reward=0.0)]
    assert advantages([early, none], HALVING, False) == approx([[0.2, 0.1], [-0.2, -0.1]])


@given(
    st.lists(st.sampled_from([-0.1, 0, 0.5, 1, 1.19]), min_size=2, max_size=8), st.sampled_from(["grpo", "rloo", "opo"])
)
def test_just_equal_rewards_leave_exactly_zero(rewards, estimator):
    group = [episode("ab", reward) for reward in rewards]
    are_zero = not np.any(advantages(group, make_settings(), True, estimator))
    assert are_zero == has_no_signal(group, make_settings()) == (len(set(rewards)) == 1)


@pytest.mark.parametrize(
    "method", ["algorithm.adv_estimator=reinforce_plus_plus", f"minigrid.credit.function={CREDIT}"]
)
def test_groups_are_not_drawn_again_under_a_method_that_learns_from_equal_rewards(method):
    config = resolve([method, "minigrid.max_refills=2"])
    (problem,) = problems(config.tree, config.settings)
    assert "replaces groups of equal rewards" in problem


def test_an_error_says_nothing_of_its_groups_signal():
    down = Episode(Task("A", 0), error="down")
    assert has_no_signal([episode("a", 1), down], HALVING)
    assert not has_no_signal([episode("a", 1), down, episode("b", 0)], HALVING)


def test_a_rewrite_is_credited_with_the_attempts_that_follow_it():
    """From the first attempt on: 1 + 0/2 against 0 + 1/2. From the second: 0 against 1."""

    def two_attempts(first, second):
        between, last = (
            Rewrite("", Reply("note", token_ids=[7, 2], trained=trained), 8, "note") for trained in (True, False)
        )
        return episode("b", second, earlier=[episode("a", first, rewrite=between)], rewrite=last)

    group = [two_attempts(1, 0), two_attempts(0, 1)]
    plain = make_settings(attempts={"discount": 0.5})
    assert advantages(group, plain, False) == approx([[0.25, -0.5, -0.5], [-0.25, 0.5, 0.5]])
    assert advantages(group, HALVING, False) == approx([[0.5, -0.5, -1], [-0.5, 0.5, 1]])
