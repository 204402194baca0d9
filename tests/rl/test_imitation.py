"""The built-in imitation methods, on random play against the real server."""

import asyncio
import json
from dataclasses import replace
from random import Random

import pytest
import torch

from minigrid_agentloop import StopReason, Task
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.episode.play import Rules, play
from minigrid_agentloop.episode.sequences import to_sequences
from minigrid_agentloop.errors import ConfigError, RunError
from minigrid_agentloop.launcher.checks.imitation import advice_without_signal
from minigrid_agentloop.policies.random import RandomPolicy
from minigrid_agentloop.rl import hindsight
from minigrid_agentloop.rl.imitation import Imitation
from minigrid_agentloop.rl.metrics import has_reached_its_target
from minigrid_agentloop.rl.ways import Ways
from minigrid_agentloop.server.levels import start_level
from minigrid_agentloop.storage.hook_variables import HookVariables
from minigrid_agentloop.training.replayer import Replayer
from minigrid_agentloop.training.scoring import unclipped_where_imitated
from tests.policies.test_openai import endpoint, says
from tests.support.credit import episode
from tests.support.playing import make_settings
from tests.support.servers import ROOT, free_port

MOVES = ["turn left", "turn right", "go forward", "pickup", "drop", "toggle"]


class Study:
    """Random groups on a level, and what one method makes of them."""

    def __init__(self, url, method, level, turns, tasks=4, tokenizer=None, **sections):
        self.settings = make_settings(
            levels=[level],
            imitation={"weights": {method: 1}, "max_turns": 9999},
            episode={"max_turns": turns},
            **sections,
        )
        self.rules = Rules.from_settings(self.settings, tokenizer)
        with asyncio.Runner() as runner:
            server = EnvServer(url, self.settings.env)
            replayer = Replayer(server, self.rules, self.settings)
            self.groups = [
                [runner.run(self._play(server, Task(level, seed, "train"), draw)) for draw in range(4)]
                for seed in range(tasks)
            ]
            imitation = Imitation(self.settings, lambda *arguments: runner.run(replayer.play(*arguments)))
            try:
                imitation.find(self.groups, step=1)
            finally:
                runner.run(server.pool.close())
        self.found = imitation.lessons()[method]
        self.metrics = {name.rpartition("/")[2]: value for name, value in imitation.metrics.items()}

    async def _play(self, server, task, draw):
        with server.environment("events") as env:
            return await play(task, env, RandomPolicy(self.rules.prompt_format, draw, MOVES), self.rules)


def stock_ending(found):
    """What minigrid itself says of these moves: the reward, and whether the last of them ended the level."""
    env = start_level(found.task.level, found.task.seed)
    for move in found.moves:
        _, reward, ended, _, _ = env.step(MOVES.index(move.command))
    return reward > 0, ended


@pytest.mark.parametrize("seed", range(20))
def test_a_way_is_connected_and_no_other_is_shorter(seed):
    chance = Random(seed)
    walks = ["a" + "".join(chance.choices("abcdefgh", k=chance.randint(1, 8))) for _ in range(3)]
    edges = {walk[place : place + 2] for walk in walks for place in range(len(walk) - 1)}
    distance = {"a": 0}
    for steps in range(8):
        for first, second in edges:
            if distance.get(first) == steps:
                distance.setdefault(second, steps + 1)
    group = [episode(walk, 0) for walk in walks]
    for turn in (turn for each in group for turn in each.turns):
        way = "".join(each.state for each in Ways(group).ending_with(turn))
        assert way[0] == "a" and len(way) == distance[turn.state] + 1
        assert all(way[place : place + 2] in edges for place in range(len(way) - 1))


def test_a_shortcut_wins_and_is_shorter_than_the_wins_that_it_comes_from(server_url):
    study = Study(server_url, "shortcut", "Empty-Random-5x5", turns=40)
    fewest = {group[0].task: min([len(e.turns) for e in group if e.success], default=0) for group in study.groups}
    assert [found.task for found in study.found] == [task for task in fewest if fewest[task]] != []
    assert all(stock_ending(found) == (True, True) and len(found.turns) <= fewest[found.task] for found in study.found)
    assert study.metrics["steps"] == sum(found.steps for found in study.found) < sum(fewest.values())


