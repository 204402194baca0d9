import asyncio
import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrid_agentloop import Episode, Move, Reply, StopReason, Task, Turn, read_episodes
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.episode.play import play
from minigrid_agentloop.episode.record import to_record
from minigrid_agentloop.errors import ConfigError, RunError
from minigrid_agentloop.files import append_jsonl
from tests.support.playing import TASK, Scripted, Slides, make_rules, make_settings, play_on

WEIGHTS = make_settings().reward.weights
ACROSS_THE_ROOM = ["go forward", "go forward", "turn right", "go forward"]


@pytest.mark.parametrize(
    ("level", "replies", "sections", "reason", "turns"),
    [
        ("Empty-5x5", ACROSS_THE_ROOM, {}, StopReason.SUCCESS, 5),
        ("DistShift1", ["go forward"], {}, StopReason.FAILURE, 2),  # lava ends the level, and is no success
        ("Empty-5x5", ["turn left"], {}, StopReason.STEP_LIMIT, 100),
        ("Empty-5x5", ["turn left"], {"env": {"max_steps": 7}}, StopReason.STEP_LIMIT, 7),
        ("Empty-5x5", ["turn left"], {"episode": {"max_turns": 3}}, StopReason.TURN_LIMIT, 3),
        ("Empty-5x5", ["turn left"], {"episode": {"max_turns": 3, "train_max_turns": 2}}, StopReason.TURN_LIMIT, 3),
        ("Empty-5x5", ["gibberish"], {}, StopReason.TURN_LIMIT, 100),
        ("Nowhere", ["done"], {}, StopReason.ERROR, 0),
    ],
)
async def test_stop_reasons(server_url, level, replies, sections, reason, turns):
    async with EnvServer(server_url, make_settings(**sections).env) as server:
        episode = await play_on(server, Task(level, 0), make_rules(**sections), Scripted(*replies))
    assert (episode.stop_reason, len(episode.turns)) == (reason, turns)
    assert (episode.reward is None) == (reason is StopReason.ERROR)


async def test_reward_parts(server_url):
    policy = Scripted("what?", "drop", *ACROSS_THE_ROOM)
    async with EnvServer(server_url, make_settings().env) as server:
        episode = await play_on(server, Task("Empty-5x5", 0), make_rules(), policy)
    level = 1 - 0.9 * 6 / 100
    assert episode.reward_parts == pytest.approx({"success": 1, "level": level, "format": -1 / 7, "wasted": -1 / 6})
    assert episode.reward == pytest.approx(1 + 0.2 * level - 0.1 / 7)


async def test_the_training_cap_applies_to_training_tasks():
    rules = make_rules(episode={"train_max_turns": 2})
    assert len((await play(Task("x", 0, "train"), Slides("abcde"), Scripted("done"), rules)).turns) == 2


@pytest.mark.parametrize(
    ("option", "played", "notice"), [("tell", [], "nothing happened"), ("forward", ["go forward"], "go forward.")]
)
async def test_an_invalid_reply_costs_a_turn_and_is_told(option, played, notice):
    game, rules = Slides("abc"), make_rules(episode={"on_unreadable": option})
    episode = await play(TASK, game, Scripted("banana", "drop"), rules)
    assert game.commands == [*played, "drop", "drop"]
    assert notice in episode.turns[1].observation and "banana" not in episode.turns[1].observation
    assert "reply" not in episode.turns[2].observation
    assert [turn["action"] for turn in to_record(episode)["turns"]] == [None, "drop", "drop"]


async def test_several_actions_stop_at_the_limit_and_at_the_end():
    game = Slides("abc")
    episode = await play(TASK, game, Scripted("drop, toggle, done"), make_rules(prompt={"max_actions": 2}))
    assert game.commands == ["drop", "toggle", "drop"]
    assert episode.turns[1].observation == "Only your first 2 actions were taken.\nc"


async def test_a_policy_that_hangs_meets_the_deadline():
    class Silent:
        async def reply(self, prompt):
            await asyncio.Event().wait()

    episode = await play(TASK, Slides("ab"), Silent(), make_rules(episode={"timeout": 0.05}))
    assert episode.reward is None and "minigrid.episode.timeout" in episode.error


def turns(final_reward):
    flags = st.lists(st.tuples(st.booleans(), st.booleans()), max_size=30)
    return st.builds(
        lambda earlier, last: [
            *(Turn("", Reply(""), readable, (Move("drop", 0, wasted),)) for readable, wasted in earlier),
            Turn("", Reply(""), False, (Move("go forward", last, False),)),
        ],
        flags,
        final_reward,
    )


