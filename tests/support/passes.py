"""The engine's core on a random Qwen3 with LoRA, as the recipe `l40s` sets it up. Nothing here needs verl."""

import random
import weakref
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, Qwen3Config

from minigrid_agentloop.config.settings import PromptSettings
from minigrid_agentloop.models.memory_fit import SHORTEST_VIEW
from minigrid_agentloop.training import prefix_tree
from minigrid_agentloop.training.scoring import ScoredPositions, entropy

QWEN3_4B = Qwen3Config(
    hidden_size=2560,
    intermediate_size=9728,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=151936,
    tie_word_embeddings=True,
)
MOST_TOKENS = 4096  # in a micro-batch
REPLY_TOKENS = {"actions": PromptSettings().reply_budget, "thinking": PromptSettings(thinking=True).reply_budget}


@dataclass
class Batch:
    sequences: list[list[int]]
    loss_masks: list[list[int]]

    def select(self, rows):
        return Batch([self.sequences[row] for row in rows], [self.loss_masks[row] for row in rows])


def random_model(architecture, device):
    """All in bf16, as FSDP casts it for a pass."""
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(architecture, dtype=torch.bfloat16, attn_implementation="sdpa")
        model.gradient_checkpointing_enable({"use_reentrant": False})
        lora = LoraConfig(r=32, lora_alpha=64, target_modules="all-linear")
        model = get_peft_model(model, lora, autocast_adapter_dtype=False)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # at 0, the other half of the adapter would get no gradient
            torch.nn.init.normal_(parameter, std=0.002)
    return model.train()


def group_of_episodes(lengths, shared_tokens, reply_tokens, view_tokens, seed=0):
    """Views and replies take turns. The sequences begin with the same `shared_tokens` tokens."""
    chance = random.Random(seed)
    start = chance.choices(range(1000), k=shared_tokens)
    turn = [0] * view_tokens + [1] * reply_tokens
    sequences = [start + chance.choices(range(1000), k=length - shared_tokens) for length in lengths]
    return Batch(sequences, [[turn[place % len(turn)] for place in range(length)] for length in lengths])


def fullest_micro_batch(tokens, reply_tokens):
    """The worst that the estimate allows for: the longest replies, the shortest views, and next to nothing shared."""
    return group_of_episodes([tokens], 1, reply_tokens, SHORTEST_VIEW)


def forward(model, batch, share_prefixes, own_attention="sdpa"):
    """A micro-batch's loss and log-probs, by the calls that `Engine.forward_step` makes."""
    device = model.device
    scored = ScoredPositions.of(batch.sequences, batch.loss_masks, device)
    if share_prefixes:
        tree = prefix_tree.PrefixTree.of(batch.sequences, device)
        model.config._attn_implementation = prefix_tree.ATTENTION
        inputs = tree.model_inputs()
    else:  # packed end to end, as verl packs them
        tree = None
        model.config._attn_implementation = own_attention
        tokens = [token for sequence in batch.sequences for token in sequence]
        positions = [place for sequence in batch.sequences for place in range(len(sequence))]
        inputs = {"input_ids": torch.tensor([tokens]).to(device), "position_ids": torch.tensor([positions]).to(device)}
    with scored.narrow(model, tree):
        logits = model(**inputs, use_cache=False).logits
    distributions = scored.distributions(logits, temperature=1.1)
    log_probs = scored.of_targets(distributions)
    entropy(distributions.detach())  # a single pass logs it
    return -scored.spread(log_probs).mean(), log_probs.detach()


def train_on(model, batch, share_prefixes, own_attention="sdpa"):
    loss, log_probs = forward(model, batch, share_prefixes, own_attention)
    loss.backward()
    return log_probs


class _PeakCounter(TorchDispatchMode):
    """torch's MemTracker walks every module at each operation, which takes minutes at this size."""

    def __init__(self, known):
        super().__init__()
        self.seen = weakref.WeakSet(tensor.untyped_storage() for tensor in known)
        self.held = 0
        self.peak = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()) not in self.seen:
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def counted_peak(model, work):
    """The most bytes that the tensors made by `work` take at once."""
    with _PeakCounter([*model.parameters(), *model.buffers()]) as counter:
        work()
    return counter.peak
