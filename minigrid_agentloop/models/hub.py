"""A model's files on the Hugging Face hub. Some mirrors of it serve files by name, and cannot list them."""

import json
from contextlib import suppress
from pathlib import Path

import httpx
import huggingface_hub as hub
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from minigrid_agentloop.errors import ConfigError, one_line

_PATTERNS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "*.safetensors"]
_OTHER_FORMATS = ["*/*", "consolidated*"]
_USUAL_FILES = """
    generation_config.json  tokenizer_config.json  tokenizer.json  tokenizer.model  vocab.json  merges.txt
    special_tokens_map.json  added_tokens.json  chat_template.jinja  chat_template.json
    processor_config.json  preprocessor_config.json  video_preprocessor_config.json
"""
# In order of preference. A model in shards has NAME.index.json instead, which names them.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SECONDS_TO_ANSWER = 5


def file_size(model: str, file: str) -> int | None:
    """In bytes, without a download. It is None if neither the cache nor the hub has the file."""
    try:
        cached = hub.try_to_load_from_cache(model, file)
        if isinstance(cached, str):
            return Path(cached).stat().st_size
        return hub.get_hf_file_metadata(hub.hf_hub_url(model, file), timeout=_SECONDS_TO_ANSWER).size or 0
    except (httpx.HTTPError, OSError, ValueError):
        return None


def download_model(model: str) -> Path:
    """Download once, here, with a progress bar, rather than in several of Ray's processes at once."""
    if Path(model).is_dir():
        return Path(model)
    try:
        folder = Path(hub.hf_hub_download(model, "config.json")).parent
        with suppress(HfHubHTTPError, EntryNotFoundError):
            hub.snapshot_download(model, allow_patterns=_PATTERNS, ignore_patterns=_OTHER_FORMATS)
        if not _has_weights(folder):
            _download_by_name(model, folder)
    except Exception as error:  # the hub's errors share no base
        raise ConfigError(f"Cannot download the model {model}: {one_line(error)}") from None
    return folder


def _download_by_name(model: str, folder: Path) -> None:
    def fetch(file: str) -> None:
        hub.hf_hub_download(model, file, revision=folder.name)  # the folder is named after its commit

    for file in _USUAL_FILES.split():
        if file_size(model, file) is not None:
            fetch(file)
    for weights in WEIGHT_FILES:
        for file in (weights, f"{weights}.index.json"):
            if file_size(model, file) is not None:
                fetch(file)
                for shard in _shards(folder, weights):
                    fetch(shard)
                return
    raise FileNotFoundError(f"neither {' nor '.join(WEIGHT_FILES)} can be fetched, whole or in shards.")


def _shards(folder: Path, weights: str) -> list[str]:
    index = folder / f"{weights}.index.json"
    if not index.exists():
        return [weights]
    return sorted(set(json.loads(index.read_text())["weight_map"].values()))


def _has_weights(folder: Path) -> bool:
    return any(all((folder / shard).exists() for shard in _shards(folder, weights)) for weights in WEIGHT_FILES)
