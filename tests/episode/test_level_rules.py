"""What the model is told of each level in a mix."""

import shutil
from pathlib import Path

import pytest
import yaml

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.settings import Settings
from minigrid_agentloop.episode.actions import COMMANDS, MOVES
from minigrid_agentloop.episode.play import Rules
from minigrid_agentloop.episode.record import from_record, to_record
from minigrid_agentloop.episode.sequences import to_sequences
from minigrid_agentloop.episode.types import LevelRules, Task
from minigrid_agentloop.policies.random import RandomPolicy
from minigrid_agentloop.storage.trained import read_note
from tests.support.playing import Scripted, make_rules, make_settings, play_on

OBSTACLES, DOOR, PLAIN = (Task(level, 0) for level in ("Dynamic-Obstacles-8x8", "GoToDoor-6x6", "GoToObj"))
AS_RELEASED = """\
You are in a grid world. Complete the mission in as few steps as you can.
You see only what is ahead and to the sides. Places are counted in cells from where you stand.

Actions:
turn left, turn right: turn on the spot
go forward: move one cell, unless a wall, an object or a shut door is in front
pickup: take the object in front; you can carry one
drop: put what you carry on the empty cell in front
toggle: open or shut the door in front, or open a box; a locked door needs the key of its color
done: do nothing, or say that you have arrived

To go to something, stand next to it and face it. Step onto a goal. Never step on lava.

Reply with one action and nothing else."""
SHORT = {"max_turns": 2}


@pytest.fixture
async def server(server_url):
    async with EnvServer(server_url, make_settings().env) as server:
        yield server


async def prompts_of(server, task, rules, *replies):
    policy = Scripted(*replies or ["turn left"])
    episode = await play_on(server, task, rules, policy)
    assert episode.error is None
    return episode, policy.prompts


def system(prompts):
    return prompts[0].messages[0]["content"]


async def test_each_level_of_a_mix_is_told_its_own_rules_and_moves(server):
    rules = make_rules(episode=SHORT)
    obstacles, door, plain = [system((await prompts_of(server, task, rules))[1]) for task in (OBSTACLES, DOOR, PLAIN)]
    assert "The balls move" in obstacles and "unless a wall" not in obstacles
    assert not any(command in obstacles for command in COMMANDS[3:])
    assert "You lose by `done` anywhere else" in door and "do nothing" not in door
    assert plain == AS_RELEASED


async def test_a_move_that_the_level_lacks_is_an_invalid_action(server):
    episode, prompts = await prompts_of(server, OBSTACLES, make_rules(episode=SHORT), "done", "turn right")
    assert [move.command for move in episode.moves] == ["turn right"]
    assert "Choose from: turn left, turn right, go forward.\n" in prompts[1].text
    _, prompts = await prompts_of(server, OBSTACLES, make_rules(episode=SHORT, prompt={"constrained": True}))
    assert prompts[0].choices == COMMANDS[:3]


@pytest.mark.parametrize("form", ["action", "tool"])
async def test_a_logged_episode_is_trained_on_with_the_prompt_that_it_had(server, tokenizers, form):
    tokenizer = tokenizers["qwen2.5"]
    rules = make_rules(tokenizer, episode={"max_turns": 1}, prompt={"format": form})
    for task in (OBSTACLES, PLAIN):
        episode, (prompt,) = await prompts_of(server, task, rules, rules.prompt_format.write_reply(["turn left"]))
        (sequence,) = to_sequences(from_record(to_record(episode)), rules.prompt_format)
        assert sequence.prompt_ids == prompt.token_ids
        assert ("toggle" in tokenizer.decode(prompt.token_ids)) == (task is PLAIN)
        assert len(prompt.tools) == (form == "tool") * (7 if task is PLAIN else 3)


async def test_a_model_of_an_earlier_release_keeps_its_prompt(server, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/release-0.1/merged", tmp_path / "model")
    note = yaml.safe_load((folder / "minigrid.yaml").read_text())
    note["minigrid"] |= {"prompt": {"instructions": None}, "memory": {}, "attempts": {}}
    (folder / "minigrid.yaml").write_text(yaml.safe_dump(note))
    rules = Rules.from_settings(Settings.parse(read_note(str(folder))["minigrid"]))
    episode, prompts = await prompts_of(server, OBSTACLES, rules, "done")
    assert system(prompts) == AS_RELEASED and episode.moves[0].command == "done"


async def test_random_play_says_done_where_that_is_how_to_win(server):
    rules = make_rules(episode={"max_turns": 12})
    said = {}
    for level in (OBSTACLES.level, DOOR.level, PLAIN.level):
        policy = RandomPolicy(rules.prompt_format, 0, MOVES)
        episodes = [await play_on(server, Task(level, seed), rules, policy) for seed in range(6)]
        said[level] = {turn.reply.text for episode in episodes for turn in episode.turns}
    assert said[OBSTACLES.level] == set(COMMANDS[:3]) and "done" in said[DOOR.level] and said[PLAIN.level] == set(MOVES)


def test_own_instructions_take_the_rules_as_text():
    wording = make_rules(prompt={"instructions": "Go.\n{actions}\n{rules}\nNow."}).prompt_format
    told = wording.for_level(LevelRules(r"Say {reply_format} \1.", ("turn left",)))
    assert told.instructions == "Go.\nturn left: turn on the spot\nThis level's rules: Say {reply_format} \\1.\nNow."
    assert wording.instructions.endswith("arrived\nNow.")
