"""A real llama.cpp server. It runs where `llama-server` is on the PATH and the `gguf` package is installed."""

import json
import shutil
import subprocess

import httpx
import pytest
from huggingface_hub import hf_hub_download

from tests.conftest import SMOLLM
from tests.support.commands import evaluate
from tests.support.servers import free_port, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")]


def write_gguf(folder, path):
    from safetensors.torch import load_file

    gguf = pytest.importorskip("gguf")
    config, bpe = (json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer"))
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    vocabulary, special = bpe["model"]["vocab"], {token["content"] for token in bpe["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(hf_hub_download(SMOLLM, "model.safetensors")).items():
        count = heads.get(name.split(".")[-2])
        if count:  # llama.cpp rotates neighbouring channels
            weight = weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        weight = weight.half() if weight.dim() > 1 else weight.float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def is_up(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.ConnectError:
        return False


@pytest.fixture(scope="module")
def llama_server(tmp_path_factory, smollm_folder, templates):
    """SmolLM2, whose own template has no tools, under Qwen2.5's."""
    folder, port = tmp_path_factory.mktemp("llama"), free_port()
    write_gguf(smollm_folder, folder / "model.gguf")
    (folder / "template.jinja").write_text((templates / "qwen2_5.jinja").read_text())
    options = f"-m model.gguf --jinja --chat-template-file template.jinja -c 4096 -np 1 -t 1 --offline --port {port}"
    with subprocess.Popen(["llama-server", "--host", "127.0.0.1", *options.split()], cwd=folder) as server:
        try:
            wait_until(lambda: is_up(f"http://127.0.0.1:{port}"), 120)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def test_it_plays_by_tool_calls(llama_server, tmp_path):
    # So small a model has not learned to call tools. It is held to the server's grammar, and made to begin at once.
    request = "{tool_choice:required,logit_bias:[['<',6]]}"
    _, episodes = evaluate(
        tmp_path,
        *("minigrid.eval.policy=openai", f"minigrid.eval.base_url={llama_server}", "minigrid.eval.model=smollm2"),
        *("minigrid.prompt.format=tool", "minigrid.prompt.max_reply_tokens=48"),
        *("minigrid.eval.episodes=2", "minigrid.episode.max_turns=4", f"+minigrid.eval.request_args={request}"),
    )
    turns = [turn for episode in episodes for turn in episode["turns"]]
    assert sum(turn["action"] is not None for turn in turns) > len(turns) / 2
    assert all("<tool_call>" in turn["reply"] for turn in turns if turn["action"])
