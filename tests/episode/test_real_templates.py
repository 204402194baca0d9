"""Whatever a real template writes is read back, or the template is refused with the true reason."""

import copy
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrid_agentloop.episode.play import play
from minigrid_agentloop.episode.sequences import to_sequences
from minigrid_agentloop.episode.tools import call_for
from minigrid_agentloop.episode.types import Reply
from minigrid_agentloop.errors import ConfigError
from tests.support.playing import TASK, Scripted, Slides, make_rules
from tests.support.templates import sampled, tokenizer_for

LEFT = ["turn left"]
ROOMY = {"max_tokens": 30_000}  # a token is a byte here
MUSE_THOUGHT = " to=self<|message|>Action: drop<|eom|><|start|>assistant"
INKLING_THOUGHT = "<|content_thinking|>Action: drop<|end_message|><|message_model|>"
INKLING_ANSWER = "<|content_text|>turn left<|end_message|><|content_model_end_sampling|>"
MOVES_THE_SYSTEM_TEXT = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def source(templates):
    return lambda name: (templates / f"{name}.jinja").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def wording(source):
    def make(name, context=ROOMY, **prompt):
        return make_rules(tokenizer_for(source(name)), prompt=prompt, context=context).prompt_format

    return make


async def prompts_of(tokenizer, *texts, context=None, **prompt):
    """The episode and the prompts of a model that writes `texts` in turn."""
    rules = make_rules(tokenizer, prompt={"instructions": "Play."} | prompt, context=ROOMY | (context or {}))
    policy = Scripted(*(sampled(rules.prompt_format.codec, text) for text in texts))
    episode = await play(TASK, Slides("abc", mission="go"), policy, rules)
    assert episode.success
    last = to_sequences(episode, rules.prompt_format)[-1]
    assert last.prompt_ids + last.response_ids == [*policy.prompts[-1].token_ids, *episode.turns[-1].reply.token_ids]
    return [tokenizer.decode(prompt.token_ids) for prompt in policy.prompts]


@pytest.mark.parametrize(
    ("name", "thought", "answer"),
    [
        ("muse_glimmer", MUSE_THOUGHT, " to=user<|message|>turn left<|eot|>"),
        ("inkling", INKLING_THOUGHT, INKLING_ANSWER),
    ],
)
def test_a_reply_of_several_messages_is_read_and_demonstrated_as_the_template_has_it(wording, name, thought, answer):
    words = wording(name)
    codec = words.codec
    for written, text in [(answer, "turn left"), (thought + answer, "<think>Action: drop</think>turn left")]:
        reply = sampled(codec, written)
        assert (reply.text, reply.cut_off, words.parse(reply)) == (text, False, LEFT)
        assert codec.tokenizer.decode(codec.reply_ids(Reply(text))) == written
    assert words.parse(sampled(codec, thought[: thought.index("drop") + 4])) == []


async def test_a_new_sequence_has_each_header_once(source):
    tokenizer = tokenizer_for(source("muse_glimmer"))
    answer = " to=user<|message|>turn left<|eot|>"
    *_, last = await prompts_of(tokenizer, answer, context={"max_turns": 1})
    assert last.count(f"<|start|>assistant{answer}<|start|>user") == 2


@pytest.mark.parametrize("plain", [(), ("<think>", "</think>")], ids=["one token", "several"])
async def test_an_earlier_thought_is_dropped_however_its_mark_is_spelt(source, plain):
    tokenizer = tokenizer_for(source("qwen3_thinking_2507"), plain)
    *_, last = await prompts_of(tokenizer, "Hm.\n</think>\n\nturn left<|im_end|>", context={"max_turns": 1})
    assert last.count("assistant\nturn left<|im_end|>") == 2 and "Hm." not in last


async def test_a_template_that_keeps_thoughts_gets_them_whole(source):
    written = "Hm.\n</think>\n\nturn left<|im_end|>"
    *_, last = await prompts_of(tokenizer_for(source("qwen3_8")), written, context={"max_turns": 1}, thinking=True)
    assert last.count(f"assistant\n<think>\n{written}") == 2


