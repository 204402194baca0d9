"""Putting a LoRA adapter on a model so that all of it counts, and merging it so that nothing else changes."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer
from transformers.pytorch_utils import Conv1D

from minigrid_agentloop.errors import ConfigError, one_line

_PREFIX = "base_model.model."
_LINEAR = (torch.nn.Linear, Conv1D)


def linear_layers(model: Any) -> list[str]:
    """All but the head. vLLM would ignore LoRA on a shared expert's gate, and on the stacked experts that peft adds."""
    head = model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if isinstance(module, _LINEAR) and module is not head]
    return [name for name in names if not name.endswith(".shared_expert_gate")]


def load_adapter(model: Any, path: str) -> Any:
    with _explaining_misfit(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*a tied layer is part of the adapter")  # `merge` sees to that
        return PeftModel.from_pretrained(model, path, strict_adapter_check="error")


def check_adapter_to_train(adapted: Any, path: str) -> None:
    """For an adapter that verl has loaded, with a mere warning for each tensor that it left out."""
    with _explaining_misfit(path):
        adapted.load_adapter(path, "default", is_trainable=True, strict_adapter_check="error")
    config = adapted.peft_config["default"]
    scales = {layer.scaling["default"] for layer in adapted.modules() if isinstance(layer, LoraLayer)}
    trained = [name for name, parameter in adapted.named_parameters() if parameter.requires_grad]
    is_plain = all(re.search(r"\.lora_(embedding_)?[AB]\.default(\.weight)?$", name) for name in trained)
    if not is_plain or scales != {int(config.lora_alpha) / config.r}:
        raise ConfigError(
            f"A checkpoint holds only plain LoRA with one scale, alpha / r, and {path} is more than that. "
            "Merge it into its base with peft, and train that model."
        )


@contextmanager
def _explaining_misfit(path: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:  # peft has no classes for these errors
        raise ConfigError(
            f"The adapter {path} does not fit this model ({one_line(error, 300)}). Give it the base it was made for."
        ) from None


def adapter_tensors(weights: Mapping[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    """The LoRA tensors among a trainer's weights, named as in peft's files. `model` is the base."""
    tensors = {re.sub(r"\.default\b", "", name): tensor for name, tensor in weights.items() if ".lora_" in name}
    # Text gives a vision tower no gradient, and vLLM would refuse the whole adapter for those zeros.
    reads_text = {*model.get_decoder().modules(), model.get_output_embeddings()}
    for module, a, b in list(_pairs(tensors)):
        if _find(model, module) not in reads_text and not tensors[b].any():
            del tensors[a], tensors[b]
    return tensors


def adapter_config(tensors: Mapping[str, torch.Tensor], model: Any, rank: int, alpha: float) -> LoraConfig:
    """The config under which peft has a place for just these tensors. `model` is the base, and may be empty."""
    modules = []
    ranks = {}  # of the parameters that are adapted directly, such as stacked experts
    for name, a, b in _pairs(tensors):
        module = _find(model, name)
        sides = sorted([tensors[a].shape[1], len(tensors[b])])
        own = module.named_parameters(recurse=False)
        fitting = {key: each for key, each in own if sorted(each.shape[-2:]) == sides}
        if len(fitting) != 1:
            raise ConfigError(f"The adapter's {name} has another size than the model's. Check the base model.")
        if isinstance(module, (*_LINEAR, torch.nn.Embedding)):
            modules.append(name)
        else:
            key, parameter = fitting.popitem()
            ranks[f"{name}.{key}"] = len(tensors[a]) // parameter.shape[:-2].numel()
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=sorted(modules),
        target_parameters=sorted(ranks) or None,
        rank_pattern=ranks,
        alpha_pattern={name: alpha * each / rank for name, each in ranks.items()},
    )


def _pairs(tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, str, str]]:
    """The name of each adapted module, and those of its A and B."""
    for name in tensors:
        owner, _, kind = name.rpartition(".lora_")
        if "A" in kind:
            module = owner.removeprefix(_PREFIX).replace(".base_layer", "")
            yield module, name, f"{owner}.lora_{kind.replace('A', 'B')}"


def _find(model: Any, name: str) -> Any:
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise ConfigError(f"The adapter is for {name}, which the model lacks. Check the base model.") from None


def adapts_tied_weights(adapted: Any) -> bool:
    ends = (adapted.get_input_embeddings(), adapted.get_output_embeddings())
    return any(isinstance(end, LoraLayer) for end in ends) and ends[0].weight is ends[1].weight


def untie(adapted: Any) -> None:
    """Call it before merging, which would write the head's update into the embeddings too, and theirs into it."""
    head = adapted.get_output_embeddings()
    if isinstance(head, LoraLayer):
        head = head.get_base_layer()
    if adapts_tied_weights(adapted):
        head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
    if head.weight is not adapted.get_input_embeddings().weight:  # also where the adapter brings its own head
        adapted.config.tie_word_embeddings = False
        adapted.config.get_text_config().tie_word_embeddings = False


def merge(adapted: Any) -> Any:
    untie(adapted)
    return adapted.merge_and_unload()
