"""The log-probs of a micro-batch's trained tokens. This is the engine's core, and needs no verl.

Most tokens are observations, on which nothing is trained. Logits are as wide as the vocabulary, so they are computed
only at the scored positions: those whose next token is trained.

    scored = ScoredPositions.of(sequences, loss_masks, "cuda")
    with scored.narrow(model):
        logits = model(**inputs).logits  # (1, scored positions, vocabulary)
    log_probs = scored.of_targets(scored.distributions(logits, temperature=1.0))

The positions are worked out from plain lists, so nothing here waits for a GPU.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.nn.functional import nll_loss
from torch.utils.hooks import RemovableHandle

from minigrid_agentloop.sampler.allowed import keep_allowed, rule_out
from minigrid_agentloop.training.prefix_tree import PrefixTree


@dataclass(frozen=True)
class ScoredPositions:
    """Each tensor has one entry for each scored position."""

    rows: torch.Tensor  # the number of its sequence
    places: torch.Tensor  # its place in that sequence
    packed_places: torch.Tensor  # its place when the sequences are laid end to end
    targets: torch.Tensor  # the id of the trained token that follows it
    allowed_ids: dict[int, Sequence[int]]  # by entry, where that token was drawn among just these
    token_count: int  # of all the sequences

    @classmethod
    def of(
        cls,
        sequences: list[list[int]],
        loss_masks: list[list[int]],
        device: Any,
        allowed_ids: Mapping[tuple[int, int], Sequence[int]] | None = None,
    ) -> Self:
        """`allowed_ids` is by a sequence's number and a place in its loss mask.

        A loss mask covers the response in RL and the whole sequence in SFT, so it is aligned with the sequence's end.
        """
        entries: list[tuple[int, int, int, int]] = []
        allowed = {}
        start = 0
        for row, (sequence, mask) in enumerate(zip(sequences, loss_masks, strict=True)):
            before_mask = len(sequence) - len(mask) - 1
            for place_in_mask, is_trained in enumerate(mask):
                place = before_mask + place_in_mask
                if not is_trained or place < 0:  # nothing predicts a sequence's first token
                    continue
                if allowed_ids and (row, place_in_mask) in allowed_ids:
                    allowed[len(entries)] = allowed_ids[row, place_in_mask]
                entries.append((row, place, start + place, sequence[place + 1]))
            start += len(sequence)
        columns = torch.tensor(entries, dtype=torch.long).reshape(-1, 4).T.contiguous()
        rows, places, packed_places, targets = columns.to(device)
        return cls(rows, places, packed_places, targets, allowed, token_count=start)

    def narrow(self, model: Any, tree: PrefixTree | None = None) -> RemovableHandle:
        """A context in which the model's head gets only these positions, of padded or packed sequences or a tree."""

        def select(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            (hidden,) = inputs
            if tree:
                return hidden[:, tree.node_of_token[self.packed_places]]
            if len(hidden) == 1:
                return hidden[:, self.packed_places]
            return hidden[None, self.rows, self.places]

        return model.get_output_embeddings().register_forward_pre_hook(select)

    def distributions(
        self, logits: torch.Tensor, temperature: float | torch.Tensor, ruled_out: Sequence[int] = ()
    ) -> torch.Tensor:
        """The log-probs that the sampler drew from, as (scored positions, vocabulary) in fp32.

        A tensor of temperatures has one for each sequence.
        """
        logits = logits.squeeze(0).float()
        if isinstance(temperature, torch.Tensor):
            logits = logits / temperature.float()[self.rows, None]
        elif temperature != 1:
            logits = logits / temperature
        logits = keep_allowed(rule_out(logits, ruled_out), self.allowed_ids)
        return logits.log_softmax(-1)

    def of_targets(self, distributions: torch.Tensor) -> torch.Tensor:
        """The log-prob of each trained token."""
        return -nll_loss(distributions, self.targets, reduction="none")

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        """One value for every token of the sequences, end to end. It is 0 where the position is not scored."""
        return values.new_zeros(self.token_count).index_put((self.packed_places,), values)


def entropy(distributions: torch.Tensor) -> torch.Tensor:
    return -(distributions.exp() * distributions).sum(-1)


def unclipped_where_imitated(
    old_log_probs: torch.Tensor, mask: torch.Tensor, is_imitated: torch.Tensor, log_probs: torch.Tensor
) -> torch.Tensor:
    """Put the present log-probs of the trained tokens in place of the old ones, in the rows that are imitated.

    With a ratio of 1, those rows give cross-entropy's gradient in the later mini-batches too.
    """
    lengths = mask.offsets().diff()
    present = log_probs.new_zeros(len(mask.values())).masked_scatter(mask.values().bool(), log_probs)
    values = torch.where(is_imitated.repeat_interleave(lengths), present, old_log_probs.values())
    return torch.nested.nested_tensor_from_jagged(values, mask.offsets(), max_seqlen=int(lengths.max()))
