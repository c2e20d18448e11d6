import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ramet.model.lanes import Lanes
from ramet.model.passes import split_into_tries
from ramet.model.trie import TokenTrie, split

SEQUENCES = st.lists(
    st.lists(st.sampled_from([0, 1, 255, 256, 70_000]), min_size=1, max_size=7).map(np.array),
    min_size=1,
    max_size=10,
)


def prefixes(sequences):
    return {tuple(s[: n + 1]) for s in sequences for n in range(len(s))}


@given(SEQUENCES)
def test_there_is_one_node_for_each_distinct_prefix(sequences):
    trie = TokenTrie.merge(sequences)
    assert len(trie) == len(prefixes(sequences))
    for sequence, path in zip(sequences, trie.paths, strict=True):
        assert trie.values[path].tolist() == sequence.tolist()
        assert trie.depth[path].tolist() == list(range(len(sequence)))


@given(SEQUENCES)
def test_the_interval_rule_finds_exactly_the_ancestors(sequences):
    trie = TokenTrie.merge(sequences)
    for path in trie.paths:
        for depth, node in enumerate(path):
            visible = [j for j in range(len(trie)) if j <= node < trie.end[j]]
            assert visible == path[: depth + 1].tolist()


@given(SEQUENCES, st.integers(1, 30))
def test_micro_batches_hold_each_sequence_once_and_only_a_single_path_passes_the_budget(
    sequences, budget
):
    batches = split(sequences, budget)
    assert sorted(i for batch in batches for i in batch) == list(range(len(sequences)))
    for batch in batches:
        members = [sequences[i] for i in batch]
        assert len(prefixes(members)) <= max(budget, *map(len, members))


@given(SEQUENCES, st.integers(1, 40), st.integers(1, 4))
def test_the_pieces_of_the_keys_gradient_hold_each_lane_that_sees_a_key_once(
    sequences, group, size
):
    trie = TokenTrie.merge(sequences)
    nodes = np.arange(len(trie))
    pieces, cut, partial = Lanes(trie, nodes, group, None, size, torch.device("cpu")).key_tiles
    for key in nodes:
        own = [range(start, stop) for tile, start, stop in pieces.tolist() if tile == key // size]
        seeing = range(group * key, group * trie.end[key])
        assert [lane for piece in own for lane in piece if lane in seeing] == list(seeing)
    assert ((pieces[:, 2] - pieces[:, 1]) % size == 0).all()
    added = [tile for tile, first, stop in cut.tolist() for _ in range(first, stop)]
    assert added == pieces[:partial, 0].tolist()
    assert len({*added, *pieces[partial:, 0].tolist()}) == len(cut) + len(pieces) - partial


@pytest.mark.parametrize(("prompt", "reply", "budget"), [(4, 100, 100), (4, 100, 30), (150, 9, 40)])
def test_few_keys_are_held_between_passes_and_a_long_prompt_is_still_shared(prompt, reply, budget):
    rows = {2 * n: np.r_[np.zeros(prompt, int), np.full(reply, 1 + n)] for n in range(40)}
    batches = list(split_into_tries(rows, budget))
    assert sorted(n for batch, _ in batches for n in batch) == list(rows)
    assert (len(batches) == 1) == (prompt > reply)
    for _, trie in batches:
        count = -(-len(trie) // budget)
        starts = [len(trie) * n // count for n in range(count)]
        stems = [n for n in range(len(trie)) if any(n < start < trie.end[n] for start in starts)]
        assert len(stems) <= max(3 * budget, 2 * (prompt + reply))
