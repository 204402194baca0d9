"""A user's credit and imitation functions: what they are given, what they may return, and what a checkpoint keeps."""

import json

import pytest

from minigrid_agentloop import StopReason
from minigrid_agentloop.config.requirements import problems, with_our_engine
from minigrid_agentloop.errors import ConfigError, RunError
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.storage.hook_variables import HookVariables
from tests.support.credit import advantages, episode, methods
from tests.support.playing import make_settings
from tests.support.servers import ROOT

GROUP = [episode("ab", 1, stop_reason=StopReason.SUCCESS), episode("a", 0)]


def with_credit(tmp_path, code, name="own"):
    (tmp_path / f"{name}.py").write_text(code)
    return make_settings(credit={"function": f"{tmp_path}/{name}.py:f"})


@pytest.mark.parametrize(("name", "step_weight"), [("grpo", 0), ("gigpo", 2)])
def test_the_built_in_methods_load_as_a_users_does(name, step_weight):
    by_default = make_settings(credit={"step_weight": step_weight})
    by_name = by_default.with_values({"credit.function": f"minigrid_agentloop.rl.{name}:{name}"})
    assert advantages(GROUP, by_name, True) == advantages(GROUP, by_default, True)
    assert (len(set(advantages(GROUP, by_name, True)[0])) == 2) == (name == "gigpo")


def test_a_function_that_sorts_its_groups_credits_the_episodes_that_it_means(tmp_path):
    code = "def f(groups):\n groups[0].sort(key=lambda e: e.reward)\n return [[[-1], (2, 3)]]"
    group = list(GROUP)
    assert advantages(group, with_credit(tmp_path, code), True) == [[2, 3], [-1]] and group == GROUP


def test_another_loops_groups_keep_the_estimator(tmp_path):
    settings = with_credit(
        tmp_path, "def f(groups):\n (group,) = groups\n return [[[5] * len(e.turns) for e in group]]"
    )
    assert methods(settings, False).credit([GROUP, GROUP], [False, True]) == [[[0.5, 0.5], [-0.5]], [[5, 5], [5]]]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("None", "gave None"),
        ("[]", "0 values for 1 groups"),
        ("[[[1, 1]]]", "level='A'.*1 values for 2 episodes"),
        ("[[1, 1]]", "level='A'.*a list, by turn"),
        ("[[[1], [1]]]", "level='A'.*1 values for 2 turns"),
        ("[[[1, float('nan')], [1]]]", "level='A'.*gave nan"),
        ("[[[1 / e.reward] for e in group] for group in groups]", "level='A'.*ZeroDivisionError"),
        ("groups[0].pop() and [[[1, 1]]]", "level='A'.*leave them whole"),
    ],
)
def test_a_broken_credit_function_stops_the_run(tmp_path, body, complaint):
    with pytest.raises(RunError, match=f"minigrid.credit.function=.*own.py:f, .*{complaint}"):
        advantages(GROUP, with_credit(tmp_path, f"def f(groups):\n return {body}"), True)


COUNTING = """
from collections import Counter, defaultdict
WEIGHT, calls, visits, kept = {weight}, 0, Counter(), []
by_level = defaultdict(lambda: Counter())
def f(groups):
    global calls
    calls += 1
    visits[0, 1] += 1
    by_level[calls]["a"] += 1
    kept.append(groups[0][0])
    return [[[WEIGHT * calls, visits[0, 1] + len(by_level)], [len(kept[0].turns) * len(kept)]]]
"""


def test_a_checkpoint_keeps_what_a_function_counted_and_leaves_its_constants_to_the_file(tmp_path):
    before = methods(with_credit(tmp_path, COUNTING.format(weight=1)))
    variables = HookVariables([before.hook])
    for _ in range(2):
        before.credit([GROUP], [True])
    after = methods(with_credit(tmp_path, COUNTING.format(weight=10)))
    HookVariables([after.hook]).restore(json.loads(json.dumps(variables.save())))
    assert after.credit([GROUP], [True]) == [[[30, 6], [6]]]


def test_a_variable_that_would_run_code_is_refused_when_it_is_saved(tmp_path):
    code = "import os\nkept = []\ndef f(groups):\n kept.append(os.getcwd)\n return [[[1, 1], [1]]]"
    own = methods(with_credit(tmp_path, code))
    variables = HookVariables([own.hook])
    own.credit([GROUP], [True])
    with pytest.raises(RunError, match=r"cannot keep the variable kept of minigrid.credit.function"):
        variables.save()


CREDIT = {"minigrid.credit.function": f"{ROOT}/examples/turn_credit.py:credit"}
IMITATION = {"minigrid.imitation.functions.own": "math:sqrt", "minigrid.imitation.weights.own": 1}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        (CREDIT | {"trainer.v1.trainer_mode": "sync"}, "credit.function needs the minigrid trainer"),
        (IMITATION | {"trainer.v1.trainer_mode": "sync"}, "functions.own needs the minigrid trainer"),
        (CREDIT | {"minigrid.credit.step_weight": 1}, "takes GiGPO's place"),
        (CREDIT | {"algorithm.adv_estimator": "rloo"}, "takes the estimator's place"),
        (IMITATION | {"algorithm.adv_estimator": "gae"}, "the critic gives all credit"),
        (IMITATION | {"algorithm.rollout_correction.bypass_mode": True}, "no sampler's log-probs"),
    ],
)
def test_what_could_not_be_followed_is_refused(values, complaint):
    config = resolve([]).with_values(values)
    assert complaint in " ".join(problems(config.tree, config.settings))


def test_an_imitation_function_needs_a_weight():
    with pytest.raises(ConfigError, match=r"\+minigrid.imitation.weights.own="):
        make_settings(imitation={"functions": {"own": "math:sqrt"}})


@pytest.mark.parametrize("given", ["mine", ["mine"], ["minigrid_agentloop.training.engine", "mine"]])
def test_our_engine_comes_before_a_users_libraries(given):
    assert with_our_engine(given, "cuda") == ["minigrid_agentloop.training.engine", "mine"]
    assert with_our_engine(given, "cpu")[0] == "minigrid_agentloop.training.cpu.engine"
