"""A forward pass that computes a token once, however many sequences begin with the same tokens up to it.

The sequences of a micro-batch form a tree, whose nodes go through the model as one row. Everything but attention
treats each token on its own. For attention alone, the nodes are laid out as sequences again. Autograd sums what flows
back into a shared node, so the gradient is that of the separate sequences.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

ATTENTION = "minigrid_prefix_tree"
_PLAIN_ATTENTION = ("llama", "qwen2", "qwen3", "qwen3_moe")
_FEW_TOKENS = 32  # so much padding costs less than another call


def can_share_prefixes(model_config: Any) -> bool:
    """The tree has plain causal attention. A trial on short sequences would not show a window or a score cap."""
    return model_config.model_type in _PLAIN_ATTENTION and not getattr(model_config, "sliding_window", None)


def alike_together(sequences: list[list[int]], most_tokens: int) -> list[list[int]]:
    """Deal the sequences' numbers into as few micro-batches as will hold them."""
    parts: list[list[int]] = []
    room = 0
    for number in sorted(range(len(sequences)), key=sequences.__getitem__):
        if len(sequences[number]) > room:
            parts.append([])
            room = most_tokens
        parts[-1].append(number)
        room -= len(sequences[number])
    return parts


@dataclass(frozen=True)
class PrefixTree:
    token_ids: torch.Tensor  # of each node
    positions: torch.Tensor  # of each node
    node_of_token: torch.Tensor  # for the sequences' tokens, end to end
    blocks: list[torch.Tensor]  # the nodes of sequences of like length, padded on the right: (sequences, tokens)
    place_in_blocks: torch.Tensor  # for each node, one of its places in the blocks, end to end

    @classmethod
    def of(cls, sequences: list[list[int]], device: Any) -> Self:
        nodes: dict[tuple[int, int], int] = {}  # by the node before, and the token
        node_of_token = []
        paths = []
        for sequence in sequences:
            known = len(nodes)
            node = -1
            path = []
            for token in sequence:
                node = nodes.setdefault((node, token), len(nodes))
                path.append(node)
            node_of_token += path
            if len(nodes) > known:  # or else another sequence has all its tokens
                paths.append(torch.tensor(path))

        blocks = []
        positions = torch.empty(len(nodes), dtype=torch.long)
        places = torch.empty(len(nodes), dtype=torch.long)
        start = 0
        for alike in _by_length(paths):
            blocks.append(pad_sequence(alike, batch_first=True).to(device))
            for path in alike:
                positions[path] = torch.arange(len(path))
                places[path] = start + torch.arange(len(path))
                start += len(alike[0])
        token_ids = torch.tensor([token for _, token in nodes])
        by_token = torch.tensor(node_of_token, device=device)
        return cls(token_ids.to(device), positions.to(device), by_token, blocks, places.to(device))

    def model_inputs(self) -> dict[str, Any]:
        return {"input_ids": self.token_ids[None], "position_ids": self.positions[None], "attend": self.attend}

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
        """Each is (nodes, heads, channels). Causal attention never looks at padding on the right."""
        mixed = []
        for block in self.blocks:
            laid_out = []
            for states in (query, key, value):
                # In fp32, so that the gradients of a shared node are summed in fp32 too.
                chosen = states.float().index_select(0, block.flatten()).to(value.dtype)
                laid_out.append(chosen.unflatten(0, block.shape).transpose(1, 2))
            output = scaled_dot_product_attention(*laid_out, is_causal=True, scale=scale)
            mixed.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(mixed).index_select(0, self.place_in_blocks)


def _by_length(paths: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """In each list the first is the longest, and the others have about three quarters of its length or more."""
    lists: list[list[torch.Tensor]] = []
    for path in sorted(paths, key=len, reverse=True):
        if not lists or len(path) + _FEW_TOKENS < 0.75 * len(lists[-1][0]):
            lists.append([])
        lists[-1].append(path)
    return lists


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    """As transformers calls it, with states of shape (1, heads, nodes, channels)."""
    key = key.repeat_interleave(module.num_key_value_groups, dim=1)
    value = value.repeat_interleave(module.num_key_value_groups, dim=1)
    by_node = [states[0].transpose(0, 1) for states in (query, key, value)]
    return options["attend"](*by_node, options["scaling"])[None], None


AttentionInterface.register(ATTENTION, _attention)
