"""verl's FSDP2 engine as every recipe uses it, on a GPU or a CPU. `model.external_lib` names this module.

verl has no settings for these changes, so each override says why it is there.
"""

import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from verl.utils import seqlen_balancing
from verl.utils.device import get_device_id
from verl.utils.fsdp_utils import merged_lora_context, normalize_peft_param_name, offload_fsdp_model_to_cpu
from verl.utils.model import convert_weight_keys
from verl.utils.tensordict_utils import get_non_tensor_data
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

from minigrid_agentloop.models.shards import Shard, read_shards
from minigrid_agentloop.sampler.allowed import keep_allowed, rule_out
from minigrid_agentloop.sampler.loading import placeholder_ids
from minigrid_agentloop.training import prefix_tree
from minigrid_agentloop.training.signals import COMPUTED_TOKENS, ROW, SCORES, SHARE_PREFIXES, SINGLE_PASS


# verl prefers an engine for a vendor to its own, which is for any.
@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cuda", vendor="nvidia")
class Engine(FSDPEngineWithLMHead):
    def initialize(self) -> None:
        super().initialize()
        self._own_attention = self.module.config._attn_implementation
        gc.collect()
        gc.freeze()  # verl collects garbage at each weight sync, and would walk all that it has imported

    def _build_lora_module(self, module: Any) -> Any:
        """Hold the frozen weights in the type that FSDP would cast them to for each pass. The adapter keeps its own.

        verl has one type for both: fp32 doubles the base model's memory, and bf16 rounds small updates away.
        """
        module = super()._build_lora_module(module)
        computed_in = PrecisionType.to_dtype((self.engine_config.mixed_precision or {}).get("param_dtype", "bf16"))
        for parameter in module.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(computed_in)
        return module

    def _merged_lora_per_tensor_param(self) -> Iterator[tuple[str, torch.Tensor]]:
        """verl rounds merged weights to bf16, so a sampler in fp32 or fp16 would not have the trainer's."""
        with merged_lora_context(self.module, backup_adapters=True):
            weights = convert_weight_keys(normalize_peft_param_name(self.module.state_dict()), self.module)
            for name, weight in weights.items():
                whole = weight.to(get_device_id()).full_tensor() if isinstance(weight, DTensor) else weight
                yield name, whole.detach().clone()  # the adapter is taken out again, in place
        if self.is_param_offload_enabled:
            offload_fsdp_model_to_cpu(self.module)

    def _build_lr_scheduler(self, optimizer: Any) -> Any:
        """verl's constant schedule ignores `zero_indexed_step`, and would take a warm-up's first step at rate 0."""
        scheduler = super()._build_lr_scheduler(optimizer)
        if self.optimizer_config.lr_scheduler_type != "constant" or self.optimizer_config.zero_indexed_step:
            return scheduler
        factor_at = scheduler.lr_lambdas[0]
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factor_at(step + 1))

    def forward_backward_batch(self, data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        """verl would scatter a group over the micro-batches. It asks for more of them until each one fits."""
        if not self._shares_prefixes(data):
            return super().forward_backward_batch(data, loss_function, forward_only)
        sequences, most_tokens = [row.tolist() for row in rows_of(data["input_ids"])], data["max_token_len_per_gpu"]

        def partition(_: Any, count: int, equal_size: bool) -> list[list[int]]:
            return prefix_tree.alike_together(sequences, most_tokens, count)

        with patch.object(seqlen_balancing, "get_seqlen_balanced_partitions", partition):
            return super().forward_backward_batch(data, loss_function, forward_only)

    def forward_step(self, micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        """Compute logits only where the next token is trained.

        Most tokens are observations. verl would hold a row as wide as the vocabulary for each of them and, without
        flash-attn, take their log-probs one by one in Python.
        """
        self._scored = self._tree = None
        self._scores: list[tuple[int, Any]] = []
        if self._needs_every_position(micro_batch):
            return super().forward_step(micro_batch, loss_function, forward_only)
        input_ids = micro_batch["input_ids"]
        sequences, places = self._scored = scored_positions(micro_batch)
        tokens = input_ids.offsets().cpu()[sequences] + places
        if self._shares_prefixes(micro_batch):
            self._tree = prefix_tree.PrefixTree.of([row.tolist() for row in rows_of(input_ids)], get_device_id())
            tokens = self._tree.node_of_token[tokens]
        # It must last until the backward pass, which may compute the layers again.
        self.module.config._attn_implementation = prefix_tree.ATTENTION if self._tree else self._own_attention

        def keep_scored(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            (hidden,) = inputs
            return hidden[:, tokens] if self._tree or self.use_remove_padding else hidden[None, sequences, places]

        with self.module.get_output_embeddings().register_forward_pre_hook(keep_scored):
            loss, output = super().forward_step(micro_batch, loss_function, forward_only)
        if not forward_only and SHARE_PREFIXES in micro_batch:  # else it is verl's own trainer
            computed = len(self._tree.token_ids if self._tree else input_ids.values())
            output["metrics"] |= {COMPUTED_TOKENS: computed} | ({SCORES: self._scores} if self._scores else {})
        return loss, output

    def prepare_model_inputs(self, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, output_args = super().prepare_model_inputs(micro_batch)
        return self._tree.model_inputs() if self._tree else inputs, output_args

    def prepare_model_outputs(
        self, output: Any, output_args: dict[str, Any], micro_batch: Any, logits_processor_func: Any
    ) -> dict[str, torch.Tensor]:
        """Return a value for every token, as verl expects. It is 0 where the loss mask is."""
        if self._scored is None:
            return super().prepare_model_outputs(output, output_args, micro_batch, logits_processor_func)
        input_ids = micro_batch["input_ids"]
        sequences, places = (each.to(input_ids.device) for each in self._scored)
        tokens = input_ids.offsets()[sequences] + places
        logits = output.logits.squeeze(0).float()
        if not output_args["temperature_is_one"]:
            packed = self.use_remove_padding
            temperature = output_args["temperature_rmpad"][tokens] if packed else output_args["temperature"][sequences]
            logits = logits / temperature[:, None]
        logits = rule_out(logits, placeholder_ids(self.model_config.hf_config))  # as the samplers do
        table = keep_allowed(logits, _allowed_ids(micro_batch, *self._scored)).log_softmax(-1)
        columns = {"log_probs": -torch.nn.functional.nll_loss(table, input_ids.values()[tokens + 1], reduction="none")}
        if get_non_tensor_data(micro_batch, "calculate_entropy", default=False):
            columns["entropy"] = _entropy(table)
        if get_non_tensor_data(micro_batch, SINGLE_PASS, default=False):
            self.take_as_old_log_probs(micro_batch, columns["log_probs"].detach(), table.detach())
        zeros = table.new_zeros(len(input_ids.values()))
        return {
            name: torch.nested.nested_tensor_from_jagged(zeros.index_put((tokens,), values), input_ids.offsets())
            for name, values in columns.items()
        }

    def load_checkpoint(self, local_path: str, *arguments: Any, **options: Any) -> None:
        """verl unpickles device meshes, which fails under another version of torch. It has no hook but `torch.load`."""
        like = {parameter.shape: parameter for parameter in self.module.parameters()}
        load = torch.load

        def place(shard: Shard) -> Any:
            live = like[shard.whole_shape]  # FSDP shards all tensors of one shape alike
            return DTensor.from_local(
                shard.values, live.device_mesh, live.placements, shape=live.shape, stride=live.stride()
            )

        def load_onto_our_mesh(path: str, **given: Any) -> Any:
            if "pickle_module" in given or not Path(path).name.startswith(("model_", "optim_")):
                return load(path, **given)
            return tree_map_only(Shard, place, read_shards(path))

        with patch.object(torch, "load", load_onto_our_mesh):
            super().load_checkpoint(local_path, *arguments, **options)

    def take_as_old_log_probs(self, micro_batch: Any, log_probs: torch.Tensor, table: torch.Tensor) -> None:
        """The weights have not changed since they sampled, so a pass before this one would give these values."""
        mask = micro_batch["loss_mask"]
        spread = log_probs.new_zeros(len(mask.values())).masked_scatter(mask.values().bool(), log_probs)
        longest = int(mask.offsets().diff().max())
        micro_batch["old_log_probs"] = torch.nested.nested_tensor_from_jagged(
            spread, mask.offsets(), max_seqlen=longest
        )
        both = torch.stack([log_probs, _entropy(table)], dim=1).cpu()
        pieces = both.split([int(row.sum()) for row in rows_of(mask)])
        self._scores = [(row, piece.numpy()) for row, piece in zip(micro_batch[ROW].tolist(), pieces, strict=True)]

    def _shares_prefixes(self, batch: Any) -> bool:
        is_wanted = get_non_tensor_data(batch, SHARE_PREFIXES, default=False)
        return (
            is_wanted and prefix_tree.can_share_prefixes(self.module.config) and not self._needs_every_position(batch)
        )

    def _needs_every_position(self, micro_batch: Any) -> bool:
        """These options of verl's go through its own code."""
        options = ("use_fused_kernels", "calculate_sum_pi_squared", "distillation_use_topk")
        return self.use_ulysses_sp or any(get_non_tensor_data(micro_batch, name, default=False) for name in options)


def _entropy(log_probs: torch.Tensor) -> torch.Tensor:
    return -(log_probs.exp() * log_probs).sum(-1)


def rows_of(nested: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """On the CPU. `unbind` goes through Python for each row."""
    return nested.values().cpu().split(nested.offsets().diff().tolist())


def scored_positions(micro_batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """For each trained token: its sequence, and the place there of the token before it, whose logits predict it.

    A loss mask covers the response in RL and the whole sequence in SFT, so it is counted from the sequence's end.
    """
    lengths = micro_batch["input_ids"].offsets().diff().tolist()
    sequences, places = [], []
    for number, (length, mask) in enumerate(zip(lengths, rows_of(micro_batch["loss_mask"]), strict=True)):
        trained = mask.nonzero()[:, 0] + length - len(mask)
        places.append(trained[trained > 0] - 1)
        sequences.append(torch.full_like(places[-1], number))
    return torch.cat(sequences), torch.cat(places)


def _allowed_ids(micro_batch: Any, sequences: torch.Tensor, places: torch.Tensor) -> dict[int, list[int]]:
    """For each scored position whose token came of constrained choice: the ids among which it was drawn."""
    if "extra_fields" not in micro_batch:
        return {}
    lengths = micro_batch["input_ids"].offsets().diff().tolist()
    drawn_among: dict[tuple[int, int], list[int]] = {}
    masks = rows_of(micro_batch["loss_mask"])
    for number, (fields, mask) in enumerate(zip(micro_batch["extra_fields"], masks, strict=True)):
        before_response = lengths[number] - len(mask) - 1
        drawn_among |= {(number, before_response + place): ids for place, ids in fields.get("allowed_ids", ())}
    scored = zip(sequences.tolist(), places.tolist(), strict=True)
    return {row: drawn_among[position] for row, position in enumerate(scored) if position in drawn_among}
