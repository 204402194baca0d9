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


def build(kind, packed, precision, model=None, schedule=None):
    import torch
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig

    torch.manual_seed(0)
    model = {"path": str(MODEL), "lora_rank": 4, "override_config": {"attn_implementation": "sdpa"}} | (model or {})
    schedule = {"lr_warmup_steps": 5, "total_training_steps": 9} | (schedule or {})
    engine = kind(
        HFModelConfig(use_remove_padding=packed, **model),
        FSDPEngineConfig(strategy="fsdp2", use_torch_compile=False, mixed_precision=precision),
        FSDPOptimizerConfig(lr=1.0, zero_indexed_step=False, **schedule),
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


def rates(engine, steps):
    """Those that the optimizer has at each step, and those that are reported for the steps."""
    pairs = [(engine.optimizer.param_groups[0]["lr"], engine.lr_scheduler_step()) for _ in range(steps)]
    return list(zip(*pairs, strict=True))


def packing_error(engine, model):
    """How far the log-probs of a batch that asks for packing are from those of each sequence alone."""
    import torch
    from verl.utils.tensordict_utils import get_tensordict

    from minigrid_agentloop.sampler.allowed import rule_out
    from minigrid_agentloop.sampler.loading import placeholder_ids

    rows = [torch.arange(length, 2 * length) for length in (9, 30, 5, 12)]
    columns = {"input_ids": rows, "position_ids": [row - row[0] for row in rows]}
    columns["loss_mask"] = [torch.ones(len(row) - 1).long() for row in rows]
    batch = get_tensordict(
        {name: torch.nested.nested_tensor(column, layout=torch.jagged) for name, column in columns.items()},
        {"temperature": 1.0, "max_token_len_per_gpu": 40, "use_remove_padding": True},
    )
    errors = []
    for row, ours in zip(rows, engine.infer_batch(batch)["model_output"]["log_probs"].unbind(), strict=True):
        alone = rule_out(model(input_ids=row[None], use_cache=False).logits[0, :-1], placeholder_ids(model.config))
        errors.append((ours[:-1] - alone.log_softmax(-1).gather(1, row[1:, None])[:, 0]).abs().max().item())
    return max(errors)


def other_families(folder):
    from minigrid_agentloop.errors import ConfigError
    from minigrid_agentloop.training.engine import Engine
    from tests.support.families import save_family, with_random_adapter

    found = {}
    for family in ("hybrid", "experts", "tied"):
        model = save_family(family, folder / family)
        path = {"path": str(folder / family)}
        in_16_bits = build(Engine, True, None, path)
        engine = build(Engine, True, FP32, path)
        found[family] = {"pads": [engine._must_pad, in_16_bits._must_pad], "error": packing_error(engine, model)}
        found[family]["shares"] = [engine._can_share, in_16_bits._can_share]
        found[family]["trained"] = [name for name, each in engine.module.named_parameters() if each.requires_grad]
        engine._must_pad = False
        found[family]["error if packed"] = packing_error(engine, model)

    with_random_adapter(model, ["q_proj"]).save_pretrained(folder / "plain")
    with_random_adapter(model.base_model, ["k_proj"]).save_pretrained(folder / "misnamed")
    with_random_adapter(save_family("tied", folder / "tied"), ["q_proj"], use_rslora=True).save_pretrained(
        folder / "rs"
    )
    options = {name: {"lora_adapter_path": str(folder / name)} for name in ("plain", "misnamed", "rs")}
    options["merged head"] = {"target_modules": ["lm_head"], "lora": {"merge": True}}
    for name, option in options.items():
        try:
            build(Engine, False, FP32, path | option)
        except ConfigError as error:
            found[f"refused/{name}"] = str(error)
    return found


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
        found[f"{name}/rates"] = rates(engine, 6)
    for steps, warm_up in ((1, 0), (4, 0), (4, 2)):
        cosine = {"lr_scheduler_type": "cosine", "total_training_steps": steps, "lr_warmup_steps": warm_up}
        found[f"cosine {steps} {warm_up}"] = rates(build(Engine, False, FP32, schedule=cosine), steps)
    gradients = [scores_and_gradient(engine, **{SHARE_PREFIXES: True})[1] for engine in engines.values()]
    found["bf16"] = torch.cosine_similarity(*gradients, dim=0).item()
    found |= other_families(Path(meeting_place).parent)
    os.environ.update(VERL_ENGINE_DEVICE="cuda", VERL_ENGINE_VENDOR="nvidia")
    found["on a GPU"] = EngineRegistry.get_engine_cls("language_model", "fsdp2") is Engine
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    command = [sys.executable, "-m", "tests.training.test_engine", tmp_path_factory.mktemp("engine") / "store"]
    env = os.environ | {"VERL_PLATFORM": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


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


@pytest.mark.parametrize(
    ("schedule", "wanted"),
    [
        ("ours/rates", [0.2, 0.4, 0.6, 0.8, 1, 1]),
        ("cosine 1 0", [1]),
        ("cosine 4 0", [1, 0.8536, 0.5, 0.1464]),
        ("cosine 4 2", [0.5, 1, 1, 0.5]),
    ],
)
def test_no_step_is_at_rate_0_and_each_reports_its_own_rate(found, schedule, wanted):
    used, reported = found[schedule]
    assert used == reported == pytest.approx(wanted, abs=1e-4)
    assert found["theirs/rates"][0][0] == 0


def test_a_model_that_leaks_between_packed_sequences_is_padded(found):
    hybrid = found["hybrid"]
    assert hybrid["pads"] == [True, True] and hybrid["shares"] == [False, False]
    assert hybrid["error"] < 1e-5 and hybrid["error if packed"] > 0.01


@pytest.mark.parametrize("family", ["experts", "tied"])
def test_other_models_are_packed_and_share_prefixes(found, family):
    assert found[family]["pads"] == [False, False] and found[family]["shares"] == [True, True]
    assert found[family]["error"] < 1e-5


def test_all_linear_leaves_the_experts_and_their_router_alone(found):
    assert {name.split(".")[5] for name in found["experts"]["trained"]} == {"self_attn"}


def test_an_adapter_that_would_be_lost_in_part_is_refused_before_training(found):
    assert "refused/plain" not in found
    assert "does not fit this model" in found["refused/misnamed"]
    assert "only plain LoRA" in found["refused/rs"]
    assert "lora.merge=false" in found["refused/merged head"]


def test_verl_would_choose_it_on_an_nvidia_gpu(found):
    assert found["on a GPU"]


if __name__ == "__main__":
    print(json.dumps(compare(sys.argv[1])))
