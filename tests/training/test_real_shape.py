"""The engine's core at Qwen3-4B's shape, on tensors that have a shape, a type and a device, but no data.

The forward pass runs on fake CUDA tensors, which refuse to meet a CPU tensor as real ones do. torch's backward pass
asks the driver about such tensors, so the memory of both passes is counted on the meta device.
"""

from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from minigrid_agentloop.models.memory_fit import GIB, micro_batch_bytes
from minigrid_agentloop.models.shape import ModelShape
from minigrid_agentloop.training import prefix_tree
from minigrid_agentloop.training.prefix_tree import PrefixTree
from minigrid_agentloop.training.scoring import ScoredPositions
from tests.support import passes
from tests.support.passes import MOST_TOKENS, QWEN3_4B, REPLY_TOKENS

pytestmark = pytest.mark.slow
GPU = torch.device("cuda:0")
GROUP = passes.group_of_episodes([1500, 1400, 700, 496], shared_tokens=300, reply_tokens=4, view_tokens=46)


@pytest.fixture(scope="module")
def model():
    """On fake CUDA tensors."""
    model = passes.random_model(QWEN3_4B, "meta")
    with FakeTensorMode():
        for module in model.modules():
            for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                new = torch.empty(old.shape, dtype=old.dtype, device=GPU)
                if isinstance(old, torch.nn.Parameter):
                    new = torch.nn.Parameter(new, old.requires_grad)
                setattr(module, name, new)
    return model


def fake_mode_of(model):
    return next(model.parameters()).fake_mode


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_a_forward_pass_stays_on_the_gpu(model, share_prefixes):
    with fake_mode_of(model):
        loss, log_probs = passes.forward(model, GROUP, share_prefixes)
    assert loss.requires_grad and loss.device == log_probs.device == GPU
    assert log_probs.dtype == torch.float32 and len(log_probs) == sum(map(sum, GROUP.loss_masks))


def test_so_do_temperatures_by_sequence_and_the_limits_on_sampling():
    with FakeTensorMode():
        scored = ScoredPositions.of([[5, 6, 7], [5, 8]], [[1, 1], [1]], GPU, allowed_ids={(1, 0): [8, 9]})
        logits = torch.empty(1, 3, QWEN3_4B.vocab_size, dtype=torch.bfloat16, device=GPU)
        distributions = scored.distributions(logits, torch.ones(2, device=GPU), ruled_out=[0])
        assert scored.spread(scored.of_targets(distributions)).device == GPU


@pytest.mark.parametrize(
    ("part", "tensor"), [(PrefixTree, "positions"), (PrefixTree, "place_in_blocks"), (ScoredPositions, "targets")]
)
def test_a_tensor_that_is_left_on_the_cpu_is_caught(model, part, tensor, monkeypatch):
    make = part.of

    def with_a_cpu_tensor(*arguments):
        made = make(*arguments)
        return replace(made, **{tensor: getattr(made, tensor).cpu()})

    monkeypatch.setattr(part, "of", with_a_cpu_tensor)
    with fake_mode_of(model), pytest.raises(RuntimeError, match="two different devices"):
        passes.forward(model, GROUP, share_prefixes=True)


def fused_attention(*states, **options):
    """The kernel that torch takes on a GPU. On the meta device it would hold a score for each pair of tokens."""
    return torch.ops.aten._scaled_dot_product_flash_attention(*states, **options)[0]


@pytest.mark.parametrize("replies", REPLY_TOKENS)
def test_the_estimate_is_just_above_the_counted_peak(replies, monkeypatch):
    monkeypatch.setattr(prefix_tree, "scaled_dot_product_attention", fused_attention)
    model = passes.random_model(QWEN3_4B, "meta")
    batch = passes.fullest_micro_batch(MOST_TOKENS, REPLY_TOKENS[replies])
    counted = passes.counted_peak(model, lambda: passes.train_on(model, batch, share_prefixes=True))
    estimate = micro_batch_bytes(ModelShape.of(QWEN3_4B), MOST_TOKENS, REPLY_TOKENS[replies])
    print(f"{replies}: {counted / GIB:.2f} GiB counted, {estimate / GIB:.2f} estimated")
    assert counted <= estimate <= 1.5 * counted
