"""One request for several forks must give what a request for each does."""

import math
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.episode.types import Observation, Prompt
from minigrid_agentloop.policies.constrained import choose
from minigrid_agentloop.policies.vllm_forks import keep_legal
from tests.support.playing import TASK, make_rules

FORKS = {(): [0, 1, 2], (0,): [3, 4], (1,): [0, 4]}


def among(tokens, logits):
    return dict(zip(tokens, logits[tokens] - np.logaddexp.reduce(logits[tokens]), strict=True))


class Forced:
    """In place of chance: it takes one of the legal tokens, and keeps how likely that was."""

    def __init__(self, place):
        self.place, self.probability = place, float(place == 0)

    def choices(self, tokens, weights):
        self.probability = weights[self.place] if self.place < len(tokens) else 0
        return [tokens[self.place % len(tokens)]]


@pytest.mark.parametrize("seed", range(5))
def test_over_all_that_can_be_drawn_each_action_has_its_probability(seed):
    chance = np.random.default_rng(seed)
    logits = {ids: 2 * chance.normal(size=5) for ids in [(), *((token,) for token in range(5))]}
    by_fork = {ids: among(legal, logits[ids]) for ids, legal in FORKS.items()}
    of_all = {ids: among(list(range(5)), each) for ids, each in logits.items()}
    found = Counter()
    for first, second, place in product(range(5), range(5), range(3)):
        drawn = [(first, of_all[()]), (second, of_all[first,])][: 1 + ((first,) in FORKS)]
        forced = Forced(place)
        kept = keep_legal(drawn, FORKS, forced)
        ids = tuple(token for token, _ in kept)
        assert [table for _, table in kept] == [pytest.approx(by_fork[ids[:at]]) for at in range(len(ids))]
        share = forced.probability * math.exp(of_all[()][first] + of_all[first,][second])
        for token, logprob in by_fork.get(ids, {None: 0}).items():  # a reply that was ended early asks again
            found[ids if token is None else (*ids, token)] += share * math.exp(logprob)
    wanted = {(2,): math.exp(by_fork[()][2])}
    for first in (0, 1):
        wanted |= {(first, token): math.exp(by_fork[()][first] + each) for token, each in by_fork[first,].items()}
    assert found == pytest.approx(wanted)


def test_a_greedy_choice_takes_the_best_legal_token():
    table = among(list(range(5)), np.array([0.0, 1, 2, 9, 3]))
    assert [token for token, _ in keep_legal([(3, table)], FORKS, None)] == [2]


@pytest.mark.parametrize(
    ("prompt", "choices", "requests"),
    [
        ({}, COMMANDS, 1),
        ({"format": "tool"}, COMMANDS, 2),  # `turn`, `_`, and then the side
        ({}, ("go to red ball", "go to red key", "go to blue key", "drop"), 2),
    ],
)
async def test_only_tokens_with_a_rival_are_asked_for(tokenizers, prompt, choices, requests):
    prompt_format = make_rules(tokenizers["qwen3"], prompt={"constrained": True} | prompt).prompt_format
    asked = []

    async def draw(ids, forks):
        asked.append(forks)
        path = ()
        while path in forks:  # towards the fork that lies deepest
            path += (max(forks[path], key=lambda token: (*path, token) in forks),)
        return [(token, {token: -1.0}) for token in path]

    reply = await choose(
        replace(Prompt([], [1], Observation(""), TASK, 0), choices=tuple(choices)), prompt_format, draw
    )
    assert len(asked) == requests and all(len(tokens) > 1 for forks in asked for tokens in forks.values())
    assert sum(reply.logprobs) == -sum(len(allowed) > 1 for allowed in reply.allowed_ids) <= -2
