"""verl's FSDP2 engine as every recipe uses it, on a GPU or a CPU. `model.external_lib` names this module.

verl has no settings for these changes, so each override says why it is there. The arithmetic is in `scoring.py`,
`prefix_tree.py` and `packing.py`.
"""

import gc
from collections.abc import Iterator
from copy import copy
from itertools import pairwise
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nested import nested_tensor_from_jagged
from verl.utils.device import get_device_id
from verl.utils.fs import copy_to_local
from verl.utils.fsdp_utils import merged_lora_context, normalize_peft_param_name, offload_fsdp_model_to_cpu
from verl.utils.model import convert_weight_keys
from verl.utils.tensordict_utils import assign_non_tensor, get_non_tensor_data, index_select_tensor_dict
from verl.utils.torch_dtypes import PrecisionType
from verl.utils.ulysses import set_ulysses_sequence_parallel_group
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.engine.fsdp.utils import unfuse_moe_params
from verl.workers.engine.utils import postprocess_batch_func

from minigrid_agentloop.errors import ConfigError
from minigrid_agentloop.sampler import adapters
from minigrid_agentloop.sampler.loading import placeholder_ids
from minigrid_agentloop.training import prefix_tree
from minigrid_agentloop.training.checkpoint_manager import CheckpointManager
from minigrid_agentloop.training.packing import PackingTrial, alike_in_length
from minigrid_agentloop.training.patches import POSITION_ROWS  # importing applies the patches
from minigrid_agentloop.training.scoring import ScoredPositions, entropy, unclipped_where_imitated
from minigrid_agentloop.training.signals import (
    ALLOWED_IDS,
    COMPUTED_TOKENS,
    IMITATED,
    ROW,
    SCORES,
    SHARE_PREFIXES,
    SINGLE_PASS,
)


