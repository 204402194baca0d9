"""Pictures in prompts and sequences, beside the model's own processor and a plain forward pass."""

import asyncio
import base64
from dataclasses import replace

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.data.redraw import with_pictures
from minigrid_agentloop.episode.pictures import open_picture
from minigrid_agentloop.episode.play import Rules
from minigrid_agentloop.episode.record import from_record, to_record
from minigrid_agentloop.episode.sequences import to_sequences
from minigrid_agentloop.episode.types import Task
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.evaluation.replay import frames_of
from minigrid_agentloop.models.tiny import untrained_model
from minigrid_agentloop.models.tiny_tokenizer import make_tokenizer
from minigrid_agentloop.policies.hf import HfPolicy
from minigrid_agentloop.sampler.loading import placeholder_ids
from tests.support.playing import Scripted, make_rules, make_settings, play_on

TASK = Task("GoToLocal", 1)


def settings_for(view="image", architecture="qwen3_vl", env=(), **sections):
    env = {"view": view, "tile_size": 8, **dict(env)}
    return make_settings(env=env, tiny={"architecture": architecture}, episode={"max_turns": 5}, **sections)


async def played(url, settings, rules, policy=None, task=TASK):
    async with EnvServer(url, settings.env) as server:
        return await play_on(server, task, rules, policy)


def by_processor(processor, messages):
    chat, pictures = [], []
    for message in messages:
        parts = message["content"]
        for part in parts if isinstance(parts, list) else ():
            if "image_url" in part:
                pictures.append(open_picture(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
        if isinstance(parts, list):
            parts = [part if "text" in part else {"type": "image"} for part in parts]
        chat.append(message | {"content": parts})
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(text=[text], images=pictures)["input_ids"][0]


@pytest.mark.parametrize("template", ["qwen3_vl", "qwen2_5_vl"])
@pytest.mark.parametrize("view", ["image", "text+image"])
async def test_prompts_are_the_processors_and_pictures_follow_their_turns(server_url, templates, template, view):
    settings = settings_for(view, template, context={"max_turns": 2, "keep_turns": 1})
    processor = make_tokenizer([], settings)
    processor.tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    processor.chat_template = (templates / f"{template}.jinja").read_text()
    rules, policy = Rules.from_settings(settings, processor), Scripted("turn left")
    episode = await played(server_url, settings, rules, policy)
    for prompt in policy.prompts:
        assert prompt.token_ids == by_processor(processor, prompt.messages)
    shown = [turn.picture for turn in episode.turns]
    assert len(set(shown)) == 4
    assert [each.pictures for each in to_sequences(episode, rules.prompt_format)] == [shown[:2], shown[1:4], shown[3:]]
    single = rules.prompt_format.codec.with_single_placeholders(policy.prompts[3].token_ids, policy.prompts[3].pictures)
    assert (single.count(processor.image_token_id), len(single)) == (3, len(policy.prompts[3].token_ids) - 3 * 48)


async def test_pictures_count_against_the_context_and_an_untrained_last_turn_leaves_with_its_own(server_url):
    settings = settings_for(context={"max_tokens": 200}, prompt={"instructions": "Play."})
    rules = Rules.from_settings(settings, make_tokenizer([], settings))
    episode = await played(server_url, settings, rules, Scripted("drop"))
    assert [len(each.pictures) for each in to_sequences(episode, rules.prompt_format)] == [2, 2, 2, 2]
    episode.turns[1] = replace(episode.turns[1], reply=replace(episode.turns[1].reply, trained=False))
    assert len(to_sequences(episode, rules.prompt_format)[0].pictures) == 1


@pytest.mark.parametrize("architecture", ["qwen3_vl", "qwen2_5_vl"])
@pytest.mark.parametrize("context", [{"max_turns": 1, "keep_turns": 0}, {"max_turns": 3, "keep_turns": 1}])
async def test_the_sampler_agrees_with_a_plain_pass_whatever_it_has_cached(server_url, tmp_path, architecture, context):
    prompt = {"instructions": "Play.", "constrained": True}
    settings = settings_for(architecture=architecture, context=context, prompt=prompt, eval={"temperature": 1.0})
    processor = make_tokenizer([], settings)
    torch.manual_seed(0)
    untrained_model(processor, settings).save_pretrained(tmp_path)
    model, rules = AutoModelForImageTextToText.from_pretrained(tmp_path), Rules.from_settings(settings, processor)
    policy = HfPolicy(str(tmp_path), None, rules.prompt_format, settings)
    tasks = [Task("GoToLocal", seed) for seed in range(2)]
    for episode in await asyncio.gather(*(played(server_url, settings, rules, policy, task) for task in tasks)):
        for sequence in to_sequences(episode, rules.prompt_format):
            ids = torch.tensor([sequence.prompt_ids + sequence.response_ids])
            pixels = processor.image_processor([open_picture(each) for each in sequence.pictures], return_tensors="pt")
            is_picture = (ids == placeholder_ids(model.config)[0]).int()
            logits = model(ids, mm_token_type_ids=is_picture, **pixels).logits[0, len(sequence.prompt_ids) - 1 :]
            for place, allowed in sequence.allowed_ids:
                expected = logits[place, allowed].log_softmax(-1)[allowed.index(sequence.response_ids[place])]
                assert sequence.logprobs[place] == pytest.approx(expected.item(), abs=1e-5)


def test_a_log_holds_no_picture_and_the_server_draws_it_again(server_url):
    settings = settings_for(env={"url": server_url})
    episode = asyncio.run(played(server_url, settings, Rules.from_settings(settings)))
    logged = from_record(to_record(episode))
    assert [turn.picture for turn in logged.turns] == [None] * 5
    (redrawn,) = with_pictures([logged], settings.env)
    assert [turn.picture for turn in redrawn.turns] == [turn.picture for turn in episode.turns]
    with pytest.raises(ConfigError, match="plays otherwise"):
        list(with_pictures([replace(logged, task=Task("GoToLocal", 2))], settings.env))


async def test_blanked_pictures_are_black(server_url):
    settings = settings_for(env={"blank_pictures": True})
    episode = await played(server_url, settings, Rules.from_settings(settings))
    assert {open_picture(turn.picture).tobytes() for turn in episode.turns} == {Image.new("RGB", (56, 56)).tobytes()}


def test_a_text_model_is_refused(tokenizers):
    with pytest.raises(ConfigError, match="reads only text"):
        make_rules(tokenizers["qwen3"], env={"view": "image"})


@pytest.mark.parametrize("view", ["grid", "image"])
async def test_an_episode_of_any_view_can_be_replayed_for_the_report(server_url, view):
    settings = settings_for(view)
    episode = await played(server_url, settings, Rules.from_settings(settings))
    async with EnvServer(server_url, make_settings().env) as server:
        assert len(await frames_of(server, episode)) == 6
        episode.turns[2] = replace(episode.turns[2], state="of another game")
        assert await frames_of(server, episode) is None
