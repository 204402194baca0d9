"""Exports, `eval` and the CPU's sampler give what base plus adapter gives, in each family of models."""

import json

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from verl.workers.engine.fsdp.utils import unfuse_moe_params

from minigrid_agentloop.episode.prompts import PromptFormat
from minigrid_agentloop.errors import ConfigError, RunError
from minigrid_agentloop.models import merging
from minigrid_agentloop.models.shards import unpack_checkpoint
from minigrid_agentloop.policies.hf import HfPolicy
from minigrid_agentloop.sampler.actor import Sampler, Sampling
from minigrid_agentloop.sampler.adapters import linear_layers
from minigrid_agentloop.sampler.decoding import Request
from minigrid_agentloop.sampler.loading import load_model
from tests.support.families import logits, save_checkpoint, save_family, with_random_adapter
from tests.support.playing import make_settings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ADAPTERS = [
    ("hybrid", ["q_proj", "v_proj", "up_proj", "down_proj", "in_proj_qkv"]),
    ("experts", "all-linear"),  # which for peft includes the router and the experts
    ("shared experts", "all-linear"),
    ("tied", ["q_proj", "lm_head"]),
    ("tied", ["embed_tokens"]),
]
PROMPTS = [list(range(5, 45)), [7, 8, 9]]  # the second is padded


def assert_sampled_from(model, decoder):
    requests = [Request(prompt, 3, [], temperature=1.0, seed=0) for prompt in PROMPTS]
    decoder.decode(requests)
    for request in requests:
        scores = logits(model, torch.tensor([request.prompt_ids + request.token_ids]))[0, -4:-1]
        if hasattr(model.config, "image_token_id"):
            scores[:, [model.config.image_token_id, model.config.video_token_id]] = -torch.inf
        assert request.logprobs == pytest.approx(scores.log_softmax(-1)[range(3), request.token_ids].tolist(), abs=1e-5)


def hf_policy(model, adapter=None):
    settings = make_settings()
    return HfPolicy(
        str(model), adapter and str(adapter), PromptFormat(settings, AutoTokenizer.from_pretrained(model)), settings
    )


def trained(tmp_path, family, targets):
    """Base plus adapter. The base is in `base`, and the adapter in the checkpoint `actor`."""
    model = save_family(family, tmp_path / "base")
    before = logits(model)
    adapted = with_random_adapter(model, targets)
    assert (logits(adapted) - before).abs().max() > 0.1
    save_checkpoint(adapted, tmp_path / "actor")
    return adapted


@pytest.mark.parametrize(("family", "targets"), ADAPTERS)
@pytest.mark.slow
async def test_each_way_to_use_a_checkpoint_gives_base_plus_adapter(family, targets, tmp_path):
    adapted = trained(tmp_path, family, targets)
    base = str(tmp_path / "base")

    merging.save_merged(tmp_path / "actor", base, tmp_path / "merged", "float32", False)
    merged = type(adapted.get_base_model()).from_pretrained(tmp_path / "merged")
    assert torch.allclose(logits(merged), logits(adapted), atol=1e-4)
    assert not merged.config.tie_word_embeddings

    _, adapter = unpack_checkpoint(tmp_path / "actor", base, tmp_path / "adapter", False)
    reloaded = PeftModel.from_pretrained(load_model(base, torch.float32, False), adapter)
    assert torch.allclose(logits(reloaded), logits(adapted), atol=1e-5)
    assert_sampled_from(adapted, hf_policy(base, adapter)._decoder)

    sampler = Sampler(base, False, Sampling(4096, 3, [], 0))
    for step in range(2):
        await sampler.load(get_peft_model_state_dict(adapted), adapted.peft_config["default"].to_dict(), step)
    assert_sampled_from(adapted, sampler._decoder)


def test_a_tied_model_stays_tied_where_the_adapter_leaves_its_ends_alone(tmp_path):
    adapted = trained(tmp_path, "tied", "all-linear")
    merging.save_merged(tmp_path / "actor", str(tmp_path / "base"), tmp_path / "merged", "bfloat16", False)
    stored = load_file(tmp_path / "merged/model.safetensors")
    assert "lm_head.weight" not in stored and {each.dtype for each in stored.values()} == {torch.bfloat16}
    assert torch.allclose(logits(load_model(tmp_path / "merged", torch.float32, False)), logits(adapted), atol=0.05)


