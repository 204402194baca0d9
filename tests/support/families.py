"""Tiny random models of the families that differ from a plain decoder, and adapters and checkpoints for them."""

import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from minigrid_agentloop.models.tiny_tokenizer import PICTURE_TOKENS

TINY = Path(__file__).parents[1] / "stored/torch-2.13/tiny-model"
IDS = torch.arange(5, 45)[None]
_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    "partial_rotary_factor": 0.5,
}
_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
_TOWER |= {"patch_size": 4, "num_position_embeddings": 16}
FAMILIES = {
    "hybrid": ("qwen3_5", _HYBRID),
    "hybrid with experts": ("qwen3_5_moe", _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 24}),
    "experts": ("qwen3_moe", _EXPERTS),
    "shared experts": ("qwen2_moe", _EXPERTS | {"shared_expert_intermediate_size": 24}),
    "tied": ("qwen3", {"tie_word_embeddings": True}),
    "window": ("gemma3_text", {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}),
    "no attention": ("falcon_mamba", {}),
}


def save_family(name, folder):
    """With a tokenizer and no processor, in the class that verl trains."""
    kind, values = FAMILIES[name]
    tokenizer = AutoTokenizer.from_pretrained(TINY)
    tokenizer.add_tokens(list(PICTURE_TOKENS.values()), special_tokens=True)
    text = _TEXT | values | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    if kind.startswith("qwen3_5"):
        ids = {f"{marker}_id": tokenizer.convert_tokens_to_ids(token) for marker, token in PICTURE_TOKENS.items()}
        config = AutoConfig.for_model(kind, text_config=text, vision_config=_TOWER, **ids)
        model = AutoModelForImageTextToText.from_config(config)
        model.model.language_model.layers[0].linear_attn.A_log.data.uniform_(-4, 0)  # trained heads forget slowly
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **text))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


def with_random_adapter(model, targets, **options):
    adapted = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=targets, **options))
    for name, parameter in adapted.named_parameters():
        if ".lora_" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return adapted.eval()


def save_checkpoint(adapted, folder):
    """As verl saves an adapter alone."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor for name, tensor in adapted.state_dict().items() if ".lora_" in name}
    torch.save(tensors, folder / "model_world_size_1_rank_0.pt")
    (folder / "fsdp_config.json").write_text(json.dumps({"world_size": 1}))
    (folder / "lora_train_meta.json").write_text(json.dumps({"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM"}))


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(input_ids=ids).logits
