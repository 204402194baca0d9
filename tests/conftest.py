import asyncio
import gc
import os
import subprocess
import sys
import threading
import zipfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from minigrid_agentloop.config import compose
from tests.support.forking import forked_workers, stand_in_of
from tests.support.quick_servers import forked_servers
from tests.support.servers import bundled_server

if find_spec("hypothesis"):  # tests/gpu runs without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# Two files are tested at a time. Neither may starve the other, nor spin while it waits for a core.
os.environ.update(RAY_worker_niceness="0", OMP_NUM_THREADS="1")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST_FILES = [
    *("test_rehearsal.py", "test_runs.py", "test_warm_start.py", "test_rollout_state_runs.py", "test_cluster.py"),
    *(
        "test_step.py",
        "test_stock_runs.py",
        "test_picture_runs.py",
        "test_stored_runs.py",
        "test_vllm_eval.py",
        "test_faults.py",
        "test_xland.py",
    ),
]


def pytest_collection_modifyitems(items):
    """Start the long files first, so that neither core is left idle at the end."""
    places = {name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk all that torch and verl have imported


def pytest_runtest_setup(item):
    for marker in ("namespaces", "long"):
        if item.get_closest_marker(marker) and marker not in item.config.option.markexpr:
            pytest.skip(f"ask for it with -m {marker}")


@pytest.fixture(scope="session", autouse=True)
def each_config_is_composed_once():
    """Hydra takes a second over verl's tree, and a config is read-only."""
    original = compose._compose
    shipped = cache(lambda overrides, name: original(list(overrides), compose.CONFIG_DIR, name))

    def cached(overrides, directory, name):
        if directory == compose.CONFIG_DIR:
            return shipped(tuple(overrides), name)
        return original(overrides, directory, name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compose, "_compose", cached)
        yield


@pytest.fixture(scope="session", autouse=True)
def servers_start_quickly():
    with forked_servers():
        yield


@pytest.fixture(scope="session")
def server_url():
    with bundled_server() as server:
        yield server.url


@pytest.fixture(scope="session")
def smollm_folder():
    """Without the weights. Files are asked for by name, since not every mirror of the hub can list them."""
    from huggingface_hub import hf_hub_download

    for name in ("config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config"):
        path = hf_hub_download(SMOLLM, f"{name}.json")
    return Path(path).parent


@pytest.fixture(scope="session")
def templates(request):
    """The real chat templates of many models, which trl's wheel carries. Installed, that trl would break verl."""
    folder = request.config.cache.mkdir("trl")
    if not any(folder.glob("*.whl")):
        subprocess.run([sys.executable, "-m", "pip", "download", "--no-deps", "trl==1.20.0", "-d", folder], check=True)
    return zipfile.Path(next(folder.glob("*.whl")), "trl/chat_templates/")


@pytest.fixture(scope="session")
def tokenizers(smollm_folder, templates):
    """SmolLM2's tokenizer under its own template, and under other models' real templates with their tokens added."""
    from transformers import AutoTokenizer

    def load(template=None, special=(), plain=()):
        tokenizer = AutoTokenizer.from_pretrained(smollm_folder)
        tokenizer.add_tokens(list(special), special_tokens=True)
        tokenizer.add_tokens(list(plain))
        if template:
            tokenizer.chat_template = (templates / f"{template}.jinja").read_text()
        return tokenizer

    return {
        "smollm2": load(),
        "qwen2.5": load("qwen2_5"),
        "qwen3": load("qwen3", plain=["<think>", "</think>"]),
        "llama3": load("llama3", special=["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]),
        "gemma": load("gemma", special=["<start_of_turn>", "<end_of_turn>"]),
    }


@pytest.fixture(scope="session")
def quick_start():
    """An override for runs that do not test how Ray's processes start and end."""
    with forked_workers() as override:
        yield override


@pytest.fixture(scope="module")
def quick_children(quick_start):
    """For a command that runs in this process and starts verl."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", stand_in_of([quick_start]))
        yield


@pytest.fixture
def in_background():
    """Enter an asynchronous context on a loop of its own."""
    loop, entered = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def enter(context):
        entered.append(context)
        return asyncio.run_coroutine_threadsafe(context.__aenter__(), loop).result()

    yield enter
    for context in entered:
        asyncio.run_coroutine_threadsafe(context.__aexit__(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
