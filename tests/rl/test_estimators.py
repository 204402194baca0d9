"""Each estimator against a case worked out on paper, through the update's own code, however episodes are cut."""

from functools import cache

import pytest
import torch
from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY

from minigrid_agentloop import Episode, Reply, Rewrite, StopReason, Task
from minigrid_agentloop.data.task_files import LOOP
from minigrid_agentloop.episode.sequences import next_prompt_of, to_sequences
from minigrid_agentloop.errors import ConfigError, RunError
from minigrid_agentloop.launcher.resolve import resolve
from minigrid_agentloop.rl.gae import Transition, gae, needs_bootstrap
from minigrid_agentloop.training.batch import Batch
from minigrid_agentloop.training.estimators import check_registered
from minigrid_agentloop.training.plugin.runner import Rollout
from minigrid_agentloop.training.recorder import Recorder
from minigrid_agentloop.training.rollout_worker import Job
from minigrid_agentloop.training.rollouts import Group, Played
from minigrid_agentloop.training.samples import Sample, add_gae, choose_samples, usable_groups
from tests.support.credit import advantages, episode, methods
from tests.support.playing import make_rules, make_settings

# Rewards 1, 0 and 1/2 in 1, 4 and 3 turns, and another group with 1 and 0 in 2 turns each. A reply has two tokens.
GROUPS = [[episode("a", 1), episode("abcd", 0), episode("abc", 0.5)], [episode("ab", 1), episode("ab", 0)]]
TURNS = [1, 4, 3, 2, 2]
# Less their group's mean, the 24 tokens have a mean of -1/8 and a variance of (18/4 - 24/64) / 23.
WHITENED = [(centred + 1 / 8) / (4.125 / 23) ** 0.5 for centred in (0.5, -0.5, 0, 0.5, -0.5)]
ON_PAPER = {
    "grpo": [1, -1, 0, 0.5**0.5, -(0.5**0.5)],  # the standard deviations are 1/2 and the root of 1/2
    "rloo": [1 - 1 / 4, 0 - 3 / 4, 0, 1, -1],
    "opo": [1 - 5 / 16, 0 - 5 / 16, 1 / 2 - 5 / 16, 0.5, -0.5],  # (1 x 1 + 4 x 0 + 3 x 1/2) / 8
    "grpo_passk": [(1 - 1 / 2) / (1 / 2), 0, 0, 2**0.5, 0],
    "reinforce_plus_plus_baseline": WHITENED,
}
CUTS = [{"max_turns": None}, {"max_turns": 1, "keep_turns": 0}, {"max_turns": 2, "keep_turns": 1}, {"max_turns": 3}]
PPO = make_settings(credit={"discount": 0.5, "lam": 0.5}, episode={"max_turns": 2}, attempts={"discount": 0.25})


@cache
def tree(estimator):
    return resolve([]).with_values({"algorithm.adv_estimator": estimator}).tree


def rollout_of(played, prompt_format):
    return Rollout(played, [] if played.error else to_sequences(played, prompt_format))


def make_batch(groups, estimator, settings, prompt_format, lessons=()):
    """As the trainer's step makes it."""
    made = [Group(Job({}, "train", 1, []), rollouts=[rollout_of(each, prompt_format) for each in g]) for g in groups]
    made = usable_groups(made, tree(estimator))
    episodes = [[rollout.episode for rollout in group.finished] for group in made]
    credit = None if estimator == "gae" else methods(settings, True, estimator).credit(episodes, [True] * len(made))
    imitated = {"own": [rollout_of(each, prompt_format) for each in lessons]} if lessons else {}
    return Batch(choose_samples(made, credit, imitated, tree(estimator), settings))