@pytest.mark.parametrize(
    ("name", "prompt", "context", "budget"),
    [
        ("qwen3_thinking_2507", {}, {}, 1040),
        ("qwen3_thinking_2507", {"thinking": True}, {}, 1040),
        ("qwen3_thinking_2507", {"max_reply_tokens": 99}, {}, 99),
        ("qwen3_thinking_2507", {"constrained": True}, {}, 16),
        ("qwen3_thinking_2507", {}, {"max_tokens": 1024}, 512),
        ("qwen3_thinking_2507", {}, {"max_response_tokens": 300}, 300),
        ("deepseekv3_v2", {}, {}, 1040),  # R1-0528 opens its own thought
        ("muse_glimmer", {}, {}, 1040),
        ("qwen3", {"template_kwargs": {"enable_thinking": True}}, {}, 1040),
        ("mistral_medium_3_5", {"thinking": True, "template_kwargs": {"reasoning_effort": "high"}}, {}, 1040),
        *((name, {}, {}, 16) for name in ("qwen3", "qwen3_5_think", "gemma4", "qwen3_instruct_2507", "smollm2")),
    ],
)
def test_a_model_that_may_think_has_room_for_it(wording, name, prompt, context, budget):
    assert wording(name, context, **prompt).settings.reply_budget == budget


async def test_the_switch_for_thinking_goes_by_the_templates_name(source):
    template = source("deepseekv3_v5")
    end = "turn left<\uff5cend\u2581of\u2581sentence\uff5c>"
    assert (await prompts_of(tokenizer_for(template), end))[0].endswith("></think>")
    assert (await prompts_of(tokenizer_for(template), f"Hm.</think>{end}", thinking=True))[0].endswith("><think>")

    renamed = re.sub(r"\bthinking\b", "ponder", template)
    for deaf in (renamed, source("smollm2"), source("mistral_medium_3_5")):
        with pytest.raises(ConfigError, match="template_kwargs"):
            make_rules(tokenizer_for(deaf), prompt={"thinking": True})
    by_its_name = make_rules(tokenizer_for(renamed), prompt={"template_kwargs": {"ponder": True}})
    assert by_its_name.prompt_format.settings.reply_budget == 1040


async def test_instructions_that_a_template_would_move_go_into_the_first_message():
    *_, last = await prompts_of(tokenizer_for(MOVES_THE_SYSTEM_TEXT), "drop</s>")
    assert last == "[INST]Play.\n\nMission: go\na[/INST]drop</s>[INST]b[/INST]drop</s>[INST]c[/INST]"


