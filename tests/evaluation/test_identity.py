"""An evaluation never passes for another one."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from minigrid_agentloop.config.compose import load_config
from minigrid_agentloop.evaluation.players import load_for_play, open_policy
from minigrid_agentloop.evaluation.run import describe_evaluation
from minigrid_agentloop.evaluation.setup import choose_player
from minigrid_agentloop.storage.digests import of_function
from minigrid_agentloop.storage.identity import differences, identity_of, method_of, seed_of, wording_of
from minigrid_agentloop.storage.run_folder import read_run
from tests.policies.test_openai import endpoint, refuses, says
from tests.support.commands import command

RELEASE = Path(__file__).parents[1] / "stored/release-0.1"
SHORT = ["minigrid.levels=GoToObjS4", "minigrid.episode.max_turns=2", "minigrid.eval.episodes=2"]


@pytest.fixture
def run_eval(server_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MINIGRID_HOME", raising=False)
    monkeypatch.setattr("minigrid_agentloop.cli.eval.leave_report", lambda *_: None)  # it takes longest
    return partial(command, "eval", f"minigrid.env.url={server_url}")


def asking(url):
    return [*SHORT, "minigrid.eval.policy=openai", "minigrid.eval.model=m", f"minigrid.eval.base_url={url}"]


def described(*overrides):
    config, settings = load_for_play(overrides, print)
    return describe_evaluation(settings, choose_player(settings, config), Path("/an/evaluation"))


@pytest.mark.slow
def test_a_second_endpoint_plays_in_a_folder_of_its_own_and_each_resumes(run_eval, capsys):
    with endpoint(says("drop")) as (first, to_first), endpoint(says("toggle")) as (second, to_second):
        for url in (first, second, second, first):
            assert run_eval(*asking(url)) == 0
        assert len(to_first) == len(to_second) == 4
        folders = sorted(Path("runs").iterdir())
        assert [read_run(folder)["minigrid"]["eval"]["base_url"] for folder in folders] == [first, second]
        assert run_eval(*asking(second), f"minigrid.out_dir={folders[0]}") == 2
    assert "minigrid.eval.base_url was" in capsys.readouterr().err


@pytest.mark.slow
def test_a_wrong_address_does_not_spoil_its_folder_and_a_refused_temperature_is_recorded(run_eval):
    with endpoint((503, {}, {})) as (down, _):
        assert run_eval(*asking(down), "minigrid.out_dir=it", "minigrid.eval.retries=0") != 0
    refusal = refuses("temperature", "unsupported_value")
    with endpoint(lambda asked: refusal if "temperature" in asked else says("drop")) as (url, _):
        for _ in range(2):
            assert run_eval(*asking(url), "minigrid.out_dir=it") == 0
            assert json.loads(Path("it/summary.json").read_text())["used"] == {"eval.temperature": None}
    stored = read_run(Path("it"))
    assert differences(wording_of(stored | {"used": {}}), wording_of(stored)) == {"temperature": (0.0, None)}


@pytest.mark.slow
def test_an_edited_reward_is_not_mixed_in(run_eval, capsys):
    own = [
        "minigrid.eval.policy=random",
        "+minigrid.reward.functions.own=own.py:score",
        "+minigrid.reward.weights.own=1",
    ]
    Path("own.py").write_text("def score(episode):\n    return 1")
    assert run_eval(*SHORT, *own, "minigrid.out_dir=it") == 0
    assert run_eval(*SHORT, *own, "minigrid.out_dir=it", "minigrid.eval.episodes=3") == 0
    assert "1 of 3 episodes to play" in capsys.readouterr().out
    Path("own.py").write_text("def score(episode):\n    return 20")
    assert run_eval(*SHORT, *own, "minigrid.out_dir=it", "minigrid.eval.episodes=4") == 2
    assert "minigrid.reward.functions.own was" in capsys.readouterr().err


@pytest.mark.slow
def test_the_engine_the_step_the_template_and_the_weights_count_and_their_place_does_not(tmp_path):
    model = shutil.copytree(RELEASE / "merged", tmp_path / "model")
    plain = [f"minigrid.eval.model={model}", "minigrid.eval.policy=hf"]
    first = identity_of(described(*plain))

    def changes(*overrides):
        return set(differences(first, identity_of(described(*plain, *overrides))))

    assert changes(f"minigrid.eval.model={RELEASE / 'merged'}", "+minigrid.eval.vllm_args.enforce_eager=true") == set()
    quantized = changes("minigrid.eval.policy=vllm", "+minigrid.eval.vllm_args.quantization=fp8")
    assert quantized == {"minigrid.eval.policy", "minigrid.eval.vllm_args.quantization"}
    assert changes("actor_rollout_ref.model.custom_chat_template=other") == {"player.chat_template"}
    assert {"player.adapter"} <= changes(f"minigrid.eval.adapter={RELEASE / 'adapter'}")
    weights = load_file(model / "model.safetensors")
    save_file({name: -tensor for name, tensor in weights.items()}, model / "model.safetensors")
    assert changes() == {"player.model"}
    run = shutil.copytree(RELEASE / "train", tmp_path / "run")
    first = identity_of(described(*plain, f"minigrid.eval.model={run}"))
    assert "player.step" in changes(f"minigrid.eval.model={run}", "minigrid.eval.step=0")
    (run / "checkpoints/global_step_2/actor/model_world_size_1_rank_0.pt").write_text("trained anew")
    assert changes(f"minigrid.eval.model={run}") == {"player.run"}


@pytest.mark.slow
def test_an_evaluation_keeps_its_runs_method_and_seed_when_that_run_is_gone(tmp_path):
    evaluations = []
    for name, seed, rate in [("a", 0, "0.0007"), ("b", 1, "0.0007"), ("c", 2, "0.5")]:
        run = shutil.copytree(RELEASE / "train", tmp_path / name)
        text = (run / "config.yaml").read_text().replace(" seed: 0\n", f" seed: {seed}\n")
        (run / "config.yaml").write_text(text.replace("lr: 0.0007", f"lr: {rate}"))
        evaluations.append(described(f"minigrid.eval.model={run}", "minigrid.eval.step=best"))
        shutil.rmtree(run)
    assert list(map(seed_of, evaluations)) == [0, 1, 2]
    first, second, third = map(method_of, evaluations)
    assert first == second != third


@pytest.mark.slow
def test_a_stored_evaluation_resumes_where_it_lies_now_and_keeps_its_method(run_eval, capsys):
    for name in ("sft", "demos", "eval-sft", "eval-random"):
        shutil.copytree(RELEASE / name, name)
    method = method_of(read_run(Path("eval-sft")))
    assert run_eval("minigrid.eval.model=sft", "minigrid.out_dir=eval-sft") == 0
    assert ": 0 of 4 episodes to play" in capsys.readouterr().out
    resumed = read_run(Path("eval-sft"))
    assert "player.run" in resumed["digests"] and method_of(resumed) == method

    again = ["minigrid.eval.policy=random", "minigrid.levels=GoToObjS4", "minigrid.out_dir=eval-random"]
    for _ in range(2):  # a default that has changed is taken, and what was chosen is not
        assert run_eval(*again, "minigrid.episode.max_turns=4", "minigrid.eval.episodes=4") == 0
        assert "minigrid.prompt.level_rules=False" in capsys.readouterr().out
    assert run_eval(*again) == 2


@pytest.mark.slow
async def test_a_run_plays_with_its_own_tokenizer_and_a_given_template_wins(tmp_path):
    run = shutil.copytree(RELEASE / "train", tmp_path / "run")
    tokenizer = shutil.copytree(run / "tiny-model", tmp_path / "tokenizer")
    template = (tokenizer / "chat_template.jinja").read_text()
    (tokenizer / "chat_template.jinja").write_text("{# its own #}" + template)
    text = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(text.replace("tokenizer_path: null", f"tokenizer_path: {tokenizer}"))
    config, settings = load_for_play([f"minigrid.eval.model={run}", "minigrid.eval.policy=hf"], print)
    given = load_config(["~recipe"]).with_values({"actor_rollout_ref.model.custom_chat_template": template})
    for chosen, expected in [(config, "{# its own #}" + template), (given, template)]:
        async with open_policy(choose_player(settings, chosen), settings, print) as (_, rules):
            assert rules.prompt_format._tokenizer.chat_template == expected


def test_functions_are_told_apart_by_their_code_and_their_values():
    def always(reply):
        return lambda messages: reply

    def saying(reply, messages):
        return reply

    class Agent:
        def __init__(self, reply):
            self.reply = reply

        def __call__(self, messages):
            return self.reply

    def digests():
        makers = [always, Agent, lambda reply: Agent(reply).__call__, lambda reply: partial(saying, reply)]
        policies = [make(reply) for make in makers for reply in ("left", "right")]
        return [of_function(policy, "policy") for policy in [*policies, lambda _: "left", lambda _: "right"]]

    assert digests() == digests() and len(set(digests())) == 10
