"""The tensors that go straight to verl's workers, and our quicker versions of two functions that they pass through."""

import pickle

import torch
from hypothesis import given
from hypothesis import strategies as st
from verl.utils.tensordict_utils import chunk_tensordict, index_select_tensor_dict
from verl.workers.utils.padding import no_padding_2_padding

from minigrid_agentloop.episode.sequences import TokenSequence
from minigrid_agentloop.episode.types import Episode, Task
from minigrid_agentloop.training.batch import Batch
from minigrid_agentloop.training.engine import _allowed_ids, rows_of
from minigrid_agentloop.training.patches import responses_of, unbind
from minigrid_agentloop.training.plugin.runner import Rollout
from minigrid_agentloop.training.samples import Sample
from minigrid_agentloop.training.signals import ROW

END = 0
SHAPES = st.lists(st.tuples(st.integers(1, 4), st.lists(st.integers(0, 1), max_size=4)), min_size=1, max_size=9)


def batch_of(shapes):
    """No two tokens are alike, so each shows where it has gone. A token's advantage is its id."""
    ids = iter(range(1, 1000))
    samples = []
    for prompt_length, mask in shapes:
        mask = [1, *mask]
        prompt, response = [next(ids) for _ in range(prompt_length)], [next(ids) for _ in mask]
        sequence = TokenSequence(prompt, response, mask, [0.0] * len(mask), allowed_ids=[(0, response[:1])])
        trained = torch.tensor(response)[torch.tensor(mask).bool()]
        samples.append(Sample(Rollout(Episode(Task("A", 0)), [sequence]), None, trained.float()))
    return Batch(samples)


@given(SHAPES, st.integers(1, 3), st.integers(1, 3))
def test_each_rank_gets_whole_rows_and_each_row_is_trained_once(shapes, ranks, mini_batches):
    batch = batch_of(shapes)
    batch.deal(ranks, mini_batches, END)
    batch.columns["advantages"] = batch.advantages(by_share=False)
    trained = []
    for share in chunk_tensordict(batch.for_the_loss(), ranks):
        assert len(share) % mini_batches == 0
        data = index_select_tensor_dict(pickle.loads(pickle.dumps(share)), list(range(len(share)))[::-1])
        prompts, responses = rows_of(data["prompts"]), rows_of(data["responses"])
        assert rows_of(data["input_ids"]) == [a + b for a, b in zip(prompts, responses, strict=True)]
        mask = data["response_mask"].values()
        assert torch.equal(mask, data["loss_mask"].values())
        assert torch.equal(data["advantages"].values(), (mask * data["responses"].values()).float())
        real = [number for number, row in enumerate(data[ROW]) if row < len(shapes)]
        assert _allowed_ids(data) == {(number, 0): responses[number][:1] for number in real}
        trained += data["responses"].values()[mask.bool()].tolist()
    assert sorted(trained) == torch.cat([sample.advantages for sample in batch.samples]).tolist()


@given(SHAPES, st.integers(1, 3), st.integers(1, 3))
def test_a_forward_passes_values_come_back_to_the_tokens_that_they_predict(shapes, ranks, mini_batches):
    batch = batch_of(shapes)
    batch.deal(ranks, mini_batches, END)
    ids = batch.for_the_model()["input_ids"]
    next_ids = torch.nested.nested_tensor_from_jagged(ids.values().roll(-1), ids.offsets())
    assert torch.equal(batch.read(next_ids), batch.column([each.response_ids for each in batch.sequences]))


@given(SHAPES)
def test_our_unbinding_and_padding_give_torchs_and_verls_values_and_gradients(shapes):
    data = batch_of(shapes).for_the_loss()
    found = []
    for pad, split in ((responses_of, unbind), (no_padding_2_padding, torch.unbind)):
        values = data["input_ids"].values().float().requires_grad_()
        output = torch.nested.nested_tensor_from_jagged(values, data["input_ids"].offsets())
        padded, rows = pad(output, data), split(output)
        (padded.square().sum() + sum(row.prod().log() for row in rows)).backward()
        found.append((padded.tolist(), [row.tolist() for row in rows], values.grad.tolist()))
    assert found[0] == found[1]
