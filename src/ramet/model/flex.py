"""Tree attention as one FlexAttention kernel, for CUDA. Its cost follows the visible blocks.

A key is visible when its depth-first interval holds the query. The kernel is told which blocks of
keys each block of queries can see at all, and which of those it sees whole and need not mask.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ramet.model.trie import Ids, TokenTrie

BLOCK = 128


class FlexPlan:
    """For the `nodes` of a trie, which read its nodes up to the last of them, from their slots."""

    def __init__(self, trie: TokenTrie, nodes: Ids, device: torch.device) -> None:
        keys = np.concatenate([trie.ancestors(nodes[0]), np.arange(nodes[0], nodes[-1] + 1)])
        self.slots = torch.from_numpy(trie.values[keys]).to(device)
        self._device, self._shape = device, (len(nodes), len(keys))
        # The kernel also asks about the rows that fill the last blocks. No query sees those keys.
        self._queries = [_blocked(row, row[-1]) for row in (nodes, trie.depth[nodes])]
        self._keys = [_blocked(row, 0) for row in (keys, trie.end[keys], trie.depth[keys])]
        self._masks: dict[int | None, BlockMask] = {}

    def mask(self, window: int | None) -> BlockMask:
        if window not in self._masks:
            self._masks[window] = self._made(window)
        return self._masks[window]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """[rows, heads, dim] in and out. `k` and `v` hold every slot."""
        q, k, v = (s.transpose(0, 1)[None] for s in (q, k[self.slots], v[self.slots]))
        options = {"block_mask": self.mask(window), "scale": scale, "enable_gqa": True}
        return _kernel(q.device.type)(q, k, v, _capped(cap), **options)[0].transpose(0, 1)

    def _made(self, window: int | None) -> BlockMask:
        (query, query_depth), (key, end, key_depth) = self._queries, self._keys
        first, last = query[:, :1], query[:, -1:]
        some = (key[:, 0] <= last) & (first < end.max(1))
        every = (key.max(1) <= first) & (last < end.min(1))
        if window:
            some &= key_depth.max(1) > query_depth.min(1, keepdims=True) - window
            every &= key_depth.min(1) > query_depth.max(1, keepdims=True) - window
        rows = [self._tensor(row.ravel()) for row in (*self._queries, *self._keys)]
        reach = self._tensor(np.array(window or 2**30))

        def visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            query, query_depth, key, end, key_depth = rows
            within = key_depth[k] > query_depth[q] - reach
            return (key[k] <= query[q]) & (query[q] < end[k]) & within

        lists = [t for blocks in (some & ~every, every) for t in self._listed(blocks)]
        return BlockMask.from_kv_blocks(*lists, BLOCK, visible, self._shape)  # type: ignore[call-arg, arg-type]

    def _listed(self, blocks: np.ndarray) -> tuple[Tensor, Tensor]:
        counts, order = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
        return self._tensor(counts)[None, None], self._tensor(order)[None, None]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int32)).to(self._device)


def _blocked(row: Ids, fill: int) -> Ids:
    return np.pad(row, (0, -len(row) % BLOCK), constant_values=fill).reshape(-1, BLOCK)


@cache
def _capped(cap: float | None) -> Callable[..., Tensor] | None:
    return (lambda score, *place: torch.tanh(score / cap) * cap) if cap else None


@cache
def _kernel(device: str) -> Any:
    """Uncompiled, it forms every score, which is of use only to check it."""
    return torch.compile(flex_attention, dynamic=True) if device == "cuda" else flex_attention