def trained_values(column, mask):
    assert not column[mask == 0].any()
    return column[mask == 1].tolist()


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("estimator", ON_PAPER)
def test_group_estimators(tokenizers, estimator, cut):
    batch = make_batch(GROUPS, estimator, make_settings(), make_rules(tokenizers["smollm2"], context=cut).prompt_format)
    expected = [value for value, turns in zip(ON_PAPER[estimator], TURNS, strict=True) for _ in range(2 * turns)]
    assert trained_values(batch.advantages(False), batch.mask) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("estimator", "share"), [("grpo", 1 / 2), ("reinforce_plus_plus", 0), ("gae", None)])
def test_the_logged_share_of_zero_advantage_groups_is_the_batchs(tokenizers, tmp_path, estimator, share):
    settings = make_settings(out_dir=str(tmp_path), skip_no_signal=False, log={"train_share": 0})
    prompt_format = make_rules(tokenizers["smollm2"]).prompt_format
    played = [[episode("a", reward, tokens=1) for reward in rewards] for rewards in ([1, 0], [1, 1])]
    batch = make_batch(played, estimator, settings, prompt_format)
    groups = list(dict.fromkeys(sample.group for sample in batch.samples))
    for group in groups:
        group.job.row["agent_name"] = LOOP
    metrics = Recorder(tree(estimator), settings).training(1, Played(groups, groups), batch, {})
    assert metrics.get("train/no_signal_groups") == share


def test_errors_and_lone_survivors_are_left_out(tokenizers):
    down = Episode(Task("A", 0), error="down")
    prompt_format = make_rules(tokenizers["smollm2"]).prompt_format
    groups = [[episode("a", 1), down], [episode("a", 1), down, episode("b", 0)]]
    batch = make_batch(groups, "rloo", make_settings(), prompt_format)
    assert trained_values(batch.advantages(False), batch.mask) == [1, 1, -1, -1]
    with pytest.raises(RunError, match="1 ended with: down"):
        make_batch(groups[:1], "rloo", make_settings(), prompt_format)


@pytest.mark.parametrize("cut", CUTS)
def test_an_episode_weighs_the_same_under_a_mean_for_each_sequence_however_it_is_cut(tokenizers, cut):
    prompt_format = make_rules(tokenizers["smollm2"], context=cut).prompt_format
    sample = Sample(rollout_of(episode("abcde", 1), prompt_format), None, advantages=torch.full([10], 0.5))
    batch = Batch([sample])
    assert (batch.advantages(by_share=True).sum(1) / batch.mask.sum(1)).sum().item() == pytest.approx(0.5)
    with pytest.raises(RunError, match="hold 10 trained tokens, and its record 2"):
        batch.spread([torch.ones(2)])


def test_imitation_adds_its_weight_times_a_mean_and_leaves_the_policy_gradient_as_it_was(tokenizers):
    """verl divides by the batch's 24 + 6 trained tokens. The third group has no signal, and is left out."""
    settings = make_settings(imitation={"functions": {"own": "math:sqrt"}, "weights": {"own": 0.5}})
    groups = [*GROUPS, [episode("ab", 0), episode("a", 0)]]
    prompt_format = make_rules(tokenizers["smollm2"], context=CUTS[1]).prompt_format
    batch = make_batch(groups, "grpo", settings, prompt_format, lessons=[episode("abc", 0)])
    in_the_loss = [value / 30 for value in trained_values(batch.advantages(False), batch.mask)]
    played = [value / 30 for value, turns in zip(ON_PAPER["grpo"], TURNS, strict=True) for _ in range(2 * turns)]
    assert in_the_loss == pytest.approx(played + [0.5 / 6] * 6, abs=1e-6)


