from hypothesis import given
from hypothesis import strategies as st

from minigrid_agentloop.training.packing import alike_in_length
from minigrid_agentloop.training.prefix_tree import PrefixTree, alike_together

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=9)


@given(SEQUENCES)
def test_there_is_a_node_for_each_distinct_prefix_and_they_spell_the_sequences(sequences):
    tree = PrefixTree.of(sequences, "cpu")
    assert len(tree.token_ids) == len({tuple(each[: end + 1]) for each in sequences for end in range(len(each))})
    assert tree.token_ids[tree.node_of_token].tolist() == [token for each in sequences for token in each]
    assert tree.positions[tree.node_of_token].tolist() == [place for each in sequences for place in range(len(each))]


@given(SEQUENCES, st.integers(8, 30))
def test_micro_batches_hold_each_sequence_once_and_each_fits(sequences, limit):
    for deal, size in ((alike_together, sum), (alike_in_length, lambda lengths: len(lengths) * max(lengths))):
        parts = deal(sequences, limit)
        assert sorted(number for part in parts for number in part) == list(range(len(sequences)))
        assert all(size([len(sequences[number]) for number in part]) <= limit for part in parts)


def test_sequences_that_begin_alike_share_a_micro_batch():
    assert alike_together([[1, 5], [2, 5], [1, 6], [2, 6]], most_tokens=4) == [[0, 2], [1, 3]]
