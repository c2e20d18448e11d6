import numpy as np
from hypothesis import given
from hypothesis import strategies as st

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
