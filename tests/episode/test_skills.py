"""Skills through the play function, the parser and the commands."""

import json
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.episode.parsing import parse_skill
from minigrid_agentloop.episode.record import from_record, to_record
from minigrid_agentloop.episode.types import Task
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.evaluation.replay import frames_of
from minigrid_agentloop.files import read_jsonl
from tests.support.commands import command, evaluate
from tests.support.playing import Scripted, make_rules, make_settings, play_on
from tests.support.proxy import Proxy
from tests.support.servers import other_server

SKILLS = {"actions": "skills"}
skills = st.sampled_from(["explore", "drop"]) | st.builds(
    "{} {} {}{}".format,
    st.sampled_from(["go to", "pick up", "open", "put next to"]),
    st.sampled_from(["red", "purple"]),
    st.sampled_from(["ball", "door", "key"]),
    st.sampled_from(["", " 2", " 12"]),
)
WRAPPINGS = ["{}", "**{}.**", "Thought: go to red box\nAction: {}", "<think>drop</think>{}", '{{"action": "{}"}}']


@given(skills, st.sampled_from(WRAPPINGS))
def test_a_skill_is_read_however_it_is_wrapped(skill, wrapping):
    assert parse_skill(wrapping.format(skill)) == skill


@given(skills, skills, st.sampled_from(["{}\n{}", "{} or {}", "Action: {}, {}", "Action: {}\nAction: {}"]))
def test_two_skills_are_no_answer(first, second, joined):
    assert first == second or parse_skill(joined.format(first, second)) is None


@pytest.mark.parametrize(
    ("reply", "meant"),
    [
        ("Pickup the red ball 2", "pick up red ball 2"),
        ("put it next to the closed blue door", "put next to blue door"),
        ("open blue door (open, on your left)", "open blue door"),
        ("Action: open the open blue door", "open blue door"),
        ("I see no key.\nexplore", "explore"),
        ("do not go to red ball", None),
        ("put red ball next to blue key", None),
        ("Action: explore\nWait, that is wrong.", None),
        ("go to red ball (or blue key)", None),
        ("", None),
    ],
)
def test_other_wordings(reply, meant):
    assert parse_skill(reply) == meant


def test_a_reply_that_was_cut_may_have_lost_its_number():
    assert parse_skill("go to red ball", cut_off=True) is None


@pytest.mark.parametrize(
    "section",
    [{"prompt": {"max_actions": 2}}, {"episode": {"on_unreadable": "forward"}}, {"env": {"text_style": "balrog"}}],
)
def test_a_setting_that_skills_cannot_follow_is_named(section):
    ((name, values),) = section.items()
    with pytest.raises(ConfigError, match=f"skills need minigrid.{name}.{next(iter(values))}="):
        make_settings(**section | {"env": SKILLS | section.get("env", {})})


async def test_a_skill_that_is_not_listed_is_an_invalid_action(server_url):
    policy, rules = Scripted("drop", "explore"), make_rules(env=SKILLS, episode={"max_turns": 2})
    async with EnvServer(server_url, make_settings(env=SKILLS).env) as server:
        episode = await play_on(server, Task("GoTo", 0), rules, policy)
    assert [turn.readable for turn in episode.turns] == [False, True] and episode.reward_parts["format"] == -0.5
    assert "not one of the listed actions" in episode.turns[1].observation
    assert "put next to THING" in policy.prompts[0].messages[0]["content"]


async def test_an_episode_outlives_lost_connections_and_is_replayed_from_its_record(server_url):
    settings, task = make_settings(env=SKILLS), Task("BossLevel", 3)
    rules = make_rules(env=SKILLS, episode={"max_turns": 12})
    async with EnvServer(server_url, settings.env) as server:
        clean = await play_on(server, task, rules)
        frames = await frames_of(server, from_record(json.loads(json.dumps(to_record(clean)))))
    assert len(frames) == 13 and from_record(to_record(clean)).steps == clean.steps > 12

    answers = count()

    def fate(data):
        return "cut" if b'"legal_actions":[' in data and next(answers) in (4, 13) else "pass"

    async with Proxy(int(server_url.rpartition(":")[2]), fate) as proxy, EnvServer(proxy.url, settings.env) as server:
        assert await play_on(server, task, rules) == clean and proxy.counts["cut"] == 2


@pytest.mark.slow
async def test_a_server_without_skills_is_refused():
    with other_server("wordle") as running, pytest.raises(ConfigError, match="has no skills"):
        await EnvServer(running.url, make_settings(env=SKILLS).env).wake()


@pytest.mark.slow
def test_demonstrations_evaluation_and_a_report_that_keeps_the_two_kinds_apart(server_url, tmp_path):
    shared = [f"minigrid.env.url={server_url}", "minigrid.levels=PutNextLocal", "minigrid.rows.val=10"]
    with_skills = [*shared, "minigrid.env.actions=skills"]
    wanted = ["minigrid.demos.episodes=20", "minigrid.demos.noise=0.2", "minigrid.prompt.format=thought"]
    assert command("demos", *with_skills, *wanted, f"minigrid.out_dir={tmp_path}/demos") == 0
    turns = [turn for episode in read_jsonl(tmp_path / "demos/episodes.jsonl") for turn in episode["turns"]]
    assert all(turn["action"] for turn in turns) and {turn["trained"] for turn in turns} == {True, False}

    by_moves, moved = evaluate(tmp_path / "moves", *shared, "minigrid.eval.policy=bot")
    by_skills, played = evaluate(tmp_path / "skills", *with_skills, "minigrid.eval.policy=bot")
    figures = by_skills["PutNextLocal"]
    assert figures["success_rate"] == 1 and figures["bot_steps"] == by_moves["PutNextLocal"]["steps"]
    assert figures["steps"] > 2 * sum(len(episode["turns"]) for episode in played) / 10
    assert {episode["seed"] for episode in played} == {episode["seed"] for episode in moved}

    assert command("report", tmp_path / "moves", tmp_path / "skills", "--output", tmp_path / "report.html") == 0
    page = (tmp_path / "report.html").read_text()
    assert "<h3>PutNextLocal, with skills</h3>" in page and page.count(">the baseline<") == 2