@pytest.mark.slow
def test_a_shortcut_that_the_server_does_not_confirm_is_dropped(server_url):
    """A state's hash does not say that the first half of a mission is done, so a way may skip that half."""
    study = Study(server_url, "shortcut", "GoToSeqS5R2", turns=60, tasks=12)
    assert 0 < len(study.found) < sum(any(each.success for each in group) for group in study.groups)
    assert all(stock_ending(found) == (True, True) for found in study.found)


@pytest.mark.parametrize("level", ["DoorKey-8x8", "LavaCrossingS9N2"])
def test_a_frontier_wastes_no_move_and_ends_alive(server_url, level):
    study = Study(server_url, "frontier", level, turns=30)
    assert len(study.found) > 2
    for found in study.found:
        states = [turn.state for turn in found.turns]
        assert len(set(states)) == len(states) and not any(move.wasted for move in found.moves)
        assert found.stop_reason is StopReason.TURN_LIMIT and stock_ending(found) == (False, False)


def test_a_hindsight_mission_is_new_is_fulfilled_and_names_what_the_level_has_named(server_url):
    hindsight.word_pairs.clear()
    study = Study(server_url, "hindsight", "PutNextLocal", turns=6, tasks=12, env={"actions": "skills"})
    missions = {group[0].task.seed: group[0].mission for group in study.groups}
    assert len(study.found) > 3
    for found in study.found:
        _, _, *moved, _, _, _, colour, kind = found.mission.split()
        assert found.success and found.mission != missions[found.task.seed]
        assert f"pick up {' '.join(moved)}" in [move.command for move in found.moves]
        assert found.moves[-1].command.startswith(("put next to", "drop"))
        assert all(name in " ".join(missions.values()) for name in (" ".join(moved), f"{colour} {kind}"))


def test_hindsight_gives_no_mission_that_the_level_never_would(server_url):
    study = Study(server_url, "hindsight", "GoToRedBall", turns=20)
    assert any(move.fulfilled for group in study.groups for each in group for move in each.moves)
    assert study.found == []


def test_the_teacher_wins_from_where_the_student_stood_and_only_its_replies_are_trained(server_url, tokenizers):
    study = Study(
        server_url, "teacher", "GoToLocal", turns=20, tokenizer=tokenizers["smollm2"], prompt={"constrained": True}
    )
    failures = {group[0].task: next(e for e in group if not e.success) for group in study.groups}
    assert len(study.found) > 2 and any(not found.turns[0].reply.trained for found in study.found)
    for found in study.found:
        kept = sum(not turn.reply.trained for turn in found.turns)
        assert found.moves[:kept] == failures[found.task].moves[:kept] and stock_ending(found) == (True, True)
        (sequence,) = to_sequences(found, study.rules.prompt_format)
        assert [place for place, _ in sequence.allowed_ids] == [p for p, bit in enumerate(sequence.mask) if bit]
        assert all(sequence.response_ids[place] in allowed for place, allowed in sequence.allowed_ids)


def test_a_teacher_behind_an_endpoint_is_imitated_in_the_students_words(server_url):
    def follows_the_wall(asked):
        is_blocked = "In front: wall" in asked["messages"][-1]["content"]
        return says(f"Let me see.\nAction: {'turn right' if is_blocked else 'go forward'}")

    with endpoint(follows_the_wall) as (url, _):
        teacher = {"policy": "openai", "model": "any", "base_url": url}
        study = Study(server_url, "teacher", "Empty-5x5", turns=16, eval=teacher)
    assert study.found and all(stock_ending(found) == (True, True) for found in study.found)
    taught = {turn.reply.text for found in study.found for turn in found.turns if turn.reply.trained}
    assert taught == {"turn right", "go forward"}


def test_a_teacher_that_cannot_be_reached_stops_the_run(server_url):
    teacher = {"policy": "openai", "model": "any", "base_url": f"http://127.0.0.1:{free_port()}/v1", "retries": 0}
    with pytest.raises(RunError, match=r"teacher finished none.*endpoint failed"):
        Study(server_url, "teacher", "GoToLocal", turns=4, eval=teacher)


