"""What an endpoint adds to a reply, wants back or will not take is never the model's mistake."""

import json

import pytest

from minigrid_agentloop import load_episodes, read_episodes
from minigrid_agentloop.episode.play import Rules, play
from minigrid_agentloop.episode.record import to_record
from minigrid_agentloop.files import append_jsonl
from minigrid_agentloop.policies.openai import OpenAiPolicy
from tests.policies.test_openai import calls, endpoint, refuses, says
from tests.support.playing import TASK, Scripted, Slides, make_rules, make_settings

TOOL = {"format": "tool"}
LEFT = {"name": "turn_left", "arguments": "{}"}


async def played(*script, texts="abc", request_args=None, **sections):
    """The episode, the bodies of its requests, and the policy."""
    with endpoint(*script) as (url, requests):
        options = {"base_url": url, "retries": 0, "request_args": request_args or {}}
        settings = make_settings(**sections).with_values({f"eval.{name}": value for name, value in options.items()})
        async with OpenAiPolicy("m", "sesame-4711", settings, print) as policy:
            episode = await play(TASK, Slides(texts), policy, Rules.from_settings(settings))
    return episode, [body for _, _, body in requests], policy


def with_fields(answer, **fields):
    answer[1]["choices"][0]["message"] |= fields
    return answer


@pytest.mark.parametrize("context", [{}, {"max_turns": 1}])
async def test_a_call_goes_back_as_it_was_given(context):
    given = []

    def strict(body):
        if [message for message in body["messages"] if message["role"] == "assistant"] != given:
            return 400, {"error": "A call lacks its signature."}, {}
        turn = len(given)
        call = {"id": f"id{turn}", "type": "function", "function": LEFT, "extra_content": {"signature": turn}}
        given.append({"role": "assistant", "content": "On.", "reasoning_content": "Hm." * turn, "tool_calls": [call]})
        return with_fields(calls(), **given[-1], annotations=[], audio=None)

    episode, bodies, _ = await played(strict, prompt=TOOL, context=context)
    assert episode.success
    assert [message["tool_call_id"] for message in bodies[-1]["messages"] if message["role"] == "tool"] == [
        "id0",
        "id1",
    ]


@pytest.mark.parametrize("arguments", ["null", " ", "", "{}", "[]", '""', None, {}, []])
async def test_no_arguments_however_they_are_spelt(arguments):
    episode, bodies, _ = await played(calls(LEFT | {"arguments": arguments}), prompt=TOOL)
    assert [move.command for move in episode.moves] == ["turn left"] * 3
    assert bodies[-1]["messages"][2]["tool_calls"][0]["function"] == LEFT


async def test_a_call_that_the_endpoint_passes_on_as_text_is_played_and_goes_back_as_text():
    text = "I will turn.\n<function=turn_left>\n</function>\n</tool_call>"
    episode, bodies, _ = await played(says(text), prompt=TOOL, texts="ab")
    assert [move.command for move in episode.moves] == ["turn left"] * 2
    assert bodies[-1]["messages"][2:] == [{"role": "assistant", "content": text}, {"role": "user", "content": "b"}]


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Action: drop sesame-4711"},
        {"reasoning": "Action: drop sesame-4711"},
        {"content": [{"thinking": [{"text": "Action: drop sesame-4711"}]}, {"text": "toggle"}]},
    ],
)
async def test_reasoning_is_logged_and_neither_played_nor_sent_back(tmp_path, fields):
    episode, bodies, _ = await played(with_fields(says("toggle"), **fields))
    append_jsonl(tmp_path / "episodes.jsonl", [to_record(episode)])
    (logged,) = read_episodes(tmp_path / "episodes.jsonl")
    assert {(turn.reply.reasoning, turn.moves[0].command) for turn in logged.turns} == {("Action: drop ***", "toggle")}
    assert bodies[-1]["messages"][2] == {"role": "assistant", "content": "toggle"}


def thinker(needs, window=10**6):
    def answer(body):
        limit = body["max_tokens"]
        if limit > window:
            return 400, {"error": "That is over the window."}, {}
        completion = says("done") if limit >= needs else says(None, "length")
        completion[1]["usage"]["completion_tokens"] = min(limit, needs)
        return completion

    return answer


@pytest.mark.parametrize(
    ("model", "prompt", "limits", "cut_off"),
    [
        (thinker(5000), {}, [2048, 4096, 8192], False),
        (thinker(10**5), {}, [2048, 4096, 8192, 16384], True),
        (thinker(5000, window=5000), {}, [2048, 4096, 8192], True),
        (thinker(5000), {"max_reply_tokens": 100}, [100], True),
    ],
)
async def test_a_model_that_thinks_unasked_is_given_more_room(model, prompt, limits, cut_off):
    episode, bodies, _ = await played(model, texts="a", prompt=prompt)
    assert [body["max_tokens"] for body in bodies] == limits
    assert (episode.turns[0].reply.cut_off, episode.success) == (cut_off, not cut_off)


@pytest.mark.parametrize(
    ("prompt", "request_args", "sent"),
    [
        ({}, {}, None),
        ({"thinking": True}, {}, {"enable_thinking": True, "thinking": True}),
        ({"template_kwargs": {"mood": 1}}, {}, {"enable_thinking": False, "thinking": False, "mood": 1}),
        ({}, {"chat_template_kwargs": {}}, {"enable_thinking": False, "thinking": False}),
        ({}, {"chat_template_kwargs": {"enable_thinking": True}}, {"enable_thinking": True, "thinking": True}),
        ({"thinking": True}, {"chat_template_kwargs": None}, None),
    ],
)
async def test_the_template_gets_the_arguments_that_it_would_get_here(prompt, request_args, sent):
    _, (body,), _ = await played(says("done"), texts="a", prompt=prompt, request_args=request_args)
    assert body.get("chat_template_kwargs") == sent


@pytest.mark.parametrize(
    ("field", "status", "settings"),
    [
        ("temperature", 400, {"eval.temperature"}),
        ("chat_template_kwargs", 422, {"prompt.thinking", "prompt.template_kwargs"}),
    ],
)
async def test_a_field_that_is_refused_in_any_words_is_left_out_and_recorded(field, status, settings):
    def picky(body):
        return (status, {"detail": f"`{field}` is not for this model."}, {}) if field in body else says("done")

    episode, bodies, policy = await played(picky, prompt={"thinking": True})
    assert episode.success and len(bodies) == 4 and policy.refused == settings


@pytest.mark.parametrize("answer", [(400, {"error": "temperature"}, {}), refuses("temperature", "invalid_value")])
async def test_a_field_is_kept_unless_leaving_it_out_helps(answer):
    episode, _, policy = await played(answer)
    assert "HTTP 400" in episode.error and not policy.refused


async def test_half_of_an_emoji_is_played_and_its_log_opens(tmp_path):
    half = "\ud83d"
    from_function = await play(TASK, Slides("ab"), Scripted(f"{half}\ndone"), make_rules())
    from_endpoint, _, _ = await played(with_fields(calls(LEFT), content=half, reasoning_content=half), prompt=TOOL)
    assert from_function.success and from_endpoint.success
    as_once_stored = to_record(from_function) | {"mission": f"{half} \\ud83d \U0001f511"}
    records = [to_record(from_function), to_record(from_endpoint), as_once_stored]
    (tmp_path / "episodes.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    assert len(load_episodes(tmp_path)) == 3
    assert list(read_episodes(tmp_path / "episodes.jsonl"))[2].mission == "\ufffd \\ud83d \U0001f511"
