"""`eval` with default settings, on a model whose template always thinks."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.support.commands import evaluate
from tests.support.templates import tokenizer_for


@pytest.mark.slow
def test_a_thought_is_not_cut_off_at_an_actions_length(tmp_path, templates):
    tokenizer = tokenizer_for((templates / "qwen3_thinking_2507.jinja").read_text())
    written = tokenizer.encode("ABCDEFGHIJKLMNOPQRSTUVWXYZ</think>drop<|im_end|>", add_special_tokens=False)
    size = len(tokenizer) + len(tokenizer) % 2
    shape = {"vocab_size": size, "hidden_size": size, "intermediate_size": 2, "num_attention_heads": 1}
    model = AutoModelForCausalLM.from_config(LlamaConfig(**shape, num_hidden_layers=1, max_position_embeddings=4096))
    with torch.no_grad():  # each token leads to the next of `written`, from the line break that ends the prompt
        for layer in model.model.layers.parameters():
            layer.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(size))
        model.lm_head.weight.zero_()
        model.lm_head.weight[written, [*tokenizer.encode("\n", add_special_tokens=False), *written[:-1]]] = 1
    model.generation_config.eos_token_id = written[-1]
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")

    overrides = [
        f"minigrid.eval.model={tmp_path / 'model'}",
        "minigrid.eval.episodes=1",
        "minigrid.episode.max_turns=2",
    ]
    _, (episode,) = evaluate(tmp_path / "eval", *overrides)
    assert [(turn["action"], turn["cut_off"]) for turn in episode["turns"]] == [("drop", False)] * 2
