"""Actions as tool calls, under real chat templates."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.episode.play import play
from minigrid_agentloop.episode.record import from_record, to_record
from minigrid_agentloop.episode.sequences import to_sequences
from minigrid_agentloop.episode.tools import call_for, command_of, write_call
from minigrid_agentloop.episode.types import Call, Reply, Task
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.policies.bot import ADVICE, BotPolicy
from tests.support.playing import TASK, Scripted, Slides, make_rules, make_settings

TOOL = {"format": "tool"}
TEXTS = ["A red ball 2 ahead.", 'wall "1" ahead,\n2 left', "Nothing.", "caf\u00e9 \\", "A door."]
TURN_LEFT = {
    "qwen2_5": '<tool_call>\n{"name": "turn_left", "arguments": {}}\n</tool_call>',
    "qwen3": '<tool_call>\n{"name": "turn_left", "arguments": {}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=turn_left>\n</function>\n</tool_call>",
    "llama3_1": '{"name": "turn_left", "parameters": {}}',
    "llama3_2": '{"name": "turn_left", "parameters": {}}',
}


@pytest.fixture(scope="module")
def with_template(tokenizers, templates):
    tokenizer = copy.deepcopy(tokenizers["llama3"])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>"])
    tokenizer.add_tokens(["</tool_call>"], special_tokens=True)

    def use(name):
        tokenizer.chat_template = (templates / f"{name}.jinja").read_text()
        return tokenizer

    return use


def sampled(wording, text):
    ids = [*wording.codec.tokenizer.encode(text, add_special_tokens=False), wording.codec.end_id]
    return wording.codec.decode_reply(ids, [-0.5] * len(ids))


def by_template(tokenizer, messages, tools):
    messages = copy.deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])  # as each server does
    return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("model", TURN_LEFT)
@pytest.mark.parametrize("context", [{}, {"max_turns": 2, "keep_turns": 2}])
async def test_every_prompt_is_what_the_template_gives(with_template, model, context):
    tokenizer = with_template(model)
    rules = make_rules(
        tokenizer, prompt=TOOL | {"thinking": model == "qwen3"}, context=context, episode={"max_turns": 6}
    )
    call, talk = [sampled(rules.prompt_format, text) for text in (TURN_LEFT[model], "turn left")]
    policy = Scripted(call, call, talk, call)
    episode = await play(TASK, Slides(TEXTS), policy, rules)
    assert [turn.readable for turn in episode.turns] == [True, True, False, True, True, True]
    assert [prompt.messages[-1]["role"] for prompt in policy.prompts] == [
        "user",
        "tool",
        "tool",
        "user",
        "tool",
        "tool",
    ]
    for prompt in policy.prompts:
        assert tokenizer.decode(prompt.token_ids) == by_template(tokenizer, prompt.messages, rules.prompt_format.tools)
    last = to_sequences(episode, rules.prompt_format)[-1]
    assert last.prompt_ids + last.response_ids == [*policy.prompts[-1].token_ids, *call.token_ids]


@pytest.mark.parametrize("model", ["qwen2_5", "qwen3_coder", "llama3_1"])
@pytest.mark.parametrize("actions", ["primitive", "skills"])
async def test_a_logged_demonstration_is_trained_on_in_the_models_own_syntax(with_template, server_url, model, actions):
    sections = {"prompt": TOOL, "env": {"actions": actions}}
    rules = make_rules(**sections)
    async with EnvServer(server_url, make_settings(**sections).env) as server:
        with server.environment(ADVICE) as env:
            episode = await play(Task("PickupLoc", 2), env, BotPolicy(rules.prompt_format), rules)
    assert episode.success
    wording = make_rules(with_template(model), **sections).prompt_format
    for turn in from_record(to_record(episode)).turns:
        command, read_back = turn.moves[0].command, wording.codec.decode_reply(wording.codec.reply_ids(turn.reply))
        assert wording.parse(read_back, [command]) == [command]


@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>{"name": "fly", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "go_forward", "arguments": {"steps": 3}}</tool_call>',
        '<tool_call>{"name": "go_forward", "arguments": "{"}</tool_call>',
        '<tool_call>{"name": "go_forward", "arguments": {}',
        '<think><tool_call>{"name": "drop", "arguments": {}}</tool_call></think>No.',
        '<tool_call>{"name": "drop", "arguments": {}}</tool_call>' * 2,
    ],
)
def test_anything_but_one_good_call_is_an_invalid_action(with_template, reply):
    wording = make_rules(with_template("qwen3"), prompt=TOOL).prompt_format
    assert wording.parse(sampled(wording, reply)) == wording.parse(Reply(reply)) == []


@pytest.mark.parametrize("model", ["smollm2", "llama3", "qwen2_5_vl", "gemma"])
def test_a_template_without_tools_is_refused(with_template, model):
    with pytest.raises(ConfigError, match="chat template"):
        make_rules(with_template(model), prompt=TOOL)


@pytest.mark.parametrize(
    "thing", ["red door (closed)", "red door (locked, on your left)", "the Red Door", "red_door", "open red door"]
)
def test_an_argument_is_read_as_the_same_words_are_in_text(thing):
    legal = ["open red door", "open red door 2"]
    as_text = make_rules(env={"actions": "skills"}).prompt_format.parse(Reply(f"open {thing}"), legal)
    call = write_call(Call("open", json.dumps({"thing": thing})))
    as_call = make_rules(env={"actions": "skills"}, prompt=TOOL).prompt_format.parse(Reply(call), legal)
    assert as_call == as_text == ["open red door"]


@given(
    st.sampled_from(["go to", "pick up", "open", "put next to"]), st.from_regex(r"\A(red|grey) (key|door)( [1-9])?\Z")
)
def test_a_command_comes_back_from_its_call(verb, thing):
    for command in (*COMMANDS, "explore", f"{verb} {thing}"):
        assert command_of(call_for(command)) == command


async def test_a_call_does_not_take_the_notebooks_place():
    rules, call = make_rules(prompt=TOOL, memory={"mode": "shared"}), TURN_LEFT["qwen3"]
    episode = await play(Task("GoToObj", 1, "train"), Slides(TEXTS[:1]), Scripted(call), rules, notebook="Keep left.")
    assert episode.success and (episode.rewrite.reply.text, episode.rewrite.notebook) == (call, "Keep left.")