@given(won=turns(st.floats(0.001, 1)), lost=turns(st.sampled_from([0, -1])))
def test_the_defaults_never_rank_a_failure_above_a_success(won, lost):
    success = Episode(TASK, turns=won, stop_reason=StopReason.SUCCESS)
    failure = Episode(TASK, turns=lost, stop_reason=StopReason.FAILURE)
    for episode in (success, failure):
        make_rules().reward.score(episode)
        assert sum(turn.reward for turn in episode.turns) == pytest.approx(episode.reward)
    assert success.reward > failure.reward


def own_reward(tmp_path, body):
    (tmp_path / "mine.py").write_text(f"def score(episode):\n    return {body}\n")
    return make_rules(reward={"functions": {"own": f"{tmp_path}/mine.py:score"}, "weights": WEIGHTS | {"own": 2}})


async def test_a_users_function_is_a_part(tmp_path):
    episode = await play(TASK, Slides("abc"), Scripted("done"), own_reward(tmp_path, "len(episode.turns)"))
    assert episode.reward_parts["own"] == 3
    assert episode.reward == pytest.approx(1 + 0.2 + 2 * 3)


@pytest.mark.parametrize("body", ["[1, 0, 0.5]", "__import__('numpy').array([1, 0, 0.5])"])
async def test_a_part_may_give_a_number_for_each_turn(tmp_path, body):
    episode = await play(TASK, Slides("abc"), Scripted("done"), own_reward(tmp_path, body))
    assert episode.reward_parts["own"] == 1.5
    assert [turn.reward for turn in episode.turns] == pytest.approx([2, 0, 1 + 0.2 + 1])


@pytest.mark.parametrize("body", ["1 / 0", "float('nan')", "None", "'1'", "[1, 2]", "[float('inf')]", "[[1]]"])
async def test_a_broken_reward_function_stops_the_run(tmp_path, body):
    with pytest.raises(RunError, match=r"minigrid.reward.functions.own=.*mine.py:score, given .*GoToObj.*seed=1"):
        await play(TASK, Slides("a"), Scripted("done"), own_reward(tmp_path, body))


@pytest.mark.parametrize(
    ("reward", "complaint"),
    [
        ({"weights": WEIGHTS | {"sucess": 1}}, "Did you mean success"),
        ({"functions": {"own": "math:sqrt"}}, r"\+minigrid.reward.weights.own="),
        ({"functions": {"own": "math:sqr"}}, "Did you mean sqrt"),
        ({"functions": {"own": "no_such_module.f"}}, "cannot load"),
    ],
)
def test_bad_reward_settings_are_refused(reward, complaint):
    with pytest.raises(ConfigError, match=complaint):
        make_rules(reward=reward)


@pytest.mark.parametrize(
    "data",
    [
        "Caf\u00e9 {x}\n{reply_format}\n".encode(),
        codecs.BOM_UTF8 + "Caf\u00e9 {x}\r\n{reply_format}\r\n".encode(),
        "Caf\u00e9 {x}\r\n{reply_format}".encode("utf-16"),
    ],
)
def test_instructions_from_a_file_however_it_was_saved(tmp_path, data):
    (tmp_path / "say.txt").write_bytes(data)
    rules = make_rules(prompt={"instructions_file": str(tmp_path / "say.txt")})
    assert rules.prompt_format.instructions == "Caf\u00e9 {x}\nReply with one action and nothing else."


@pytest.mark.parametrize(("data", "complaint"), [(b" \n", "empty"), (b"Caf\xe9", "UTF-8"), (b"x" * 70_000, "limit")])
def test_unusable_instruction_files_are_refused(tmp_path, data, complaint):
    (tmp_path / "say.txt").write_bytes(data)
    with pytest.raises(ConfigError, match=complaint):
        make_rules(prompt={"instructions_file": str(tmp_path / "say.txt")})


async def test_a_log_opens_whole_even_with_a_torn_last_line(tmp_path):
    episode = await play(TASK, Slides(["a\u2028b", "c", "d"]), Scripted("\U0001f914\n", "drop"), make_rules())
    path = tmp_path / "episodes.jsonl"
    append_jsonl(path, [to_record(episode)] * 2)
    path.write_text(path.read_text() + '{"level": "GoT')
    assert list(read_episodes(path)) == [episode, episode]
    path.write_text(path.read_text() + "\n")
    with pytest.raises(ConfigError, match="line 3"):
        list(read_episodes(path))