def own(path, **limits):
    settings = make_settings(imitation={"functions": {"own": path}, "weights": {"own": 1}, **limits})
    return Imitation(settings, play_drafts=None)


def winner(states):
    return episode(states, 1, stop_reason=StopReason.SUCCESS)


def test_the_store_keeps_the_newest_within_its_limits_also_across_a_checkpoint():
    best = f"{ROOT}/examples/imitate_best.py:best"
    before, after = (own(best, replay_steps=3, max_turns=4) for _ in range(2))
    variables = HookVariables([], imitation=before.store)
    for step, states in enumerate(["ab", "cd", "ef"], start=1):
        before.find([[winner(states), episode("a", 0)]], step)
    assert before.lessons() == {"own": [winner("ef"), winner("cd")]}
    HookVariables([], imitation=after.store).restore(json.loads(json.dumps(variables.save())))
    after.find([[episode("a", 0)]], step=5)
    assert after.lessons() == {"own": [winner("ef")]}


def test_a_function_with_a_weight_of_0_is_not_called():
    settings = make_settings(imitation={"functions": {"own": "math:sqrt"}, "weights": {"own": 0}})
    imitation = Imitation(settings, play_drafts=None)
    imitation.find([[winner("a")]], step=1)
    assert imitation.lessons() == imitation.metrics == {}


@pytest.mark.parametrize(("body", "complaint"), [("groups", "a list of episodes"), ("groups[1]", "held out")])
def test_a_broken_imitation_function_stops_the_run(tmp_path, body, complaint):
    (tmp_path / "own.py").write_text(f"def f(groups):\n return {body}")
    with pytest.raises(RunError, match=f"minigrid.imitation.functions.own=.*{complaint}"):
        own(f"{tmp_path}/own.py:f").find([[winner("a")], [replace(winner("a"), task=Task("A", 0, "val"))]], step=1)


@pytest.mark.parametrize(
    ("sections", "complaint"),
    [
        ({"prompt": {"format": "thought"}}, "thought"),
        ({"prompt": {"thinking": True}}, "thought"),
        ({"attempts": {"count": 2}}, "attempts"),
        ({"levels": ["MemoryS7"]}, "guess"),
    ],
)
def test_a_shortcut_that_could_not_be_right_is_refused(sections, complaint):
    with pytest.raises(ConfigError, match=complaint):
        make_settings(imitation={"weights": {"shortcut": 1}}, **sections)


@pytest.mark.parametrize(
    ("sections", "override"),
    [
        ({"levels": ["DoorKey-8x8"]}, "weights.frontier=1 minigrid.imitation.weights.shortcut=1."),
        ({"levels": ["PutNextLocal"], "env": {"actions": "skills"}}, "weights.hindsight=1."),
        ({"levels": ["MemoryS7"]}, "weights.teacher=1."),
        ({"prompt": {"format": "thought"}}, "weights.teacher=1."),
        ({"attempts": {"count": 2}}, "minigrid.levels."),
    ],
)
def test_a_run_without_signal_is_told_a_method_that_suits_it(sections, override):
    assert advice_without_signal(make_settings(**sections)).endswith(override)


@pytest.mark.parametrize(("rates", "reached"), [((1, 0.95), True), ((1, 0.9), False), ((), False)])
def test_a_run_stops_when_every_level_is_at_its_target(rates, reached):
    metrics = {f"val/level {number}/success": rate for number, rate in enumerate(rates)} | {"val/stop/success": 0.5}
    assert has_reached_its_target(metrics, make_settings(stop_at=0.95)) == reached
    assert not has_reached_its_target(metrics, make_settings())


def test_only_imitated_rows_escape_the_clip():
    def rows(*values):
        return torch.nested.as_nested_tensor([torch.tensor(row) for row in values], layout=torch.jagged)

    old = rows([-1.0, -2.0], [-3.0, 0.0, -4.0], [-5.0])
    present = torch.tensor([-0.5, -0.25, -0.125, -0.75, -1.5])
    result = unclipped_where_imitated(old, rows([1, 1], [1, 0, 1], [1]), torch.tensor([False, True, False]), present)
    assert [row.tolist() for row in result.unbind()] == [[-1, -2], [-0.125, 0, -0.75], [-5]]
