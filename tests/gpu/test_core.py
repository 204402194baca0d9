"""The engine's core on a real GPU, with a random model of Qwen3-4B's shape. It needs no verl, Ray or vLLM:

    pytest tests/gpu -m cuda -s

It takes a card of 40 GB. Each test also runs on a CPU with a small model, so that it keeps working until there is one.
"""

import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from transformers import Qwen3Config

from minigrid_agentloop.models.memory_fit import GIB, micro_batch_bytes
from minigrid_agentloop.models.shape import ModelShape
from minigrid_agentloop.training.prefix_tree import alike_together
from tests.support import passes
from tests.support.passes import Batch


@dataclass
class Scale:
    device: str
    architecture: Qwen3Config
    most_tokens: int  # in a micro-batch

    def group(self, shares, seed=0):
        """Episodes of action replies, whose lengths are these shares of a micro-batch."""
        lengths = [int(share * self.most_tokens) for share in shares]
        return passes.group_of_episodes(lengths, self.most_tokens // 16, reply_tokens=3, view_tokens=40, seed=seed)


HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SMALL = Qwen3Config(hidden_size=64, intermediate_size=256, num_hidden_layers=2, vocab_size=2048, **HEADS)
NEEDS_A_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
SCALES = [
    pytest.param(Scale("cuda:0", passes.QWEN3_4B, passes.MOST_TOKENS), id="cuda", marks=NEEDS_A_GPU),
    pytest.param(Scale("cpu", SMALL, 128), id="cpu"),
]


@pytest.fixture(params=SCALES)
def scale(request):
    return request.param


@pytest.fixture
def model(scale):
    torch.manual_seed(0)
    return passes.random_model(scale.architecture, scale.device)


def log_probs_and_gradient(model, batch, share_prefixes):
    model.zero_grad()
    log_probs = passes.train_on(model, batch, share_prefixes)
    gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad]
    return {"log-probs": log_probs, "gradient": torch.cat(gradients).float()}


def peak_bytes(model, work):
    if model.device.type == "cpu":
        return passes.counted_peak(model, work)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def test_shared_prefixes_round_no_worse_than_separate_sequences(model, scale):
    """In bf16 the two cannot agree exactly, so each is held against the same weights in fp32."""
    batch = scale.group([0.35, 0.3, 0.2, 0.15])
    shared = log_probs_and_gradient(model, batch, share_prefixes=True)
    separate = log_probs_and_gradient(model, batch, share_prefixes=False)
    exact = log_probs_and_gradient(model.float(), batch, share_prefixes=False)
    shared_in_fp32 = log_probs_and_gradient(model, batch, share_prefixes=True)

    def error(found, name):
        return ((found[name] - exact[name]).norm() / exact[name].norm()).item()

    for name in exact:
        print(f"\nError of the {name} in bf16: {error(shared, name):.1e} shared, {error(separate, name):.1e} separate")
        assert error(shared_in_fp32, name) < 1e-3
        assert error(shared, name) < 2 * error(separate, name)


def test_report_the_time_and_memory_of_a_step(model, scale):
    """At the batch of `l40s`: four groups of eight episodes. Each way must train on the same tokens."""
    groups = [scale.group([1.0, 0.7, 0.5, 0.4, 0.3, 0.2, 0.2, 0.2], seed) for seed in range(4)]
    batch = Batch(
        [sequence for group in groups for sequence in group.sequences],
        [mask for group in groups for mask in group.loss_masks],
    )
    micro_batches = [batch.select(rows) for rows in alike_together(batch.sequences, scale.most_tokens)]
    ways = {"shared prefixes": (True, "sdpa"), "separate, sdpa": (False, "sdpa")}
    if scale.device != "cpu" and find_spec("flash_attn"):
        ways["separate, flash-attn"] = (False, "flash_attention_2")

    mean_log_probs = []
    for name, way in ways.items():
        # Finding the peak also warms the kernels up.
        peak = max(peak_bytes(model, partial(passes.train_on, model, each, *way)) for each in micro_batches[:4])
        if scale.device != "cpu":
            torch.cuda.synchronize()
        start = time.perf_counter()
        log_probs = torch.cat([passes.train_on(model, each, *way) for each in micro_batches]).cpu()  # waits for a GPU
        seconds = time.perf_counter() - start
        print(
            f"\n{name}: {seconds:.2f} s for {len(micro_batches)} micro-batches, {peak / GIB:.2f} GiB over the weights"
        )
        assert len(log_probs) == sum(map(sum, batch.loss_masks))
        mean_log_probs.append(log_probs.mean().item())
    assert max(mean_log_probs) - min(mean_log_probs) < 0.02


@pytest.mark.parametrize("share_prefixes", [True, False], ids=["shared", "separate"])
@pytest.mark.parametrize("replies", passes.REPLY_TOKENS)
def test_the_peak_is_within_the_estimate(model, scale, replies, share_prefixes):
    reply_tokens = passes.REPLY_TOKENS[replies]
    batch = passes.fullest_micro_batch(scale.most_tokens, reply_tokens)
    peak = peak_bytes(model, partial(passes.train_on, model, batch, share_prefixes))
    estimate = micro_batch_bytes(ModelShape.of(scale.architecture), scale.most_tokens, reply_tokens)
    print(f"\n{replies}: a peak of {peak / 2**20:,.1f} MiB, and an estimate of {estimate / 2**20:,.1f}")
    assert peak <= estimate <= 3 * peak


@pytest.mark.slow
def test_this_file_runs_where_the_training_packages_are_missing():
    missing = ["verl", "ray", "vllm", "tensordict", "transfer_queue", "hypothesis"]
    options = [__file__, "-k", "round_no_worse and cpu", "-p", "no:cacheprovider", "--disable-plugin-autoload"]
    code = f"import sys, pytest; sys.modules.update(dict.fromkeys({missing})); sys.exit(pytest.main({options}))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
