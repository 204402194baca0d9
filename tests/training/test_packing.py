import pytest
import torch

from minigrid_agentloop.training.packing import PackingTrial
from tests.support.families import save_family


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("family", "can_pack"), [("experts", True), ("window", True), ("hybrid", False)])
def test_only_a_model_that_keeps_sequences_apart_is_packed(family, can_pack, dtype, tmp_path):
    model = save_family(family, tmp_path).to(dtype)
    assert PackingTrial(model, "cpu", dtype).can_pack(with_boundaries=False) == can_pack


def test_a_leak_that_is_as_faint_as_rounding_is_found(tmp_path):
    model = save_family("hybrid", tmp_path)
    model.model.language_model.layers[0].linear_attn.out_proj.weight.data *= 1e-6
    assert not PackingTrial(model, "cpu", torch.float32).can_pack(with_boundaries=False)


def test_a_tree_that_computes_something_else_is_not_used(tmp_path):
    model = save_family("tied", tmp_path)
    assert PackingTrial(model, "cpu", torch.float32).can_share_prefixes()
    model.model.layers[0].register_forward_hook(lambda _, __, states: states + states.roll(1, dims=1))
    assert not PackingTrial(model, "cpu", torch.float32).can_share_prefixes()