def test_a_template_whose_replies_would_be_misread_is_refused():
    signs_a_last_reply = (
        "{% for m in messages %}<|{{ m.role }}|>{% if loop.last and m.role == 'assistant' %}Action: drop. {% endif %}"
        "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    with pytest.raises(ConfigError, match=r"as `Action: drop\. turn left<\|end\|>`, which would be misread"):
        make_rules(tokenizer_for(signs_a_last_reply))


@pytest.mark.parametrize(
    ("name", "call", "then"),
    [
        ("glm4_7", "<tool_call>turn_left</tool_call><|observation|>", "<tool_response>b"),
        ("gemma4_v10", "<|tool_call>call:turn_left{}<tool_call|><|tool_response>", "response:turn_left{"),
        ("mistral_medium_3_5", "[TOOL_CALLS]turn_left[ARGS]{}</s>", "[TOOL_RESULTS]b"),
    ],
)
async def test_a_call_ends_with_its_own_token_and_the_result_follows(source, name, call, then):
    first, second, _ = await prompts_of(tokenizer_for(source(name)), call + " and on", format="tool")
    assert second.startswith(first + call + then)


@pytest.mark.parametrize(
    ("name", "written", "commands"),
    [
        ("qwen3_coder", "I will turn.\n<function=turn_left>\n</function>\n</tool_call>", LEFT),
        ("qwen3_coder", "<function=turn_left></function>", LEFT),
        ("qwen3_coder", "<tool_call>\n<function=drop>\n</function>\n<function=done>\n</function>\n</tool_call>", []),
        ("qwen3_coder", "<function=drop>\n<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>", []),
        ("qwen3", 'I will turn.\n{"name": "turn_left", "arguments": {}}\n</tool_call>', LEFT),
        ("qwen3", '<tool_call>{"arguments": null, "name": "turn_left"}</tool_call>', LEFT),
        ("glm4_7", "turn_left</tool_call>", LEFT),
        ("glm4_7", "I would not drop", []),
        ("glm4_7", "<tool_call>drop<arg_key>n</arg_key><arg_value>3</arg_value></tool_call>", []),
        ("olmo3_instruct", "<function_calls>drop()\ndone()</function_calls>", []),
    ],
)
def test_a_call_counts_if_it_is_whole_and_the_only_one(wording, name, written, commands):
    words = wording(name, format="tool")
    assert words.parse(sampled(words.codec, f"{written}</s>")) == commands


@pytest.fixture(scope="module")
def readers(wording):
    return [wording(name, format="tool") for name in ("qwen3_coder", "glm4_7", "lfm2_2_5", "muse_glimmer")]


@given(st.data())
def test_no_damage_to_a_call_makes_it_another(readers, data):
    words = data.draw(st.sampled_from(readers))
    written = words.codec.write_call(call_for("turn left"))
    start = data.draw(st.integers(0, len(written)))
    damaged = written[:start] + data.draw(st.text(max_size=3)) + written[start + data.draw(st.integers(0, 12)) :]
    assert words.parse(sampled(words.codec, f"{damaged}</s>")) in ([], LEFT)


NO_TOOLS = (
    "cohere|deepseek_r1|deepseekv3|gemma$|gemma3|idefics|lfm2$|lfm2_v3|llama3$|llama3_1_v2|llava|mistral(_v.)?$|"
    "olmo3_think|phi|qwen2$|qwen2_base|qwen2_5_vl|smol"
)
THINKS_WHEN_ASKED = (
    "deepseek_r1_distill$|deepseekv3($|_v[56])|deepseekv4|diffusion|gemma4|glm|laguna|lfm2_2_5_v3|nemotron|olmo3_think|"
    r"qwen3($|_v2|_\d|_thinking)"
)


def reason_to_refuse(name, reply_format, thinking):
    if name == "gptoss":
        return "Harmony"
    if thinking and not re.match(THINKS_WHEN_ASKED, name):
        return "does not turn thinking on"
    if reply_format == "tool" and re.match(NO_TOOLS, name):
        return "does not declare tools|does not write a call"
    if reply_format == "tool" and thinking and name in ("diffusion_gemma", "gemma4_v5", "gemma4_v10"):
        return "opens a thought after only one"
    return None


def as_a_server_renders(tokenizer, messages, **options):
    """Those that take no system message get it in the first, and those that take only parts get parts."""
    messages = copy.deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    system, first, *rest = messages
    joined = [{"role": "user", "content": f"{system['content']}\n\n{first['content']}"}, *rest]
    in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    joined_in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in joined]
    for layout in (messages, joined, in_parts, joined_in_parts):
        try:
            text = tokenizer.apply_chat_template(layout, tokenize=False, add_generation_prompt=True, **options)
        except Exception:
            continue
        if "Play." in text:
            return text.replace("<|content_text|><|end_message|><|message_model|>", "")  # Inkling's empty text
    raise AssertionError("the template takes no layout")


@pytest.mark.slow
@pytest.mark.parametrize("reply_format", ["action", "tool"])
@pytest.mark.parametrize("thinking", [False, True])
async def test_every_real_template_plays_exactly_or_is_refused_for_its_true_reason(templates, reply_format, thinking):
    names = [file.name.removesuffix(".jinja") for file in templates.iterdir() if file.name.endswith(".jinja")]
    names = [name for name in names if "training" not in name]  # trl's own variants
    assert len(names) > 100
    prompt = {"format": reply_format, "thinking": thinking, "instructions": "Play."}
    for name in names:
        tokenizer = tokenizer_for((templates / f"{name}.jinja").read_text(encoding="utf-8"))
        sections = {"prompt": prompt, "context": ROOMY | {"max_turns": 1}}
        if reason := reason_to_refuse(name, reply_format, thinking):
            with pytest.raises(ConfigError, match=reason):
                make_rules(tokenizer, **sections)
            continue
        rules = make_rules(tokenizer, **sections)
        words = rules.prompt_format
        texts = [words.write_reply([command]) for command in ("turn left", "toggle", "drop")]
        for text, command in zip(texts, ("turn left", "toggle", "drop"), strict=True):
            written = tokenizer.decode(words.codec.reply_ids(Reply(text)))
            assert words.parse(sampled(words.codec, written)) == [command], name
        policy = Scripted(*texts)
        await play(TASK, Slides("abc"), policy, rules)
        for asked in policy.prompts:
            options = {"enable_thinking": thinking, "thinking": thinking, "tools": words.tools or None}
            ours = tokenizer.decode(asked.token_ids)
            expected = as_a_server_renders(tokenizer, asked.messages, **options)
            if (
                words.settings.thinking
            ):  # templates differ from turn to turn in how they write that there was no thought
                ours, expected = (re.sub(r"(<think>\s*)?</think>\s*", "", each) for each in (ours, expected))
            assert ours == expected or name == "diffusion_gemma", name  # it opens a second call unlike its own prompt
