"""Downloading a model from a mirror that cannot list its files."""

import json

import pytest
from huggingface_hub import hf_hub_download

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.models.hub import download_model

SMALL_FILES = {"config.json": b"{}", "tokenizer.json": b"words", "chat_template.jinja": b"a template"}
INDEX = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors", "c": "two.safetensors"}}).encode()


@pytest.mark.parametrize(
    "weights",
    [
        {"model.safetensors": b"all"},
        {"model.safetensors.index.json": INDEX, "one.safetensors": b"a", "two.safetensors": b"b, c"},
        {"pytorch_model.bin": b"a pickle"},
    ],
)
def test_every_file_arrives_once(hub, weights):
    files = SMALL_FILES | weights
    hub.publish("some/model", files)
    hf_hub_download("some/model", "config.json")  # as the checks do, which leaves a snapshot without weights
    for _ in range(2):
        folder = download_model("some/model")
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == files
    assert sorted(hub.downloads) == sorted(files)


def test_missing_weights_are_an_error(hub):
    hub.publish("some/model", SMALL_FILES)
    with pytest.raises(ConfigError, match=r"Cannot download the model some/model: neither model\.safetensors"):
        download_model("some/model")
    hub.publish("some/model", {"model.safetensors.index.json": INDEX, "one.safetensors": b"a"})
    with pytest.raises(ConfigError, match="Cannot download the model some/model"):
        download_model("some/model")
