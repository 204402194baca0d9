"""The columns of a batch that our trainer works out: advantages, and how the trainer's log-probs meet the sampler's."""

from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence
from verl import DataProto
from verl.trainer.ppo.core_algos import agg_loss
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.utils.debug.metrics import calculate_debug_metrics

from minigrid_agentloop.rl.agreement import LOGPROB_GAP
from minigrid_agentloop.training.plugin.update import Column, Update
from minigrid_agentloop.training.signals import ROW

_READ = ["loss_mask", "values", "responses", "old_log_probs", "rollout_log_probs"]


class Columns:
    """Those of one step's batch. Whatever is found goes into `metrics`."""

    def __init__(self, keys: list[str], update: Update, config: Any, step: int, metrics: dict[str, Any]) -> None:
        self._keys, self._update, self._config, self._step, self._metrics = list(keys), update, config, step, metrics
        stored = tq.kv_batch_get(self._keys, "train", select_fields=_READ)
        self._read = {name: dict(zip(keys, column.unbind(), strict=True)) for name, column in stored.items()}
        self._masks = self._read["loss_mask"]

    def write_advantages(self, next_values: Column | None) -> Any:
        """`next_values` is None where there is no critic. Return the batch."""
        if next_values is None:
            advantages = returns = self._update.group_advantages(self._masks)
        else:
            advantages, returns = self._update.gae_advantages(self._masks, self._read["values"] | next_values)
        columns = {"advantages": advantages, "returns": returns}
        if "old_log_probs" in self._read:
            columns |= self._compare_with_the_sampler()
        written = {ROW: torch.arange(len(self._keys))}
        for name, column in columns.items():
            rows = [column.get(key, torch.zeros(len(mask))) for key, mask in self._masks.items()]  # padding stays at 0
            written[name] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        return tq.kv_batch_put(self._keys, "train", fields=TensorDict(written, batch_size=len(self._keys)))

    def take_scores(self, scores: list[tuple[int, Any]]) -> None:
        """After a single pass, work out the metrics that verl takes from the pass that was spared."""
        for place, name in enumerate(("old_log_probs", "entropy")):
            self._read[name] = {}
            for row, values in scores:
                key = self._keys[row]
                mask = self._masks[key].bool()
                self._read[name][key] = torch.zeros(len(mask)).masked_scatter(mask, torch.tensor(values[:, place]))
        actor, padded = self._config.actor_rollout_ref.actor, self._padded()
        entropies, mask = padded.batch["entropy"], padded.batch["response_mask"]
        entropy = agg_loss(entropies, mask, actor.loss_agg_mode, loss_scale_factor=actor.loss_scale_factor)
        self._metrics["actor/entropy"] = entropy.item()
        if "rollout_log_probs" in self._read:
            self._metrics.update(calculate_debug_metrics(padded))
        self._compare_with_the_sampler()

    def _compare_with_the_sampler(self) -> dict[str, Column]:
        """Return the columns of verl's rollout correction."""
        correction = self._config.algorithm.get("rollout_correction")
        if not correction or correction.bypass_mode or "rollout_log_probs" not in self._read:
            return {}
        trainers, samplers = self._read["old_log_probs"], self._read["rollout_log_probs"]
        differences = {key: trainers[key] - samplers[key] for key in self._keys}
        gap = self._update.logprob_gap(self._masks, differences, updates=self._step - 1)
        if gap is not None:
            self._metrics[LOGPROB_GAP] = gap
        corrected, found = compute_rollout_correction_and_add_to_batch(self._padded(), correction)
        self._metrics.update(found)
        columns = {}
        for name in {"response_mask", "rollout_is_weights"} & {*corrected.batch.keys()}:
            rows = zip(self._keys, corrected.batch[name], strict=True)
            columns[name] = {key: row[: len(self._masks[key])] for key, row in rows}
        return columns

    def _padded(self) -> DataProto:
        columns = self._read | {"response_mask": self._masks}
        return DataProto.from_dict(
            {name: pad_sequence([column[key] for key in self._keys], True) for name, column in columns.items()}
        )
