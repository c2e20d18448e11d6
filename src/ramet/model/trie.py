"""Sequences merged on their shared prefixes, one node a token, in depth-first order.

In that order a subtree is a run of nodes, so node `j` is `i` or an ancestor of `i` exactly when
`j <= i < end[j]`. Attention masks come from that rule alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int64]

_EMPTY: Ids = np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class TokenTrie:
    values: Ids
    """What each node holds: a token id in the learner, a KV slot in the sampler."""
    depth: Ids
    """Each node's position in its sequence."""
    end: Ids
    """One past each node's last descendant."""
    paths: list[Ids]
    """The nodes of each sequence, in the order that the sequences were given."""

    @classmethod
    def merge(cls, sequences: Sequence[Ids]) -> "TokenTrie":
        order, shared = depth_first(sequences)
        size = sum(map(len, sequences)) - sum(shared)
        values, depth = np.empty(size, np.int64), np.empty(size, np.int64)
        end = np.full(size, size)
        paths = [_EMPTY] * len(sequences)
        path, start = _EMPTY, 0
        for index, common in zip(order, shared, strict=True):
            sequence = sequences[index]
            stop = start + len(sequence) - common
            values[start:stop] = sequence[common:]
            depth[start:stop] = np.arange(common, len(sequence))
            end[path[common:]] = start
            paths[index] = path = np.concatenate([path[:common], np.arange(start, stop)])
            start = stop
        return cls(values, depth, end, paths)

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def parents(self) -> Ids:
        """Each node's parent, which is the last node before it at the depth above; or -1."""
        nodes = np.arange(len(self.depth))
        order = np.argsort(self.depth, kind="stable")
        ranks = self.depth * len(self.depth) + nodes
        above = np.searchsorted(ranks[order], ranks - len(self.depth)) - 1
        return np.where(self.depth > 0, order[above], -1)

    @property
    def trunk(self) -> int:
        """How many nodes come before the first fork."""
        return int(np.append(self.end < len(self), True).argmax())

    def ancestors(self, node: int) -> Ids:
        return np.flatnonzero(self.end[:node] > node)

    def holding(self, values: Ids) -> "TokenTrie":
        """The same shape, with other values."""
        return replace(self, values=values)


def depth_first(sequences: Sequence[Ids]) -> tuple[list[int], list[int]]:
    """The sequences' sorted order, and how many tokens each shares with the one before it."""
    # Big-endian bytes sort as the numbers do, and compare in C.
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">u4").tobytes())
    ordered = [_EMPTY, *(sequences[i] for i in order)]
    return order, [common_prefix(a, b) for a, b in pairwise(ordered)]


def split(sequences: Sequence[Ids], budget: int, *, share: bool = True) -> list[list[int]]:
    """Cut sequences into batches whose tries have at most `budget` nodes.

    A cut costs the ancestors that the next batch must compute again, so each is made where
    the least is shared. A path longer than the budget stays whole and alone. Without `share`, every
    path is alone. A sequence always travels with one that it is a prefix of.
    """
    order, shared = depth_first(sequences)
    paths: list[list[int]] = []
    overlaps: list[int] = []
    for index, common in zip(order, shared, strict=True):
        if paths and common == len(sequences[paths[-1][-1]]):
            paths[-1].append(index)
        else:
            paths.append([index])
            overlaps.append(common)
    if not share:
        return paths

    lengths = [len(sequences[path[-1]]) for path in paths]
    batches, first = [], 0
    while first < len(paths):
        size, cut, stop = lengths[first], first + 1, first + 1
        while stop < len(paths) and size + lengths[stop] - overlaps[stop] <= budget:
            size += lengths[stop] - overlaps[stop]
            stop += 1
            # Until the batch is well filled any later cut is better; after that, a cheaper one.
            if stop == len(paths) or size < budget * 0.7 or overlaps[stop] <= overlaps[cut]:
                cut = stop
        batches.append([index for path in paths[first:cut] for index in path])
        first = cut
    return batches


def common_prefix(a: Ids, b: Ids) -> int:
    length = min(len(a), len(b))
    differs = np.flatnonzero(a[:length] != b[:length])
    return int(differs[0]) if len(differs) else length
