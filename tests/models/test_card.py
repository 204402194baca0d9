"""An export's model card, and the program in it."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
import yaml
from huggingface_hub import ModelCard

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.config.dotted_keys import nest
from minigrid_agentloop.data.levels import stock_levels
from minigrid_agentloop.episode.play import Rules
from minigrid_agentloop.episode.types import Task
from minigrid_agentloop.models.card import write_card
from minigrid_agentloop.models.card_loop import program, setup_of
from minigrid_agentloop.models.shards import read_weights
from minigrid_agentloop.sampler.loading import load_tokenizer
from minigrid_agentloop.server.levels import level_ids
from minigrid_agentloop.storage.run_folder import read_run
from minigrid_agentloop.storage.trained import base_of_adapter, find_checkpoint, read_note
from tests.support.commands import command, evaluate
from tests.support.playing import Scripted, make_settings, play_on

RELEASE = Path(__file__).parents[1] / "stored/release-0.1"
ONE_ATTEMPT = {"minigrid.memory.mode": "none", "minigrid.attempts.count": 1}


def run_program(code, level, seed, capsys):
    """Return the actions that it prints."""
    code = re.sub("LEVEL = .*", f"LEVEL = {level_ids()[level]!r}", code, count=1)
    capsys.readouterr()
    exec(re.sub("SEED = .*", f"SEED = {seed}", code, count=1), {})
    return re.findall("^(.*): reward", capsys.readouterr().out, re.MULTILINE)


def stored_run(folder, name, changes):
    run = shutil.copytree(RELEASE / name, folder / name)
    config = yaml.safe_load((run / "config.yaml").read_text())
    (run / "config.yaml").write_text(yaml.safe_dump(nest(changes, into=config)))
    return run


def card_of(folder, name="train", origin="tiny", **changes):
    """Without the weights, which a card does not read."""
    run = stored_run(folder, name, changes)
    stored = read_run(run)
    checkpoint = find_checkpoint(run, stored, None)
    note = {"origin": origin, "minigrid": stored["minigrid"]}
    write_card(folder, note, checkpoint, load_tokenizer(checkpoint.base_model, False, False), sees=False)
    return ModelCard.load(folder / "README.md")


@pytest.mark.slow
@pytest.mark.parametrize(("form", "constrained"), [("merged", False), ("adapter", True)])
def test_the_cards_own_loop_chooses_the_actions_that_eval_does(
    tmp_path, monkeypatch, capsys, server_url, form, constrained
):
    changes = {
        "minigrid.levels": ["PickupLoc", "Dynamic-Obstacles-6x6"],
        "minigrid.episode.max_turns": 10,
        "minigrid.context": {"max_turns": 3, "keep_turns": 1},
        "minigrid.prompt": {"instructions": "{rules}\nGo.", "level_rules": True, "constrained": constrained},
    }
    run = stored_run(tmp_path, "train", ONE_ATTEMPT | changes)
    # So that its choices turn on all that it reads.
    actor = run / "checkpoints/global_step_2/actor"
    torch.manual_seed(0)
    weights = read_weights(actor)
    for name in weights:
        if "lora_B" in name:
            weights[name] = torch.randn_like(weights[name]) * (0.1 if constrained else 0.02)
    torch.save(weights, actor / "model_world_size_1_rank_0.pt")
    options = [f"minigrid.export.run={run}", f"minigrid.export.format={form}", f"minigrid.out_dir={tmp_path}/model"]
    assert command("export", *options) == 0
    monkeypatch.chdir(tmp_path / "model")

    at = f"minigrid.env.url={server_url}"
    _, episodes = evaluate(tmp_path / "eval", at, "minigrid.eval.model=.", "minigrid.eval.episodes=4")
    (code,) = re.findall("```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)
    played = []
    for episode in episodes:
        actions = [turn["action"] for turn in episode["turns"]]
        until_an_invalid_one = actions[: [*actions, None].index(None)]
        assert run_program(code, episode["level"], episode["seed"], capsys) == until_an_invalid_one
        played.append(tuple(until_an_invalid_one))
    assert len(set(played)) > 3 and sum(map(len, played)) > 25, played


@pytest.mark.parametrize(
    ("template", "sections", "replies"),
    [
        ("smollm2", {"context": {"max_tokens": 500}}, ["turn left", "Go forward."]),
        ("qwen3", {"context": {"max_turns": 3, "keep_turns": 2}}, ["turn right", "go forward"]),
        (
            "qwen3",
            {
                "prompt": {"thinking": True},
                "context": {"max_turns": 2, "keep_turns": 1},
                "env": {"view": "grid", "max_steps": 5},
            },
            ["<think>\nNot turn right.\n</think>\n\nturn left"],
        ),
        (
            "qwen2.5",
            {
                "prompt": {"format": "thought", "max_actions": 2, "max_reply_tokens": 30},
                "context": {"max_prompt_tokens": 450, "max_response_tokens": 200},
                "env": {"whole_map": True, "level_kwargs": {"size": 7}},
            },
            ["Thought: Hm, done?\nAction: turn left, go forward"],
        ),
    ],
)
async def test_the_loop_builds_the_very_prompts_of_training(
    tmp_path, monkeypatch, capsys, server_url, tokenizers, template, sections, replies
):
    tokenizer = tokenizers[template]
    settings = make_settings(levels=["GoToDoor-6x6"], episode={"max_turns": 8}, **sections)
    rules = Rules.from_settings(settings, tokenizer)
    policy = Scripted(*replies * 8)
    async with EnvServer(server_url, settings.env) as server:
        episode = await play_on(server, Task("GoToDoor-6x6", 5), rules, policy)

    prompts = []

    def generate(inputs, **_):
        prompts.append(inputs[0].tolist())
        return torch.tensor([prompts[-1] + rules.prompt_format.codec.reply_ids(policy.replies[len(prompts) - 1])])

    scripted = SimpleNamespace(eval=lambda: SimpleNamespace(generate=generate))
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: scripted)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: tokenizer)
    monkeypatch.chdir(tmp_path)
    Path("play.json").write_text(json.dumps(setup_of(settings, stock_levels(settings), tokenizer)))
    code = program("", "from transformers import AutoModelForCausalLM")
    assert run_program(code, "GoToDoor-6x6", 5, capsys) == [move.command for move in episode.moves]
    assert prompts == [prompt.token_ids for prompt in policy.prompts]
    assert len({len(prompt.messages) for prompt in policy.prompts}) < len(prompts)  # it did begin anew


def test_a_template_that_takes_no_system_message_gets_no_loop(tokenizers):
    settings = make_settings()
    assert setup_of(settings, stock_levels(settings), tokenizers["gemma"]) is None


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"minigrid.env.actions": "skills"}, ["skills"]),
        ({"minigrid.prompt.format": "tool"}, ["tool calls", '"turn_left"']),
        ({"minigrid.memory.mode": "shared"}, ["a notebook"]),
        ({"minigrid.prompt.parser": "/home/me/mine.py:read"}, ["own code", "minigrid.prompt.parser=FILE:NAME"]),
        ({"minigrid.env.levels_file": "/home/me/levels.py"}, ["own levels", "minigrid.env.levels_file=FILE"]),
        ({"minigrid.levels": ["GoToObj", "XLand-builtin-R1-9x9"]}, ["`gymnasium.make` does not build"]),
    ],
)
def test_what_no_short_loop_can_play_gets_the_eval_command(tmp_path, changes, words):
    text = card_of(tmp_path, **ONE_ATTEMPT | changes).text
    assert all(each in text for each in [*words, "a short loop cannot play it", "eval minigrid.eval.model="])
    assert "env.step" not in text and "/home/me" not in text and not (tmp_path / "play.json").exists()


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("sft", {}, ["was fine-tuned on demonstrations"]),
        ("train", {}, ["was trained with GiGPO"]),
        ("train", {"minigrid.credit.step_weight": 0, "began_as": "SFT"}, ["was fine-tuned, then trained with GRPO"]),
        ("train", {"minigrid.credit.step_weight": 0, "algorithm.adv_estimator": "gae"}, ["with PPO", "estimator: gae"]),
        ("train", {"minigrid.credit.function": "/home/me/my.py:share"}, ["credit function: share"]),
        (
            "train",
            {"minigrid.prompt.thinking": True, "minigrid.prompt.template_kwargs": {"effort": "low"}},
            ["thinking: true", "effort: low"],
        ),
    ],
)
def test_the_card_says_how_it_was_trained(tmp_path, name, changes, words):
    text = card_of(tmp_path, name, **changes).text
    assert all(each in text for each in words) and "/home/me" not in text


def test_an_export_names_no_path_of_this_machine_and_still_finds_its_files(tmp_path):
    parser, tokenizer = f"{tmp_path}/code/mine.py:read", f"{tmp_path}/train/tiny-model"
    changes = {"minigrid.prompt.parser": parser, "actor_rollout_ref.model.tokenizer_path": tokenizer}
    run = stored_run(tmp_path, "train", changes)
    assert command("export", f"minigrid.export.run={run}", f"minigrid.out_dir={tmp_path}/model") == 0
    files = [path for path in (tmp_path / "model").rglob("*") if path.is_file()]
    assert [path.name for path in files if re.search(f"{tmp_path}|/stored".encode(), path.read_bytes())] == []
    note = read_note(str(tmp_path / "model"))
    assert (note["minigrid"]["prompt"]["parser"], note["adapter"]["tokenizer_path"]) == (parser, tokenizer)
    assert base_of_adapter(tmp_path / "model/adapter") == str(run / "tiny-model")


def test_the_hubs_metadata(tmp_path):
    data = card_of(tmp_path, origin="Qwen/Qwen3-0.6B").data
    assert (data.library_name, data.pipeline_tag) == ("transformers", "text-generation")
    assert (data.base_model, data.base_model_relation) == ("Qwen/Qwen3-0.6B", "finetune")
    assert card_of(tmp_path / "local", origin="../models/mine").data.base_model is None  # the Hub would refuse it