def test_a_merge_that_changes_the_logits_writes_nothing(tmp_path, monkeypatch):
    trained(tmp_path, "tied", ["q_proj", "lm_head"])
    monkeypatch.setattr(merging, "merge", lambda adapted: adapted.merge_and_unload())  # peft's own leaves them tied
    with pytest.raises(RunError, match="Merging the adapter changed its logits"):
        merging.save_merged(tmp_path / "actor", str(tmp_path / "base"), tmp_path / "merged", "float32", False)
    assert not (tmp_path / "merged").exists()


def test_sampling_defaults_without_do_sample_are_exported_as_they_are(tmp_path):
    trained(tmp_path, "tied", ["q_proj"])
    defaults = {"temperature": 0.7, "top_p": 0.8}
    (tmp_path / "base/generation_config.json").write_text(json.dumps(defaults))
    merging.save_merged(tmp_path / "actor", str(tmp_path / "base"), tmp_path / "merged", "float32", False)
    assert json.loads((tmp_path / "merged/generation_config.json").read_text()).items() >= defaults.items()


@pytest.mark.parametrize("fault", ["another layer", "another size", "a lost tensor"])
def test_an_adapter_tensor_with_no_place_is_an_error(fault, tmp_path):
    adapted = trained(tmp_path, "tied", ["q_proj"])
    adapted.save_pretrained(tmp_path / "adapter")
    tensors = load_file(tmp_path / "adapter/adapter_model.safetensors")
    name, tensor = tensors.popitem()
    if fault == "another layer":
        tensors |= {name: tensor, name.replace("layers.1", "layers.2"): tensor.clone()}
    elif fault == "another size":
        tensors[name] = tensor[1:]
    save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
    with pytest.raises(ConfigError, match=r"does not fit this model.*q_proj"):
        hf_policy(tmp_path / "base", tmp_path / "adapter")


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    trained(tmp_path, "tied", ["up_proj"])
    save_family("experts", tmp_path / "other")
    with pytest.raises(ConfigError, match="up_proj, which the model lacks"):
        unpack_checkpoint(tmp_path / "actor", str(tmp_path / "other"), tmp_path / "adapter", False)


def test_an_adapter_made_without_the_vision_tower_plays_too(tmp_path):
    whole = save_family("hybrid", tmp_path / "base")
    text_only = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert torch.allclose(logits(text_only), logits(whole), atol=1e-5)
    adapted = with_random_adapter(text_only, ["q_proj", "up_proj"])
    adapted.save_pretrained(tmp_path / "adapter")
    assert_sampled_from(adapted, hf_policy(tmp_path / "base", tmp_path / "adapter")._decoder)


def test_all_linear_layers_are_those_that_vllm_can_adapt(tmp_path):
    model = save_family("shared experts", tmp_path)
    names = get_peft_model_state_dict(with_random_adapter(model, linear_layers(model)))
    assert any("shared_expert.up_proj" in name for name in names)
    assert not any(part in name for name in names for part in (".experts.", ".gate.", "expert_gate", "lm_head"))


async def test_the_sampler_takes_whole_experts_as_verl_sends_them(tmp_path):
    model = save_family("experts", tmp_path)
    sampler = Sampler(str(tmp_path), False, Sampling(4096, 3, [], 0))
    model.model.layers[0].mlp.experts.gate_up_proj.data.normal_()
    weights = dict(unfuse_moe_params(model.state_dict().items()))
    await sampler.load(weights, None, 1)
    assert_sampled_from(model, sampler._decoder)
    del weights["model.norm.weight"]
    with pytest.raises(RuntimeError, match=r"model\.norm\.weight"):
        await sampler.load(weights, None, 2)


def test_a_model_with_no_attention_is_refused_in_a_sentence(tmp_path):
    save_family("no attention", tmp_path)
    with pytest.raises(ConfigError, match="a falcon_mamba model has none"):
        hf_policy(tmp_path)
