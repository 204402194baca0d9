"""The loop as verl builds and calls it, against a real server, with a scripted sampler."""

import asyncio
import copy
import subprocess
import sys

import pytest
from omegaconf import OmegaConf

from minigrid_agentloop.errors import ConfigError, MinigridError
from minigrid_agentloop.launcher.resolve import resolve
from tests.support.loop import ScriptedSampler, run_loop


@pytest.fixture(scope="module")
def tree(server_url, smollm_folder):
    overrides = ["minigrid.context.max_turns=2", "minigrid.episode.max_turns=6", f"minigrid.env.url={server_url}"]
    overrides.append(f"actor_rollout_ref.model.path={smollm_folder}")
    return resolve(["recipe=l40s", "actor_rollout_ref.rollout.full_determinism=true", *overrides]).tree


@pytest.fixture(scope="module")
def tokenizer(smollm_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smollm_folder)


@pytest.mark.parametrize(
    ("replies", "turns", "success"), [(["forward", "forward", "right", "forward"], 5, 1.0), (["?"], 6, 0.0)]
)
async def test_outputs_hold_all_that_verl_needs(tree, tokenizer, replies, turns, success):
    sampler = ScriptedSampler(tokenizer, *replies)
    outputs = await run_loop(tree, tokenizer, sampler)
    assert len(outputs) == 3 and len({request_id for request_id, _, _ in sampler.calls}) == 1
    assert [output.prompt_ids for output in outputs] == [prompt for _, prompt, _ in sampler.calls[::2]]
    for output in outputs:
        fields = output.as_dict()
        assert fields["num_turns"] == turns and fields["response_mask"][-1] == 1
        assert fields["rollout_log_probs"].tolist() == [-0.25 * bit for bit in output.response_mask]
        assert fields["rm_scores"].sum().item() == pytest.approx(1 + 0.2 * 0.955 if success else -0.1)
        assert fields["extra_fields"].keys() == outputs[-1].extra_fields.keys()
        assert fields["extra_fields"]["reward_extra_info"] == {"acc": success}
        assert (fields["extra_fields"]["min_global_steps"], fields["extra_fields"]["max_global_steps"]) == (4, 4)


async def test_siblings_share_settings_and_task_but_not_seeds(tree, tokenizer):
    samplers = [ScriptedSampler(tokenizer, "done") for _ in range(3)]
    await asyncio.gather(
        *(run_loop(tree, tokenizer, s, "GoToLocal", k) for s, k in zip(samplers, [0, 1, 0], strict=True))
    )
    prompts, seeds = (
        [[call[1] for call in s.calls] for s in samplers],
        [[c[2]["seed"] for c in s.calls] for s in samplers],
    )
    assert prompts[0] == prompts[1] == prompts[2]
    assert seeds[0] == seeds[2] and len({*seeds[0], *seeds[1]}) == 12


async def test_an_episode_that_fails_gives_no_sequence(tree, tokenizer):
    with pytest.raises(MinigridError, match="Nowhere"):
        await run_loop(tree, tokenizer, ScriptedSampler(tokenizer, "done"), level="Nowhere")


@pytest.mark.slow
async def test_vllm_accepts_the_l40s_recipe_and_our_sampling_parameters(server_url, tokenizer, smollm_folder):
    vllm = pytest.importorskip("vllm")
    from verl.utils.config import omega_conf_to_dataclass, validate_config
    from verl.workers.config import FSDPActorConfig, HFModelConfig, RolloutConfig

    overrides = [f"actor_rollout_ref.model.path={smollm_folder}", f"minigrid.env.url={server_url}"]
    config = resolve(["recipe=l40s", "minigrid.episode.max_turns=2", *overrides])
    tree = OmegaConf.create(config.resolved())
    validate_config(tree, use_reference_policy=False, use_critic=False)
    parts = [omega_conf_to_dataclass(tree.actor_rollout_ref[name]) for name in ("model", "actor", "rollout")]
    assert [type(part) for part in parts] == [HFModelConfig, FSDPActorConfig, RolloutConfig]

    sampler = ScriptedSampler(tokenizer, "done")
    await run_loop(tree, tokenizer, sampler)
    tree = config.with_values({"actor_rollout_ref.rollout.full_determinism": True}).tree
    await run_loop(tree, tokenizer, sampler)
    accepted = [vllm.SamplingParams(**params | {"logprobs": 0}) for _, _, params in sampler.calls]  # as verl maps it
    assert [(each.max_tokens, each.stop_token_ids) for each in accepted] == [(16, [tokenizer.eos_token_id])] * 4
    assert [each.seed is None for each in accepted] == [True, True, False, False]


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("algorithm.adv_estimator=remax", "needs a greedy rollout"),
        ("algorithm.adv_estimator=rlo", "Did you mean rloo"),
        ("actor_rollout_ref.actor.ppo_mini_batch_size=3", "does not divide"),
        ("minigrid.prompt.constrained=true actor_rollout_ref.model.use_fused_kernels=true", "^[^ ]+fused_kernels must"),
    ],
)
@pytest.mark.slow
def test_the_trainer_has_the_launchers_guards(override, complaint):
    from minigrid_agentloop.training.trainer import SyncTrainer

    with pytest.raises(ConfigError, match=complaint):
        SyncTrainer(OmegaConf.create(resolve(["recipe=l40s", *override.split()]).resolved()))


@pytest.mark.slow
@pytest.mark.parametrize("first", ["verl", "minigrid_agentloop.training.cpu.platform"])
def test_the_plugin_registers_whatever_is_imported_first_and_from_any_folder(first, tmp_path):
    code = (
        f"import os; os.environ['VERL_PLATFORM'] = 'cpu'; import {first}\n"
        "from verl.experimental.agent_loop.agent_loop import _agent_loop_registry as loops\n"
        "from verl.trainer.ppo.v1 import get_trainer_cls\n"
        "from verl.utils.device import get_device_name\n"
        "print(get_trainer_cls('minigrid').__name__, 'minigrid' in loops, get_device_name())\n"
        "import sys; print([name for name in ('trl', 'minigrid_agentloop.training.patches') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-2:] == ["make_trainer True cpu", "[]"]  # and an unrelated job is left as it was


async def test_a_template_that_always_thinks_gets_room_for_it(tree, tokenizer, templates):
    thinker = copy.copy(tokenizer)
    thinker.chat_template = (templates / "qwen3_thinking_2507.jinja").read_text()
    sampler = ScriptedSampler(thinker, "Hm. " * 200 + "</think>\n\nforward")
    outputs = await run_loop(tree, thinker, sampler)
    assert {params["max_tokens"] for _, _, params in sampler.calls} == {1040}
    rollout = tree.actor_rollout_ref.rollout
    assert all(len(prompt) + 1040 <= rollout.max_model_len for _, prompt, _ in sampler.calls)
    assert all(400 < len(output.response_ids) <= rollout.response_length for output in outputs)
    assert outputs[-1].reward_score == 0  # no turn was an invalid action