@pytest.mark.parametrize("cut", CUTS[:2])
def test_gae_runs_over_trained_tokens_alone_and_bootstraps_at_a_turn_cap(tokenizers, cut):
    """Both episodes have the values 0.1 to 0.4. The first is won, and the second is cut before a turn worth 0.8.

    won     delta = 0.1, 0.5 x 0.3 - 0.2, 0.1, 1 - 0.4           A = 0.225, 0.125, 0.7, 0.6
    capped  delta = 0.1, 0.5 x 0.3 - 0.2, 0.1, 0.5 x 0.8 - 0.4   A = 0.075, -0.025, 0.1, 0
    """
    won = episode("ab", 1, stop_reason=StopReason.SUCCESS)
    capped = episode("ab", 0, stop_reason=StopReason.TURN_LIMIT, final_observation="view c")
    prompt_format = make_rules(tokenizers["smollm2"], context=cut).prompt_format
    batch = make_batch([[won], [capped]], "gae", PPO, prompt_format)
    masks = batch.mask
    values = torch.full(masks.shape, 99.0).masked_scatter(masks.bool(), torch.tensor([0.1, 0.2, 0.3, 0.4] * 2))

    targets = batch.spread(add_gae(batch.samples, batch.gather(values), [0, 0.8], tree("gae"), PPO))
    whitened = batch.advantages(False)
    raw = torch.tensor([0.225, 0.125, 0.7, 0.6, 0.075, -0.025, 0.1, 0])
    assert trained_values(targets, masks) == pytest.approx([0.325, 0.325, 1, 1, 0.175, 0.175, 0.4, 0.4], abs=1e-6)
    assert trained_values(whitened, masks) == pytest.approx(((raw - raw.mean()) / raw.std()).tolist(), abs=1e-5)


@pytest.mark.parametrize("cut", CUTS)
def test_the_critic_bootstraps_from_the_prompt_that_the_next_turn_would_have_had(tokenizers, cut):
    prompt_format = make_rules(tokenizers["smollm2"], context=cut).prompt_format
    after_two = next_prompt_of(episode("ab", 0, final_observation="view c"), prompt_format)
    third = to_sequences(episode("abc", 0), prompt_format)[-1]
    assert after_two.prompt_ids == (third.prompt_ids + third.response_ids)[:-2] and after_two.mask == [0]


@pytest.mark.parametrize("reason", list(StopReason))
def test_only_a_turn_cap_that_the_user_set_is_bootstrapped(reason):
    played = episode("a", 0, stop_reason=reason)
    assert needs_bootstrap(played, PPO) == (reason is StopReason.TURN_LIMIT)
    assert not needs_bootstrap(played, make_settings())


def test_gae_discounts_tokens_and_turns_apart_and_charges_each_turn_its_own_penalty():
    """The rewards are -0.05 for the invalid turn, and 1. With values of 0: 0.9 x 0.8 within a reply, 1/4 between."""
    played = episode("Ab", 1)
    first = -0.05 + 0.72 / 4
    assert gae(played, [0] * 4, 0, PPO, Transition(0, 0.9, 0.8)) == pytest.approx([0.72 * first, first, 0.72, 1])


def test_gae_carries_a_later_attempts_reward_through_the_rewrite():
    played = episode(
        "a", 1, tokens=1, earlier=[episode("a", 0, tokens=1, rewrite=Rewrite("", Reply("", token_ids=[2]), 8, ""))]
    )
    assert gae(played, [0] * 3, 0, PPO, Transition(0, 1, 1)) == pytest.approx([0.25 * 0.5 * 0.5, 0.5, 1])


def test_a_users_registered_estimator_gets_one_row_for_each_episode(monkeypatch):
    def by_length(token_level_rewards, response_mask, index, config):
        assert len(set(index)) == 1
        values = token_level_rewards.sum(-1, keepdim=True) / response_mask.sum(-1, keepdim=True) * response_mask
        return values, values

    with pytest.raises(ConfigError, match="Did you mean rloo"):
        check_registered("rlooo")
    monkeypatch.setitem(ADV_ESTIMATOR_REGISTRY, "by_length", by_length)
    check_registered("by_length")
    group = [episode("a", 1), episode("ab", 1)]
    assert advantages(group, make_settings(), True, "by_length") == [[0.5], [0.25, 0.25]]


def test_an_estimator_with_a_value_for_each_token_is_refused():
    with pytest.raises(RunError, match="one finite value"):
        advantages([episode("ab", 1), episode("a", 0)], make_settings(), True, "reinforce_plus_plus")  # gamma is 1/2
