"""Our FSDP2 engine beside verl's own. As a script this is the comparison, since verl picks its platform on import."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
MODEL = Path(__file__).parents[1] / "stored/torch-2.13/tiny-model"
FP32 = {"param_dtype": "fp32", "reduce_dtype": "fp32", "buffer_dtype": "fp32"}


def build(kind, packed, precision):
    import torch
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig

    torch.manual_seed(0)
    attention = {"attn_implementation": "sdpa"}
    engine = kind(
        HFModelConfig(path=str(MODEL), lora_rank=4, use_remove_padding=packed, override_config=attention),
        FSDPEngineConfig(strategy="fsdp2", use_torch_compile=False, mixed_precision=precision),
        FSDPOptimizerConfig(lr=1.0, lr_warmup_steps=5, total_training_steps=9, zero_indexed_step=False),
        CheckpointConfig(),
    )
    engine.initialize()
    return engine


def scores_and_gradient(engine, **options):
    """Of sequences that begin alike, whose masks cover only their ends, and one of which has no trained token."""
    import torch
    from verl.utils.tensordict_utils import get_tensordict

    torch.manual_seed(1)
    lengths, start = [9, 30, 2, 17, 6, 30, 120], torch.randint(200, [20])
    masks = [torch.randint(2, [int(torch.randint(1, length, []))]) * (length != 6) for length in lengths]
    columns = {
        "input_ids": [torch.cat([start[: n - 1], torch.randint(200, [max(1, n - 20)])]) for n in lengths],
        "position_ids": list(map(torch.arange, lengths)),
    }
    batch = get_tensordict(
        {
            name: torch.nested.nested_tensor(rows, layout=torch.jagged)
            for name, rows in (columns | {"loss_mask": masks}).items()
        },
        {"temperature": 1.3, "calculate_entropy": True, "use_remove_padding": engine.use_remove_padding} | options,
    )
    weights = torch.cat(
        [torch.cat([torch.zeros(n - len(m) - 1), m, torch.zeros(1)]) for n, m in zip(lengths, masks, strict=True)]
    )

    def loss(model_output, **_):
        return ((model_output["log_probs"].values() + model_output["entropy"].values()) * weights).sum(), {}

    engine.module.train()  # so that layers are computed again in the backward pass
    value, output = engine.forward_step(batch, loss, forward_only=False)
    value.backward()
    gradient = [each.grad.full_tensor().flatten() for each in engine.module.parameters() if each.requires_grad]
    engine.reported = output["metrics"]
    return output["model_output"]["log_probs"].values() * weights, torch.cat(gradient)


def over_micro_batches(engine, **options):
    """The log-probs of a pass without gradients, and an update's gradient and metrics, for two interleaved groups."""
    import torch
    from verl.utils.tensordict_utils import get_tensordict

    torch.manual_seed(2)
    prompts = torch.randint(200, [2, 12])
    rows = [torch.cat([prompts[number % 2], torch.arange(number, number + 4)]) for number in range(6)]
    columns = {"input_ids": rows, "position_ids": [torch.arange(16)] * 6, "loss_mask": [torch.ones(4).long()] * 6}
    batch = get_tensordict(
        {name: torch.nested.nested_tensor(column, layout=torch.jagged) for name, column in columns.items()},
        {"temperature": 1.0, "max_token_len_per_gpu": 50} | options,
    )

    def trained(log_probs):
        return log_probs.values().view(-1, 16)[:, 11:15]

    def loss(model_output, data, **_):
        return trained(model_output["log_probs"]).sum() / data["batch_num_tokens"] * data["dp_size"], {}

    engine.optimizer_zero_grad()
    log_probs = trained(engine.infer_batch(batch)["model_output"]["log_probs"])
    engine.reported = engine.forward_backward_batch(batch, loss)["metrics"]
    gradient = [each.grad.full_tensor().flatten() for each in engine.module.parameters() if each.requires_grad]
    return log_probs, torch.cat(gradient)


def relative_errors(ours, theirs):
    return [((a - b).abs().max() / b.abs().max()).item() for a, b in zip(ours, theirs, strict=True)]


