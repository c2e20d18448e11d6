"""The plan that the C and Triton attention kernels read: which keys each block of queries sees.

A *lane* is one query head of one row. The heads that share a KV head are neighbours, so row `r`
has the lanes from `r * group` to `(r + 1) * group`. Rows are in depth-first order, so the lanes
that see a key are a single range, and the whole plan follows from those ranges.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ramet.model.trie import Ids, TokenTrie

MOST_LANES = 64
"""In a block, as each has one bit of an int64."""

_BITS_BELOW = np.array([(1 << n) - 1 for n in range(MOST_LANES + 1)], np.uint64).view(np.int64)
_PIECES = 128
"""For each KV head, about so many keep a large card busy."""


class KeyTiles(NamedTuple):
    """The work of the keys' gradient on a GPU: tiles of keys, and the lanes that see each.

    Every lane of a pass may see a shared prompt. So the lanes of such a tile are cut into pieces,
    which run side by side and are then added in a fixed order.
    """

    pieces: Tensor
    """[pieces, 3]: a tile, and a range of lanes. Those of the tiles that are cut come first."""
    cut: Tensor
    """[tiles, 3]: each tile that has several pieces, and their range."""
    partial: int
    """How many pieces those tiles have."""


class Lanes:
    """The plan for computing `nodes` of a trie whose values are slots, in blocks of `size` lanes.

    Block `n` reads the keys in `slots[starts[n] : starts[n + 1]]`. For each of them, `seen_by` has
    a bit for every lane of the block that sees it. Those lists can have millions of entries, so
    they are built on the device.
    """

    def __init__(
        self,
        trie: TokenTrie,
        nodes: Ids,
        group: int,
        window: int | None,
        size: int,
        device: torch.device,
    ) -> None:
        self.size, self.window, self.blocks = size, window, -(-len(nodes) * group // size)
        keys = np.arange(nodes[-1] + 1)
        first, stop = (group * np.searchsorted(nodes, edge) for edge in (keys, trie.end[keys]))
        keys = keys[first < stop]
        by_key = np.stack([trie.values[keys], first[keys], stop[keys], trie.depth[keys]])
        self.slots_needed = int(by_key[0].max()) + 1
        self.by_key = torch.from_numpy(by_key).to(device)
        """[4, keys]: each key's slot, the range of lanes that descend from it, and its depth."""
        self._row_depths, self._group, self._ranges = trie.depth[nodes], group, by_key[1:3]

        counts = (by_key[2] - 1) // size - by_key[1] // size + 1
        key, block = self._entries(counts)
        below = self._upload(_BITS_BELOW)
        low, high = (self.by_key[1:3, key] - block * size).clamp_(0, size)
        seen_by = below[high] ^ below[low]
        if window:
            seen_by &= self._lanes_shallower(block, self.by_key[3, key] + window)
            (kept,) = seen_by.nonzero(as_tuple=True)
            key, block, seen_by = key[kept], block[kept], seen_by[kept]
        edges = torch.arange(self.blocks + 1, device=device)
        self.starts = torch.searchsorted(block, edges, out_int32=True)
        self.slots, self.seen_by = self.by_key[0, key].int(), seen_by

    @cached_property
    def row_depths(self) -> Tensor:
        return self._upload(self._row_depths)

    @cached_property
    def key_tiles(self) -> "KeyTiles":
        edges = np.arange(0, self._ranges.shape[1], self.size)
        low = np.minimum.reduceat(self._ranges[0], edges)
        high = np.maximum.reduceat(self._ranges[1], edges)
        steps = -((low - high) // self.size)
        counts = -(-steps // (1 + steps.sum() // _PIECES))
        # The longest start first, so that none is left to run alone at the end.
        order = np.argsort(-steps, kind="stable")
        tile, counts = order.repeat(counts[order]), counts[order]
        firsts = np.cumsum(counts) - counts
        rank, among = np.arange(len(tile)) - firsts.repeat(counts), counts.repeat(counts)
        start, stop = (low[tile] + steps[tile] * n // among * self.size for n in (rank, rank + 1))
        cut = np.stack([order, firsts, firsts + counts], 1)[counts > 1]
        pieces = np.stack([tile, start, stop], 1)
        return KeyTiles(self._upload(pieces), self._upload(cut), int((among > 1).sum()))

    def _entries(self, counts: Ids) -> tuple[Tensor, Tensor]:
        """The key and the block of every pair in which a key is seen, block after block."""
        total = int(counts.sum())
        key = torch.repeat_interleave(self._upload(counts), output_size=total)
        offsets = self.by_key[1] // self.size - self._upload(np.cumsum(counts) - counts)
        block = offsets[key] + torch.arange(total, device=key.device)
        block, order = block.sort(stable=True)
        return key[order], block

    def _lanes_shallower(self, block: Tensor, depth: Tensor) -> Tensor:
        """For each pair, the bits of the lanes of that block that lie above that depth."""
        by_lane = np.repeat(self._row_depths, self._group)
        depths = np.pad(by_lane, (0, -len(by_lane) % self.size)).reshape(self.blocks, self.size)
        order = depths.argsort(1)
        bits = np.bitwise_or.accumulate(np.left_shift(1, order), 1)
        # One sorted list holds the depths of all blocks, each block in a range of its own.
        ranked = np.take_along_axis(depths, order, 1) + (np.arange(self.blocks)[:, None] << 32)
        rank = torch.searchsorted(self._upload(ranked.ravel()), depth + (block << 32))
        return self._upload(np.pad(bits, ((0, 0), (1, 0))).ravel())[rank + block]

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.by_key.device)
