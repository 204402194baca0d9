"""Published models' configs, shrunk. Each must still make a model that runs, of the same kind."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from minigrid_agentloop.config.settings import TinySettings
from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.launcher.checks.model_files import check_vllm_runs_on_a_cpu
from minigrid_agentloop.models.shrinking import shrink


def sizes(width, inner, layers, heads, key_heads, **others):
    """The vocabulary is not the published one, whose embeddings would take most of each test's time."""
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": 1000,
        **others,
    }


def multimodal_rope(section, **others):
    return {"rope_type": "default", "rope_theta": 1e6, "mrope_section": section, **others}


LLAMA_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 8192}
LLAMA_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
TEXT_MODELS = {
    "Qwen3-4B": ("qwen3", sizes(2560, 9728, 36, 32, 8, head_dim=128, tie_word_embeddings=True)),
    "Qwen2.5-7B": ("qwen2", sizes(3584, 18944, 28, 28, 4)),
    "Llama-3.1-8B": ("llama", sizes(4096, 14336, 32, 32, 8, rope_parameters=LLAMA_ROPE, max_position_embeddings=2**17)),
    "SmolLM2-1.7B": ("llama", sizes(2048, 8192, 24, 32, 32, tie_word_embeddings=True)),
    "Qwen3-30B-A3B": ("qwen3_moe", sizes(2048, 6144, 48, 32, 4, head_dim=128, num_experts=128, num_experts_per_tok=8)),
    "Mixtral-8x7B": ("mixtral", sizes(4096, 14336, 32, 32, 8, num_local_experts=8)),
    "gemma-3-1b": ("gemma3_text", sizes(1152, 6912, 26, 4, 1, head_dim=256, sliding_window=512)),
}
VISION_MODELS = {
    "qwen3_vl": {
        "text_config": sizes(
            2560, 9728, 36, 32, 8, head_dim=128, rope_parameters=multimodal_rope([24, 20, 20], mrope_interleaved=True)
        ),
        "vision_config": {"depth": 24, "hidden_size": 1024, "out_hidden_size": 2560},
        "tie_word_embeddings": True,
    },
    "qwen3_5": {
        "text_config": sizes(
            2560, 9216, 32, 16, 4, head_dim=256, rope_parameters=multimodal_rope([11, 11, 10], mrope_interleaved=True)
        ),
        "tie_word_embeddings": True,
    },
    "qwen2_5_vl": {"text_config": sizes(3584, 18944, 28, 28, 4, rope_parameters=multimodal_rope([16, 24, 24]))},
    "qwen2_vl": {"text_config": sizes(3584, 18944, 28, 28, 4, rope_parameters=multimodal_rope([16, 24, 24]))},
}


def published(name):
    kind, values = TEXT_MODELS[name]
    return AutoConfig.for_model(kind, **values)


def shrunk_model(real, loader, folder):
    """By way of a file, as verl and vLLM get it."""
    before = real.to_dict()
    shrink(real, TinySettings()).save_pretrained(folder)
    small = AutoConfig.from_pretrained(folder)
    assert real.to_dict() == before and type(small) is type(real)

    old, new = real.get_text_config(), small.get_text_config()
    assert new.num_attention_heads / new.num_key_value_heads == old.num_attention_heads / old.num_key_value_heads
    assert new.num_attention_heads % 2 == 0 and (new.num_key_value_heads % 2 == 0 or old.num_key_value_heads == 1)
    assert set(getattr(new, "layer_types", ())) == set(getattr(old, "layer_types", ()))
    assert (new.vocab_size, new.max_position_embeddings) == (old.vocab_size, old.max_position_embeddings)
    model = loader.from_config(small)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == real.tie_word_embeddings
    assert model.num_parameters() < 5e6
    return model


def assert_every_weight_is_used(model, **inputs):
    model(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert [name for name, weight in model.named_parameters() if not 0 < weight.grad.norm() < torch.inf] == []


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_text_model(name, tmp_path):
    real = published(name)
    model = shrunk_model(real, AutoModelForCausalLM, tmp_path)
    assert model.config.rope_parameters == real.rope_parameters
    assert any("experts" in key for key in model.state_dict()) == (name in ("Qwen3-30B-A3B", "Mixtral-8x7B"))
    assert_every_weight_is_used(model, input_ids=torch.arange(5, 25)[None])


@pytest.mark.parametrize("kind", VISION_MODELS)
def test_a_vision_model_reads_the_patches_of_its_own_processor(kind, tmp_path):
    real = AutoConfig.for_model(kind, **VISION_MODELS[kind], image_token_id=9)
    model = shrunk_model(real, AutoModelForImageTextToText, tmp_path)
    tower = real.vision_config
    ids = torch.tensor([[5, 9, 9, 9, 9, 6, 7]])
    assert_every_weight_is_used(
        model,
        input_ids=ids,
        mm_token_type_ids=(ids == 9).int(),
        pixel_values=torch.randn(16, 3 * tower.temporal_patch_size * tower.patch_size**2),
        image_grid_thw=torch.tensor([[1, 4, 4]]),
    )


def test_what_cannot_be_rehearsed_is_refused_with_a_way_out():
    for architecture in (*map(published, TEXT_MODELS), AutoConfig.for_model("qwen3_5")):
        check_vllm_runs_on_a_cpu(architecture)
    for kind, lacking in {"gemma2": "a cap on", "deepseek_v3": "latent", "llama4": "chunked_attention"}.items():
        with pytest.raises(ConfigError, match=rf"{lacking}.*minigrid\.tiny\.architecture=qwen3"):
            check_vllm_runs_on_a_cpu(AutoConfig.for_model(kind))
    with pytest.raises(ConfigError, match="gpt2 cannot be shrunk"):
        shrink(AutoConfig.for_model("gpt2"), TinySettings())