def merging_error(engine):
    """How far the merged weights that a sampler gets are from W + BA, and how far W itself then is from what it was."""
    import torch

    layer = engine.module.base_model.model.model.layers[0].mlp.up_proj
    with torch.no_grad():
        layer.lora_B.default.weight.to_local().normal_()
    frozen = layer.base_layer.weight.full_tensor().clone()
    update = layer.lora_B.default.weight.full_tensor() @ layer.lora_A.default.weight.full_tensor()
    engine.model_config.lora["merge"] = True
    sent = dict(engine.get_per_tensor_param()[0])["model.layers.0.mlp.up_proj.weight"]
    errors = sent - frozen - layer.scaling["default"] * update, layer.base_layer.weight.full_tensor() - frozen
    return [error.abs().max().item() for error in errors]


def compare(meeting_place):
    import torch
    from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

    from minigrid_agentloop.training.engine import Engine
    from minigrid_agentloop.training.signals import COMPUTED_TOKENS, SHARE_PREFIXES

    torch.distributed.init_process_group("gloo", f"file://{meeting_place}", world_size=1, rank=0)
    found = {}
    for packed in (True, False):
        stock = build(FSDPEngineWithLMHead, packed, FP32)
        theirs = scores_and_gradient(stock)
        found[f"packed={packed}"] = relative_errors(scores_and_gradient(build(Engine, packed, FP32)), theirs)
        sharing = build(Engine, packed, FP32)
        errors = relative_errors(scores_and_gradient(sharing, **{SHARE_PREFIXES: True}), theirs)
        found[f"shared, packed={packed}"] = [errors, sharing.reported[COMPUTED_TOKENS]]
    ours = over_micro_batches(sharing, use_remove_padding=False, **{SHARE_PREFIXES: True})
    errors = relative_errors(ours, over_micro_batches(stock, use_remove_padding=False))
    found["micro-batches"] = [errors, sharing.reported[COMPUTED_TOKENS]]
    found["merged"] = [merging_error(build(kind, True, FP32)) for kind in (Engine, FSDPEngineWithLMHead)]
    engines = {"ours": build(Engine, True, None), "theirs": build(FSDPEngineWithLMHead, True, None)}
    for name, engine in engines.items():
        found[f"{name}/types"] = sorted({(each.requires_grad, str(each.dtype)) for each in engine.module.parameters()})
        found[f"{name}/rates"] = [
            engine.optimizer.param_groups[0]["lr"],
            *(engine.lr_scheduler_step() for _ in range(5)),
        ]
    gradients = [scores_and_gradient(engine, **{SHARE_PREFIXES: True})[1] for engine in engines.values()]
    found["bf16"] = torch.cosine_similarity(*gradients, dim=0).item()
    os.environ.update(VERL_ENGINE_DEVICE="cuda", VERL_ENGINE_VENDOR="nvidia")
    found["on a GPU"] = EngineRegistry.get_engine_cls("language_model", "fsdp2") is Engine
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    command = [sys.executable, "-P", __file__, tmp_path_factory.mktemp("engine") / "store"]
    env = os.environ | {"VERL_PLATFORM": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


@pytest.mark.parametrize("packed", [True, False])
def test_scoring_only_trained_tokens_gives_verls_log_probs_and_gradient(found, packed):
    assert max(found[f"packed={packed}"]) < 1e-5


@pytest.mark.parametrize("packed", [True, False])
def test_so_does_computing_a_shared_prefix_once(found, packed):
    errors, computed = found[f"shared, packed={packed}"]
    assert max(errors) < 1e-5 and computed == 20 + 1 + 10 + 1 + 1 + 1 + 10 + 100


def test_so_does_keeping_each_group_in_one_micro_batch(found):
    errors, computed = found["micro-batches"]
    assert max(errors) < 1e-5 and computed == [12 + 3 * 4] * 2


def test_frozen_weights_take_half_the_memory_and_the_adapter_stays_in_fp32(found):
    assert found["ours/types"] == [[False, "torch.bfloat16"], [True, "torch.float32"]]
    assert found["theirs/types"] == [[False, "torch.float32"], [True, "torch.float32"]]
    assert found["bf16"] > 0.999


def test_merged_weights_reach_a_sampler_unrounded(found):
    (ours, left_behind), (theirs, _) = found["merged"]
    assert ours < 1e-5 < theirs and left_behind == 0


def test_a_constant_schedules_first_step_is_not_wasted(found):
    assert found["ours/rates"] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 1]) and found["theirs/rates"][0] == 0


def test_verl_would_choose_it_on_an_nvidia_gpu(found):
    assert found["on a GPU"]


if __name__ == "__main__":
    print(json.dumps(compare(sys.argv[1])))
