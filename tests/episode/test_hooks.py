"""A user's observation function and parser, and what they and reward parts are told of the state."""

import pytest

from minigrid_agentloop import Task, evaluate, read_episodes
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.compose import load_config
from minigrid_agentloop.config.declaration import Role
from minigrid_agentloop.episode.play import play
from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.episode.record import from_record, to_record
from minigrid_agentloop.episode.sequences import to_sequences
from minigrid_agentloop.errors import ConfigError, RunError
from minigrid_agentloop.files import append_jsonl, read_jsonl
from minigrid_agentloop.policies.bot import BotPolicy
from minigrid_agentloop.storage.inheritance import inherit, settings_from
from tests.support import commands
from tests.support.playing import TASK, Scripted, Slides, make_rules, make_settings, play_on
from tests.support.servers import ROOT

PARSE = f"{ROOT}/examples/lff.py:parse"
COMPACT = f"{ROOT}/examples/lff.py:compact"
LFF = {"parser": PARSE, "observation": COMPACT, "example_actions": [*"LRFPDT", "LFF"]}
LFF_OVERRIDES = [
    f"minigrid.prompt.parser={PARSE}",
    f"minigrid.prompt.observation={COMPACT}",
    "minigrid.prompt.example_actions=[L,R,F,P,D,T,LFF]",
]
EMPTY = Task("Empty-5x5", 0)
TRUST = "minigrid.eval.trust_remote_code=true"


async def played(url, task, policy=None, tokenizer=None, **sections):
    async with EnvServer(url, make_settings(**sections).env) as server:
        return await play_on(server, task, make_rules(tokenizer, **sections), policy)


def hook(folder, body):
    (folder / "own.py").write_text(f"def own(given):\n    {body}\n")
    return f"{folder}/own.py:own"


async def test_info_is_the_state_before_the_turn_and_is_read_back(server_url, tmp_path):
    policy = Scripted("go forward", "go forward", "turn right", "go forward")
    episode = await played(server_url, EMPTY, policy)
    assert [turn.info["position"] for turn in episode.turns] == [(1, 1), (2, 1), (3, 1), (3, 1), (3, 2)]
    assert episode.turns[3].info == {"position": (3, 1), "direction": 1, "carrying": None}
    assert "position" not in str(policy.prompts[-1].messages)
    append_jsonl(tmp_path / "episodes.jsonl", [to_record(episode)])
    assert next(read_episodes(tmp_path / "episodes.jsonl")).turns == episode.turns


async def test_info_is_empty_for_other_games_and_old_logs():
    episode = await play(TASK, Slides("ab"), Scripted("done"), make_rules())
    old = next(read_episodes(ROOT / "tests/stored/release-0.1/train/episodes.jsonl"))
    assert episode.turns[0].info == from_record(to_record(episode)).turns[0].info == old.turns[0].info == {}


@pytest.mark.parametrize(("level", "actions"), [("PutNextLocal", "skills"), ("BALROG-putnext", "primitive")])
async def test_info_names_what_is_carried(server_url, level, actions):
    rules = make_rules(env={"actions": actions})
    async with EnvServer(server_url, make_settings(env={"actions": actions}).env) as server:
        with server.environment("advice") as env:
            episode = await play(Task(level, 1), env, BotPolicy(rules.prompt_format), rules)
    first, *_, last = (turn.info for turn in episode.turns)
    assert first["carrying"] is None and last["carrying"] in episode.mission


async def test_the_count_bonus_pays_most_for_a_new_cell(server_url):
    reward = {"functions": {"count": f"{ROOT}/examples/count_bonus.py:count_bonus"}, "weights": {"count": 1}}
    replies = ["go forward", "go forward", "turn right", "go forward"]
    plain = await played(server_url, EMPTY, Scripted(*replies))
    episode = await played(server_url, EMPTY, Scripted(*replies), reward=reward)
    bonuses = [ours.reward - theirs.reward for ours, theirs in zip(episode.turns, plain.turns, strict=True)]
    assert bonuses == pytest.approx([1, 1, 0.5**0.5, 1, 0])


async def test_lff_changes_what_is_read_played_and_trained_on(server_url, tokenizers):
    tokenizer = tokenizers["smollm2"]
    policy = Scripted("go forward", "FFR", "FFL")
    episode = await played(server_url, EMPTY, policy, tokenizer, prompt=LFF)
    assert episode.success and [len(turn.moves) for turn in episode.turns] == [0, 3, 2]
    view = "green goal F2 R2; wall F3 R0; wall F4 R0; wall F5 R0; wall F6 R0"
    assert episode.turns[1].observation == f"Your reply held no single clear action, so nothing happened.\n{view}"
    assert "(L; R; F; P; D; T; LFF)" in policy.prompts[0].messages[0]["content"]
    (sequence,) = to_sequences(episode, make_rules(tokenizer, prompt=LFF).prompt_format)
    assert sequence.prompt_ids == policy.prompts[0].token_ids and view in tokenizer.decode(sequence.prompt_ids)


