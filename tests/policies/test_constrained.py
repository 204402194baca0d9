"""Constrained choice with a real model, against probabilities that are worked out from whole forward passes."""

import asyncio
import json
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.episode.record import from_record, to_record
from minigrid_agentloop.episode.sequences import to_sequences
from minigrid_agentloop.episode.types import Observation, Prompt, Task
from minigrid_agentloop.errors import ConfigError, RunError
from minigrid_agentloop.policies.constrained import choose
from minigrid_agentloop.policies.hf import HfPolicy
from tests.support.commands import command, evaluate
from tests.support.playing import TASK, make_rules, make_settings, play_on

MODEL = str(Path(__file__).parents[1] / "stored/torch-2.13/tiny-model")
CONSTRAINED = {"constrained": True, "instructions": "Play.", "max_reply_tokens": 32}
# One is the start of another, and forks lie at several depths.
CHOICES = ("go to red ball", "go to red ball 2", "go to red key", "go to blue key", "pick up red key", "drop")
PROMPT = Prompt([], list(range(10, 50)), Observation(""), TASK, 0, choices=CHOICES)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(MODEL).eval().requires_grad_(False)


def open_policy(tokenizer, temperature, **sections):
    sections = {"prompt": CONSTRAINED, "eval": {"temperature": temperature}} | sections
    rules = make_rules(tokenizer, **sections)
    return HfPolicy(MODEL, None, rules.prompt_format, make_settings(**sections)), rules


def probabilities_by_hand(model, tokenizer, temperature):
    spelled = {action: [*tokenizer.encode(action), tokenizer.eos_token_id] for action in CHOICES}
    found = dict.fromkeys(CHOICES, 1.0)
    for action, ids in spelled.items():
        logits = model(torch.tensor([PROMPT.token_ids + ids])).logits[0, len(PROMPT.token_ids) - 1 :] / temperature
        for place, token in enumerate(ids):
            rivals = {other[place] for other in spelled.values() if other[:place] == ids[:place]}
            found[action] *= math.exp(logits[place, token] - logits[place, list(rivals)].logsumexp(0))
    return found


async def test_actions_are_drawn_and_logged_with_their_true_probabilities(model, tokenizer):
    policy, _ = open_policy(tokenizer, temperature=8)
    wanted, draws = probabilities_by_hand(model, tokenizer, 8), 400
    replies = await asyncio.gather(*(policy.reply(replace(PROMPT, draw=number)) for number in range(draws)))
    for reply in replies:
        assert reply.probabilities == pytest.approx(wanted, abs=1e-5) and not reply.cut_off
        assert math.exp(sum(reply.logprobs)) == pytest.approx(wanted[reply.text], abs=1e-5)
    counts = Counter(reply.text for reply in replies)
    for action, share in wanted.items():
        assert abs(counts[action] - draws * share) < 4 * math.sqrt(draws * share * (1 - share))


async def test_a_sequence_says_among_which_tokens_each_was_drawn(model, tokenizer, server_url):
    sections = {"env": {"actions": "skills"}, "episode": {"max_turns": 6}, "context": {"max_turns": 4}}
    policy, rules = open_policy(tokenizer, 1, **sections)
    async with EnvServer(server_url, make_settings(**sections).env) as server:
        episode = await play_on(server, Task("BossLevel", 3), rules, policy)
    sequences = to_sequences(episode, rules.prompt_format)
    assert len(sequences) == 2 and all(turn.readable for turn in episode.turns)
    for sequence in sequences:
        assert [place for place, _ in sequence.allowed_ids] == [at for at, bit in enumerate(sequence.mask) if bit]
        logits = model(torch.tensor([sequence.prompt_ids + sequence.response_ids])).logits[0]
        for place, allowed in sequence.allowed_ids:
            row = logits[len(sequence.prompt_ids) + place - 1]
            logprob = row[sequence.response_ids[place]] - row[allowed].logsumexp(0)
            assert sequence.logprobs[place] == pytest.approx(logprob.item(), abs=1e-4)
    stored = from_record(json.loads(json.dumps(to_record(episode))))
    assert stored.turns[0].reply.probabilities == pytest.approx(episode.turns[0].reply.probabilities, abs=1e-4)


@pytest.mark.parametrize(
    ("drawn", "budget", "complaint"),
    [
        ((5, {5: -1.0}), 32, "ignores allowed_token_ids"),
        ((5, {5: math.nan}), 32, "not finite"),
        (None, 2, "Raise minigrid.prompt.max_reply_tokens"),
    ],
)
async def test_what_would_give_a_wrong_gradient_stops_the_run(tokenizer, drawn, budget, complaint):
    async def draw(ids, forks):
        return [drawn]

    rules = make_rules(tokenizer, prompt=CONSTRAINED | {"max_reply_tokens": budget})
    with pytest.raises(RunError, match=complaint):
        await choose(PROMPT, rules.prompt_format, draw)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("prompt", "format", "thought"),
        ("prompt", "thinking", True),
        ("prompt", "max_actions", 2),
        ("eval", "policy", "openai"),
    ],
)
def test_a_setting_that_it_cannot_follow_is_named(section, key, value):
    with pytest.raises(ConfigError, match=f"constrained needs minigrid.{section}.{key}="):
        make_settings(prompt=CONSTRAINED).with_values({f"{section}.{key}": value})


@pytest.mark.slow
def test_eval_logs_the_probabilities_and_both_replays_show_them(tmp_path, server_url, capsys):
    shared = [f"minigrid.env.url={server_url}", f"minigrid.eval.model={MODEL}", "minigrid.prompt.constrained=true"]
    _, episodes = evaluate(tmp_path, *shared, "minigrid.eval.episodes=2", "minigrid.episode.max_turns=2")
    probabilities = episodes[-1]["turns"][0]["probabilities"]
    assert probabilities.keys() == {*COMMANDS} and sum(probabilities.values()) == pytest.approx(1, abs=1e-3)
    line = "{1:.1%}  {0}".format(*max(probabilities.items(), key=lambda pair: pair[1]))
    assert command("play", f"minigrid.play.log={tmp_path}") == 0
    assert line in capsys.readouterr().out and line in (tmp_path / "report.html").read_text()
