"""A step's sequences as the tensors that verl's training workers read.

They go to the workers directly. verl's queue would serialize each row of each column on its own, for every pass, which
takes longer than the passes do when a step has thousands of short sequences.
"""

from typing import Any, TypeAlias

import torch
from tensordict import NonTensorStack, TensorDict
from torch.nested import nested_tensor_from_jagged
from verl.trainer.ppo.padding_utils import SYNTHETIC_PADDING_SEQ_LEN, build_padding_position_ids
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions, log_seqlen_unbalance
from verl.utils.tensordict_utils import assign_non_tensor_data, nested_tensor_from_tensor_list

from minigrid_agentloop.episode.sequences import TokenSequence
from minigrid_agentloop.errors import RunError
from minigrid_agentloop.rl.batching import deal_sequences
from minigrid_agentloop.training.samples import Sample
from minigrid_agentloop.training.signals import ALLOWED_IDS, IMITATED, ROW

Column: TypeAlias = torch.Tensor  # (rows, tokens of the longest response), with 0 after each response's end


class Batch:
    """A row is a sequence. Columns have the rows in the samples' order, whatever order the workers get them in."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples
        self.sequences: list[TokenSequence] = []
        self.rows: dict[Sample, slice] = {}
        for sample in samples:
            start = len(self.sequences)
            self.sequences += sample.rollout.sequences
            self.rows[sample] = slice(start, len(self.sequences))
        self.prompt_lengths = torch.tensor([len(sequence.prompt_ids) for sequence in self.sequences])
        self.response_lengths = torch.tensor([len(sequence.mask) for sequence in self.sequences])
        self._is_response = torch.arange(int(self.response_lengths.max())) < self.response_lengths[:, None]
        self.mask = self.column([sequence.mask for sequence in self.sequences], torch.long)
        self.is_imitated = self.for_each_row([sample.group is None for sample in samples])
        self.columns: dict[str, Column] = {"response_mask": self.mask}  # those that the loss reads
        self._dealt = list(enumerate(self.sequences))

    def column(self, rows: list[list[Any]], dtype: torch.dtype = torch.float32) -> Column:
        values = torch.tensor([value for row in rows for value in row], dtype=dtype)
        return values.new_zeros(self._is_response.shape).masked_scatter(self._is_response, values)

    def for_each_row(self, by_sample: list[Any]) -> torch.Tensor:
        counts = [len(sample.rollout.sequences) for sample in self.samples]
        return torch.tensor(by_sample).repeat_interleave(torch.tensor(counts), dim=0)

    def spread(self, by_sample: list[torch.Tensor]) -> Column:
        """Lay each episode's values over its trained tokens: [5, 6, 7] and the mask [1, 1, 0, 1] give [5, 6, 0, 7]."""
        for sample, values in zip(self.samples, by_sample, strict=True):
            count = sample.rollout.trained_tokens
            if count != len(values):
                raise RunError(f"An episode's sequences hold {count} trained tokens, and its record {len(values)}.")
        return self.on_trained_tokens(torch.cat(by_sample))

    def on_trained_tokens(self, values: torch.Tensor) -> Column:
        return torch.zeros(self.mask.shape).masked_scatter(self.mask.bool(), values.float())

    def gather(self, column: Column) -> list[torch.Tensor]:
        """The reverse of `spread`."""
        return list(column[self.mask.bool()].split([sample.rollout.trained_tokens for sample in self.samples]))

    def advantages(self, by_share: bool) -> Column:
        """Where verl averages within each sequence, `by_share` makes all episodes weigh alike, however they are cut."""
        column = self.spread([sample.advantages for sample in self.samples])
        if not by_share:
            return column
        of_episode = self.for_each_row([sample.rollout.trained_tokens for sample in self.samples])
        return (self.mask.sum(1) / of_episode)[:, None] * column

    def samplers_log_probs(self) -> Column:
        return self.column([sequence.logprobs for sequence in self.sequences])

    def deal(self, ranks: int, mini_batches: int, end_id: int) -> dict[str, float]:
        """Give each rank and mini-batch as many rows, and each rank as much work. Return verl's metrics of that."""
        count = len(self.sequences)
        sequences = self.sequences + [_filler(self.sequences[0], end_id)] * (-count % (ranks * mini_batches))
        lengths = [len(sequence.prompt_ids) + len(sequence.response_ids) for sequence in sequences]
        shares = [list(range(len(sequences)))]
        if ranks > 1:
            shares = get_seqlen_balanced_partitions(calculate_workload(torch.tensor(lengths)), ranks, equal_size=True)
        rows = [row for share in shares for row in share]
        order = deal_sequences([row >= count for row in rows], ranks, mini_batches)
        self._dealt = [(rows[place], sequences[rows[place]]) for place in order]
        return log_seqlen_unbalance(lengths, shares, "global_seqlen")

    def for_the_model(self, **options: Any) -> TensorDict:
        """What a forward pass reads. verl cuts each field anew for every micro-batch, so it gets no more than that."""
        sequences = [sequence for _, sequence in self._dealt]
        token_ids = [sequence.prompt_ids + sequence.response_ids for sequence in sequences]
        fields = {
            ROW: self._order,
            "input_ids": _nested(token_ids),
            "loss_mask": _nested([sequence.mask for sequence in sequences]),
        }
        if sequences[0].vision_inputs:
            inputs = [sequence.vision_inputs for sequence in sequences]
            fields["position_ids"] = nested_tensor_from_tensor_list([each["position_ids"] for each in inputs])
            fields["multi_modal_inputs"] = NonTensorStack(*(each["multi_modal_inputs"] for each in inputs))
        else:
            fields["position_ids"] = _nested([range(len(ids)) for ids in token_ids])
        data = TensorDict(fields, batch_size=len(sequences))
        options[ALLOWED_IDS] = {row: sequence.allowed_ids for row, sequence in self._dealt if sequence.allowed_ids}
        for name, value in options.items():
            assign_non_tensor_data(data, name, value)
        return data

    def for_the_loss(self, **options: Any) -> TensorDict:
        data = self.for_the_model(**options)
        data["prompts"] = _nested([sequence.prompt_ids for _, sequence in self._dealt])
        data["responses"] = _nested([sequence.response_ids for _, sequence in self._dealt])
        if self.is_imitated.any():
            data[IMITATED] = self._in_order(self.is_imitated)
        offsets = data["responses"].offsets()
        is_response = torch.arange(self.mask.shape[1]) < offsets.diff()[:, None]
        for name, column in self.columns.items():
            data[name] = nested_tensor_from_jagged(self._in_order(column)[is_response], offsets)
        return data

    def read(self, output: torch.Tensor) -> Column:
        """From a forward pass's nested tensor, which has a value at each token for the token after it."""
        ends = output.offsets()[1:][self._order.argsort()][: len(self.sequences)]
        places = (ends - self.response_lengths - 1)[:, None] + torch.arange(self.mask.shape[1])
        values = output.values()[places[self._is_response]].float()
        return torch.zeros(self.mask.shape).masked_scatter(self._is_response, values)

    @property
    def _order(self) -> torch.Tensor:
        return torch.tensor([row for row, _ in self._dealt])

    def _in_order(self, by_row: torch.Tensor) -> torch.Tensor:
        fillers = by_row.new_zeros(len(self._dealt) - len(by_row), *by_row.shape[1:])
        return torch.cat([by_row, fillers])[self._order]


def _nested(rows: list[Any]) -> torch.Tensor:
    values = torch.tensor([value for row in rows for value in row])
    return nested_tensor_from_jagged(values, torch.tensor([0, *map(len, rows)]).cumsum(0))


def _filler(like: TokenSequence, end_id: int) -> TokenSequence:
    """A row that trains nothing, as verl would make it."""
    vision_inputs = {}
    if like.vision_inputs:
        attended = torch.ones(SYNTHETIC_PADDING_SEQ_LEN, dtype=torch.long)
        positions = build_padding_position_ids(like.vision_inputs["position_ids"], attended)
        vision_inputs = {"position_ids": positions, "multi_modal_inputs": {}}
    return TokenSequence([end_id] * (SYNTHETIC_PADDING_SEQ_LEN - 1), [end_id], [0], [0.0], vision_inputs=vision_inputs)