async def test_a_max_actions_above_one_still_cuts():
    game = Slides("abc")
    episode = await play(TASK, game, Scripted("LFF"), make_rules(prompt={"parser": PARSE, "max_actions": 2}))
    assert game.commands == ["turn left", "go forward", "turn left"]
    assert episode.turns[1].notice == "Only your first 2 actions were taken."


async def test_a_parser_of_skills_gives_one_legal_skill(server_url, tmp_path):
    sections = {"prompt": {"parser": hook(tmp_path, "return given.split('+')")}, "episode": {"max_turns": 2}}
    policy = Scripted("open red door", "explore+explore")
    episode = await played(server_url, Task("GoToLocal", 1), policy, env={"actions": "skills"}, **sections)
    assert [len(turn.moves) for turn in episode.turns] == [0, 1]


@pytest.mark.parametrize(
    ("key", "body", "problem"),
    [
        ("parser", "raise TimeoutError", "raised TimeoutError"),
        ("parser", "return 'drop'", "must give a list"),
        ("parser", "return ['jump']", "'jump', which is no command"),
        ("observation", "return given.info['position']", "raised KeyError"),
        ("observation", "return None", "must give a str"),
    ],
)
async def test_a_broken_hook_stops_the_run(tmp_path, key, body, problem):
    rules = make_rules(prompt={key: hook(tmp_path, body)})
    with pytest.raises(RunError, match=f"prompt.{key}=.*own.py:own.*GoToObj.*{problem}"):
        await play(TASK, Slides("ab"), Scripted("drop"), rules)


async def test_what_writes_replies_uses_the_examples_or_is_refused(server_url):
    episode = await played(server_url, TASK, prompt=LFF)
    assert {turn.reply.text for turn in episode.turns} == set(LFF["example_actions"])
    assert make_rules(prompt=LFF).prompt_format.write_reply(["turn right", "drop"]) == "RD"
    with pytest.raises(ConfigError, match=r"pickup.*example_actions"):
        BotPolicy(make_rules(prompt=LFF | {"example_actions": [*"LRF"]}).prompt_format)
    with pytest.raises(ConfigError, match="finds no command in 'X'"):
        await played(server_url, TASK, prompt=LFF | {"example_actions": ["X"]})
    for other in ({"constrained": True}, {"format": "tool"}):
        with pytest.raises(ConfigError, match="parser=null"):
            make_settings(prompt=LFF | other)


@pytest.mark.parametrize("key", ["parser", "observation"])
@pytest.mark.parametrize("role", [Role.INHERITED, Role.EXPORTED, Role.WARM_START, Role.FROM_DEMOS])
@pytest.mark.slow
def test_a_stored_hook_is_neither_run_nor_left_out_unasked(key, role):
    settings = make_settings(prompt={key: "/gone/theirs.py:own"})
    stored = {"command": "train", "minigrid": settings.model_dump(mode="json")}
    assert PromptFormat(settings).instructions  # an export's card needs these, and does not load the file
    with pytest.raises(ConfigError, match=f"prompt.{key}.*{TRUST}"):
        inherit(load_config(["~recipe"]), stored, role, print)
    with pytest.raises(ConfigError, match=TRUST):
        settings_from(load_config(["~recipe"]), stored, print)
    for override, path in [(TRUST, "/gone/theirs.py:own"), (f"minigrid.prompt.{key}=mine.py:own", "mine.py:own")]:
        taken = inherit(load_config(["~recipe", override]), stored, role, print)
        assert getattr(taken.settings.prompt, key) == path


@pytest.mark.slow
def test_the_commands_and_evaluate_follow_the_hooks(server_url, tmp_path, capsys):
    where = [f"minigrid.env.url={server_url}", "minigrid.rows.val=2"]
    summary = evaluate(lambda messages: "FFRFF", "Empty-5x5", 2, overrides=[*where, *LFF_OVERRIDES])
    assert summary["levels"]["Empty-5x5"]["successes"] == 2

    demos = ["demos", *where, "minigrid.levels=GoToObj", "minigrid.demos.episodes=3", "minigrid.prompt.max_actions=3"]
    assert commands.command(*demos, *LFF_OVERRIDES, f"minigrid.out_dir={tmp_path}/demos") == 0
    turns = [turn for episode in read_jsonl(tmp_path / "demos/episodes.jsonl") for turn in episode["turns"]]
    assert all(turn["trained"] and "wall F" in turn["observation"] for turn in turns)
    assert max(len(turn["reply"]) for turn in turns) in (2, 3)

    assert commands.command("play", *where, f"minigrid.play.log={tmp_path}/demos") == 0  # a replay runs no code
    again = ["demos", f"minigrid.demos.source={tmp_path}/demos", f"minigrid.out_dir={tmp_path}/again"]
    assert commands.command(*again) == 2 and TRUST in capsys.readouterr().err
    assert commands.command(*again, TRUST, "minigrid.prompt.observation=null") == 2
    assert commands.command(*again, TRUST) == 0
