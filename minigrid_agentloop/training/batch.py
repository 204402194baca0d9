"""A step's sequences as rows of verl's queue, from which the training workers read their columns."""

from dataclasses import replace
from statistics import fmean
from typing import Any
from uuid import uuid4

import torch
import transfer_queue as tq
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence
from verl import DataProto
from verl.trainer.ppo.core_algos import agg_loss
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.utils.debug.metrics import calculate_debug_metrics
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from minigrid_agentloop.episode.sequences import TokenSequence
from minigrid_agentloop.errors import RunError
from minigrid_agentloop.rl.agreement import LOGPROB_GAP
from minigrid_agentloop.training.samples import Sample
from minigrid_agentloop.training.signals import IMITATED, ROW

Column = dict[str, torch.Tensor]  # by a sequence's key, a value for each token of its response
PARTITION = "train"
_PADDING_MASK = torch.zeros(1, dtype=torch.long)  # of a row that verl adds to fill the batch


class Batch:
    """`meta` is what verl knows of it: the rows' order, with any padding."""

    def __init__(self, samples: list[Sample], step: int) -> None:
        self.samples = samples
        self._step = step
        self.keys: dict[Sample, list[str]] = {}
        self._rows: dict[str, dict[str, Any]] = {}
        tags = []
        name = uuid4().hex
        for number, sample in enumerate(samples):
            self.keys[sample] = []
            versions = sample.rollout.version_range(default=step - 1)
            for index, sequence in enumerate(sample.rollout.sequences):
                key = f"{name}_{number}_{index}"
                self.keys[sample].append(key)
                self._rows[key] = _row(sequence, sample) | {"uid": f"{name}_{number}"}
                tags.append({"seq_len": len(self._rows[key]["input_ids"]), **versions})
        self.masks = self._column("loss_mask")
        self.meta = tq.KVBatchMeta(partition_id=PARTITION, keys=list(self._rows), tags=tags)
        self.written = list(next(iter(self._rows.values())))  # the names of the columns

    def store(self) -> None:
        tq.kv_batch_put(self.meta.keys, PARTITION, list_of_dict_to_tensordict(list(self._rows.values())))

    def select(self, columns: list[str], **options: Any) -> Any:
        """What a pass is given. verl cuts each column anew for every micro-batch, so it gets no more than it needs."""
        return replace(self.meta, fields=[name for name in columns if name in self.written], extra_info=options)

    def read(self, *names: str) -> list[Column]:
        """What a forward pass has left, which has a value at each token for the token after it."""
        stored = tq.kv_batch_get(list(self._rows), PARTITION, select_fields=list(names))
        columns = []
        for name in names:
            rows = zip(self.masks.items(), stored[name].unbind(), strict=True)
            columns.append({key: row[-len(mask) - 1 : -1] for (key, mask), row in rows})
        return columns

    def write(self, columns: dict[str, Column]) -> None:
        """A row that a column lacks gets its mask: 0 for padding, and 1 for the tokens that are imitated."""
        self.numbered_keys = list(self.meta.keys)
        fields = {ROW: torch.arange(len(self.numbered_keys))}
        imitated = {key for sample in self.samples if not sample.group for key in self.keys[sample]}
        if imitated:
            fields[IMITATED] = torch.tensor([key in imitated for key in self.numbered_keys])
        for name, column in columns.items():
            dtype = next(iter(column.values())).dtype  # the queue drops a write that changes a column's type
            rows = [column.get(key, self.masks.get(key, _PADDING_MASK)).to(dtype) for key in self.numbered_keys]
            fields[name] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        tq.kv_batch_put(self.numbered_keys, PARTITION, TensorDict(fields, batch_size=len(self.numbered_keys)))
        self.written += fields

    def spread(self, sample: Sample, by_token: torch.Tensor, by_share: bool = False) -> Column:
        """Lay an episode's values over its sequences' trained tokens: [5, 6, 7] and [1, 1, 0, 1] give [5, 6, 0, 7].

        Where verl averages within each sequence, `by_share` makes every episode weigh the same, however it is cut.
        """
        counts = [sum(sequence.mask) for sequence in sample.rollout.sequences]
        if sum(counts) != len(by_token):
            raise RunError(f"An episode's sequences hold {sum(counts)} trained tokens, and its record {len(by_token)}.")
        column = {}
        for key, piece in zip(self.keys[sample], by_token.split(counts), strict=True):
            if by_share:
                piece = len(piece) / len(by_token) * piece
            column[key] = self.on_trained_tokens(key, piece)
        return column

    def on_trained_tokens(self, key: str, values: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(self.masks[key])).masked_scatter(self.masks[key].bool(), values)

    def gather(self, sample: Sample, column: Column) -> torch.Tensor:
        """The reverse of `spread`."""
        return torch.cat([column[key][self.masks[key].bool()] for key in self.keys[sample]]).float()

    def advantages(self, by_share: bool) -> dict[str, Column]:
        """With the returns, which verl's metrics read even where there is no critic."""
        advantages: Column = {}
        returns: Column = {}
        for sample in self.samples:
            advantages |= self.spread(sample, sample.advantages, by_share)
            if sample.returns is not None:
                returns |= self.spread(sample, sample.returns)
        return {"advantages": advantages, "returns": returns or advantages}

    def samplers_log_probs(self) -> Column:
        return self._column("rollout_log_probs")

    def compare_with_the_sampler(
        self, log_probs: Column, entropies: Column, config: Any, metrics: dict[str, Any]
    ) -> dict[str, Column]:
        """Add to `metrics`, and return the columns of verl's rollout correction. No sampler said what is imitated."""
        played = [sample for sample in self.samples if sample.group]
        keys = [key for sample in played for key in self.keys[sample]]
        columns = {"old_log_probs": log_probs, "response_mask": self.masks, "entropy": entropies}
        columns |= {name: self._column(name) for name in ("responses", "rollout_log_probs")}
        padded = {name: pad_sequence([column[key] for key in keys], True) for name, column in columns.items()}

        actor = config.actor_rollout_ref.actor
        aggregation = {"loss_agg_mode": actor.loss_agg_mode, "loss_scale_factor": actor.loss_scale_factor}
        metrics["actor/entropy"] = agg_loss(padded["entropy"], padded["response_mask"], **aggregation).item()
        if not config.actor_rollout_ref.rollout.calculate_log_probs:
            return {}
        metrics.update(calculate_debug_metrics(DataProto.from_dict(padded)))
        correction = config.algorithm.get("rollout_correction")
        if not correction:
            return {}
        metrics.update(self._logprob_gap(played, log_probs))
        corrected, found = compute_rollout_correction_and_add_to_batch(DataProto.from_dict(padded), correction)
        metrics.update(found)
        changed = {}
        for name, setting in (("rollout_is_weights", "rollout_is"), ("response_mask", "rollout_rs")):
            if correction.get(setting):
                rows = zip(keys, corrected.batch[name], strict=True)
                changed[name] = {key: row[: len(self.masks[key])] for key, row in rows}
        return changed

    def _logprob_gap(self, played: list[Sample], log_probs: Column) -> dict[str, float]:
        """Over the tokens that the present weights sampled, if there are any."""
        gaps = []
        for sample in played:
            is_fresh = [float(oldest >= self._step - 1) for oldest, _ in sample.rollout.versions]
            by_token = sample.by_token(is_fresh) if is_fresh else torch.ones(sample.rollout.trained_tokens)
            for key, fresh in self.spread(sample, by_token).items():
                if fresh.any():
                    differences = log_probs[key] - self._rows[key]["rollout_log_probs"]
                    gaps.append(differences[fresh.bool()].mean().abs().item())
        return {LOGPROB_GAP: fmean(gaps)} if gaps else {}

    def _column(self, name: str) -> Column:
        return {key: row[name] for key, row in self._rows.items()}


def _row(sequence: TokenSequence, sample: Sample) -> dict[str, Any]:
    episode = sample.rollout.episode
    input_ids = torch.tensor(sequence.prompt_ids + sequence.response_ids)
    mask = torch.tensor(sequence.mask)
    return {
        "input_ids": input_ids,
        "position_ids": torch.arange(len(input_ids)),
        "prompts": input_ids[: -len(mask)],
        "responses": input_ids[-len(mask) :],
        "loss_mask": mask,
        "response_mask": mask,
        "rollout_log_probs": torch.tensor(sequence.logprobs, dtype=torch.float32),
        "extra_fields": {"allowed_ids": sequence.allowed_ids},
        # Only verl's metrics read these two.
        "rm_scores": torch.tensor([0.0] * (len(mask) - 1) + [float(episode.reward or 0.0)]),
        "num_turns": len(episode.turns),
        **sequence.vision_inputs,
    }