# verl prefers an engine for a vendor to its own, which is for any.
@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cuda", vendor="nvidia")
class Engine(FSDPEngineWithLMHead):
    model_config: Any

    def initialize(self) -> None:
        super().initialize()
        self.checkpoint_manager = CheckpointManager(
            model=self.module,
            optimizer=self.optimizer,
            lr_scheduler=self.lr_scheduler,
            processing_class=self.model_config.get_processor(),
            checkpoint_config=self.checkpoint_config,
            trust_remote_code=self.model_config.trust_remote_code,
        )
        self._own_attention = self.module.config._attn_implementation
        self._try_packing()
        gc.collect()
        gc.freeze()  # verl collects garbage at each weight sync, and would walk all that it has imported

    def _try_packing(self) -> None:
        """verl packs the sequences of any model, also where one then leaks into the next."""
        self._must_pad = False
        self._can_share = prefix_tree.can_share_prefixes(self.module.config)
        if not self.use_remove_padding and not self._can_share:
            return
        has_positions_in_space = hasattr(self.model_config.processor, "get_rope_index")
        position_rows = POSITION_ROWS if has_positions_in_space else None
        with self.eval_mode():
            set_ulysses_sequence_parallel_group(None)  # each rank tries whole sequences
            trial = PackingTrial(self.module, get_device_id(), self._autocast_dtype, position_rows)
            if self.use_remove_padding:
                self._must_pad = self._on_any_rank(not trial.can_pack(self.pass_packed_cu_seqlens))
            if self._can_share:
                self._can_share = not self._on_any_rank(not trial.can_share_prefixes())
            self.module.reshard()
        if self._must_pad and self.use_ulysses_sp:
            raise ConfigError("This model cannot keep packed sequences apart. Set ulysses_sequence_parallel_size=1.")
        if self._must_pad:
            print("This model cannot keep packed sequences apart, so they are padded.", flush=True)

    def _build_lora_module(self, module: Any) -> Any:
        """Hold the frozen weights in the type that FSDP would cast them to for each pass. The adapter keeps its own.

        verl has one type for both: fp32 doubles the base model's memory, and bf16 rounds small updates away.
        """
        config = self.model_config
        if config.target_modules == "all-linear":
            self.model_config = copy(config)
            vars(self.model_config)["target_modules"] = adapters.linear_layers(module)  # the field is frozen
        module = super()._build_lora_module(module)
        self.model_config = config
        if config.lora_adapter_path:
            adapters.check_adapter_to_train(module, copy_to_local(config.lora_adapter_path))
        if config.lora.get("merge") and adapters.adapts_tied_weights(module):
            raise ConfigError(
                "An adapter on a tied head or its embeddings cannot be merged for the sampler, which has one matrix "
                "for both. Set actor_rollout_ref.model.lora.merge=false, or take them out of target_modules."
            )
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
                whole = whole.detach().clone()  # the adapter is taken out again, in place
                yield from unfuse_moe_params([(name, whole)], self.module.config.model_type)  # as vLLM reads experts
        if self.is_param_offload_enabled:
            offload_fsdp_model_to_cpu(self.module)

    def _build_lr_scheduler(self, optimizer: Any) -> Any:
        """Without `zero_indexed_step` no step is at rate 0, as a warm-up's first or a cosine's last would be."""
        scheduler = super()._build_lr_scheduler(optimizer)
        if self.optimizer_config.zero_indexed_step:
            return scheduler
        factor_at = scheduler.lr_lambdas[0]
        start = 0 if self.optimizer_config.lr_scheduler_type == "constant" else -1  # verl's cosine is a step ahead

        def factor(step: int) -> float:
            """The higher of the schedule's values where the step begins and where it ends."""
            return max(factor_at(start + step), factor_at(start + step + 1))

        return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)

    def lr_scheduler_step(self) -> float:
        """Return the rate that was used, which is logged. verl would return the next one."""
        used = self.lr_scheduler.get_last_lr()[0]
        super().lr_scheduler_step()
        return used

    def forward_backward_batch(self, data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        """Put sequences that begin alike into one micro-batch, or count their padding. verl would do neither."""
        if self._must_pad:
            assign_non_tensor(data, use_remove_padding=False)
        shares = self._shares_prefixes(data)
        if not (shares or self._must_pad) or not get_non_tensor_data(data, "use_dynamic_bsz", default=True):
            return super().forward_backward_batch(data, loss_function, forward_only)
        # verl's losses divide by these, so that the micro-batches of all ranks add up to one mean.
        trained_tokens = self._over_ranks(data["loss_mask"].sum().item(), torch.distributed.ReduceOp.SUM)
        assign_non_tensor(data, batch_num_tokens=trained_tokens, dp_size=self.get_data_parallel_size(), sp_size=1)

        deal = prefix_tree.alike_together if shares else alike_in_length
        parts = deal(rows_of(data["input_ids"]), data["max_token_len_per_gpu"])
        passes = self._over_ranks(len(parts), torch.distributed.ReduceOp.MAX)  # FSDP's ranks move in step
        while len(parts) < passes:
            fullest = max(parts, key=len)
            parts.append([fullest.pop()])

        outputs = []
        for part in parts:
            micro_batch = index_select_tensor_dict(data, part)
            if forward_only:
                with torch.no_grad():
                    _, output = self.forward_step(micro_batch, loss_function, forward_only)
            else:
                output = self._accumulate_gradient(micro_batch, loss_function, is_last=part is parts[-1])
            outputs.append(output)
        return postprocess_batch_func(outputs, parts, data)

    def forward_step(self, micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        """Compute logits only where the next token is trained, and a shared prefix only once.

        verl would hold a row as wide as the vocabulary for every token and, without flash-attn, take their log-probs
        one by one in Python.
        """
        self._scored: ScoredPositions | None = None
        self._tree: prefix_tree.PrefixTree | None = None
        self._scores: list[tuple[int, Any]] = []
        if self._needs_every_position(micro_batch):
            return super().forward_step(micro_batch, loss_function, forward_only)

        sequences = rows_of(micro_batch["input_ids"])
        masks = rows_of(micro_batch["loss_mask"])
        self._scored = ScoredPositions.of(sequences, masks, get_device_id(), _allowed_ids(micro_batch))
        computed_tokens = self._scored.token_count
        attention = self._own_attention
        if self._shares_prefixes(micro_batch):
            self._tree = prefix_tree.PrefixTree.of(sequences, get_device_id())
            computed_tokens = len(self._tree.token_ids)
            attention = prefix_tree.ATTENTION
        # It must last until the backward pass, which may compute the layers again.
        self.module.config._attn_implementation = attention

        with self._scored.narrow(self.module, self._tree):
            loss, output = super().forward_step(micro_batch, loss_function, forward_only)
        if not forward_only and SHARE_PREFIXES in micro_batch:  # else it is verl's own trainer
            output["metrics"][COMPUTED_TOKENS] = computed_tokens
            if self._scores:
                output["metrics"][SCORES] = self._scores
        return loss, output

    def prepare_model_inputs(self, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, output_args = super().prepare_model_inputs(micro_batch)
        if self._tree:
            inputs = self._tree.model_inputs()
        return inputs, output_args

    def prepare_model_outputs(
        self, output: Any, output_args: dict[str, Any], micro_batch: Any, logits_processor_func: Any
    ) -> dict[str, torch.Tensor]:
        """Return a value for every token, as verl expects. It is 0 where the loss mask is."""
        scored = self._scored
        if scored is None:
            return super().prepare_model_outputs(output, output_args, micro_batch, logits_processor_func)
        never_sampled = placeholder_ids(self.model_config.hf_config)
        distributions = scored.distributions(output.logits, micro_batch["temperature"], never_sampled)
        columns = {"log_probs": scored.of_targets(distributions)}
        if get_non_tensor_data(micro_batch, "calculate_entropy", default=False):
            columns["entropy"] = entropy(distributions)
        if get_non_tensor_data(micro_batch, SINGLE_PASS, default=False):
            self.take_as_old_log_probs(micro_batch, columns["log_probs"].detach(), distributions.detach())
        elif IMITATED in micro_batch:
            micro_batch["old_log_probs"] = unclipped_where_imitated(
                micro_batch["old_log_probs"],
                micro_batch["loss_mask"],
                micro_batch[IMITATED],
                columns["log_probs"].detach(),
            )
        offsets = micro_batch["input_ids"].offsets()
        return {name: nested_tensor_from_jagged(scored.spread(values), offsets) for name, values in columns.items()}

    def take_as_old_log_probs(self, micro_batch: Any, log_probs: torch.Tensor, distributions: torch.Tensor) -> None:
        """The weights have not changed since they sampled, so a pass before this one would give these values."""
        mask = micro_batch["loss_mask"]
        mask_rows = rows_of(mask)
        spread = log_probs.new_zeros(len(mask.values())).masked_scatter(mask.values().bool(), log_probs)
        longest = max(map(len, mask_rows))
        micro_batch["old_log_probs"] = nested_tensor_from_jagged(spread, mask.offsets(), max_seqlen=longest)
        scores = torch.stack([log_probs, entropy(distributions)], dim=1).cpu()
        pieces = scores.split([int(sum(row)) for row in mask_rows])
        self._scores = [(row, piece.numpy()) for row, piece in zip(micro_batch[ROW].tolist(), pieces, strict=True)]

    def _accumulate_gradient(self, micro_batch: Any, loss_function: Any, is_last: bool) -> dict[str, Any]:
        with self._gradient_sync_context(is_last_micro_batch=is_last):
            loss, output = self.forward_step(micro_batch, loss_function, forward_only=False)
            if self.scaler:  # in fp16
                loss = self.scaler.scale(loss)
            loss.backward()
        del output["model_output"]  # an update reports only its metrics
        return output

    def _over_ranks(self, number: int, operation: Any) -> int:
        result = torch.tensor(number, device=get_device_id())
        torch.distributed.all_reduce(result, operation, self.get_data_parallel_group())
        return result.item()

    def _on_any_rank(self, is_so: bool) -> bool:
        flag = torch.tensor(int(is_so), device=get_device_id())
        torch.distributed.all_reduce(flag)
        return bool(flag)

    def _shares_prefixes(self, batch: Any) -> bool:
        if not get_non_tensor_data(batch, SHARE_PREFIXES, default=False):
            return False
        return self._can_share and not self._needs_every_position(batch)

    def _needs_every_position(self, micro_batch: Any) -> bool:
        """These options of verl's go through its own code."""
        options = ("use_fused_kernels", "calculate_sum_pi_squared", "distillation_use_topk")
        return self.use_ulysses_sp or any(get_non_tensor_data(micro_batch, name, default=False) for name in options)


def rows_of(nested: torch.Tensor) -> list[list[int]]:
    """`unbind` would go through Python for each row."""
    values = nested.values().tolist()
    return [values[start:end] for start, end in pairwise(nested.offsets().tolist())]


def _allowed_ids(micro_batch: Any) -> dict[tuple[int, int], list[int]]:
    """The ids among which each token of a constrained choice was drawn, by its sequence and place in the response."""
    allowed = {}
    by_row = get_non_tensor_data(micro_batch, ALLOWED_IDS, default=None)
    for number, row in enumerate(micro_batch[ROW].tolist() if by_row else ()):
        for place, ids in by_row.get(row, ()):
            allowed[number, place] = ids
    return allowed
