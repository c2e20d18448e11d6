"""The plan of a decoding step, kept on the device and updated at each token.

A sequence keeps its *seat*, which is its row of the batch, from one step to the next. Each block of
eight seats has a list of the keys that any of them sees, in which a shared prefix stands once. A
step appends one entry for each seat. A list is written anew only when a sequence joins or leaves.
"""

import heapq

import numpy as np
import torch

from ramet.engines.local.runner import Stream
from ramet.model.device import Device
from ramet.model.kernels.gpu.decoding import DecodePlan
from ramet.model.trie import Ids, TokenTrie

BLOCK = 8
_FIRST_ROOM = 8192


class Seats:
    """While a stream is seated, its `path` is kept here."""

    def __init__(self, device: Device, count: int, layers: int) -> None:
        self._device, self.count = device, _batch_size(count)
        self._addresses = torch.zeros(layers, 2, dtype=torch.int64, device=device.torch)
        self._rows = self._addresses.new_zeros(4, self.count)
        """For each seat its token, position and slot to write; then the length of each list."""
        self._entries = self._addresses.new_zeros(self.count // BLOCK, _FIRST_ROOM, 3)
        self._paths = np.zeros((self.count, _FIRST_ROOM // BLOCK), np.int64)
        self._known_addresses: Ids | None = None
        self.of: dict[Stream, int] = {}
        self._free = list(range(self.count))
        self._depths = np.zeros(self.count, np.int64)
        """Each seat's tokens so far, or 0 if it is empty."""
        self._lengths = np.zeros(self.count // BLOCK, np.int64)
        self._stale: set[int] = set()
        self._taken: Ids | None = None

    @property
    def room(self) -> int:
        """The entries that a list can hold. When that grows, earlier plans are void."""
        return self._entries.shape[1]

    def take(self, stream: Stream) -> None:
        self.of[stream] = seat = heapq.heappop(self._free)
        self._widen(len(stream.path))
        self._paths[seat, : len(stream.path)], self._depths[seat] = stream.path, len(stream.path)
        self._changed(seat)

    def leave(self, stream: Stream) -> None:
        seat = self.of.pop(stream)
        stream.path, self._depths[seat] = self._paths[seat, : self._depths[seat]].copy(), 0
        heapq.heappush(self._free, seat)
        self._changed(seat)

    def tips(self) -> Ids:
        """The last slot of each seated stream, in the order of `of`."""
        if self._taken is None:
            self._rearrange()
        assert self._taken is not None
        return self._paths[self._taken, self._depths[self._taken] - 1]

    def advance(self, tokens: list[int], slots: Ids, written: Ids, addresses: Ids) -> int:
        """Add a token to each stream of `tips`, and give the size of the batch.

        Its key goes to `written`, which is its slot, or -1 where that has a key or is given one.
        """
        seats = self._taken
        assert seats is not None
        depths, blocks = self._depths[seats], seats // BLOCK
        self._widen(int(depths.max()) + 1)
        self._paths[seats, depths], self._depths[seats] = slots, depths + 1
        ends = self._lengths[blocks] + self._ranks
        self._lengths += self._seated
        self._make_room()

        # All that the step needs goes up in one copy: the rows, then the new entries' places and
        # the entries themselves.
        rows = np.zeros((4, self.count), np.int64)
        rows[2] = -1
        rows[0, seats], rows[1, seats], rows[2, seats] = tokens, depths, written
        rows[3, : len(self._lengths)] = self._lengths
        entries = np.stack([slots, 1 << seats % BLOCK, depths], 1)
        parts = rows.ravel(), blocks * self.room + ends, entries.ravel()
        sent = self._device.upload(np.concatenate(parts)).split([len(part) for part in parts])
        self._rows.view(-1).copy_(sent[0])
        self._entries.view(-1, 3).index_copy_(0, sent[1], sent[2].view(-1, 3))
        if addresses is not self._known_addresses:
            self._addresses[: len(addresses)].copy_(self._device.upload(addresses))
            self._known_addresses = addresses
        return _batch_size(len(seats))

    def plan(self, size: int) -> tuple[torch.Tensor, DecodePlan]:
        """The token ids and the plan for the first `size` seats. `advance` updates both."""
        ids, positions, written, lengths = self._rows[:, :size]
        lists = self._entries[: size // BLOCK], lengths[: size // BLOCK]
        return ids, DecodePlan(self._addresses, written, positions, *lists)

    def _changed(self, seat: int) -> None:
        self._stale.add(seat // BLOCK)
        self._taken = None

    def _rearrange(self) -> None:
        size = _batch_size(len(self.of))
        for stream in [stream for stream, seat in self.of.items() if seat >= size]:
            self.leave(stream)
            self.take(stream)
        for block in self._stale:
            self._rewrite(block)
        self._stale.clear()
        self._taken = np.array(list(self.of.values()), np.int64)
        occupied = (self._depths > 0).reshape(-1, BLOCK)
        self._seated, self._ranks = occupied.sum(1), occupied.cumsum(1).ravel()[self._taken] - 1

    def _rewrite(self, block: int) -> None:
        seats = range(block * BLOCK, (block + 1) * BLOCK)
        trie = TokenTrie.merge([self._paths[seat, : self._depths[seat]] for seat in seats])
        bits = np.zeros(len(trie), np.int64)
        for row, path in enumerate(trie.paths):
            bits[path] |= 1 << row
        self._lengths[block] = len(trie)
        self._make_room()
        if len(trie):
            entries = np.stack([trie.values, bits, trie.depth], 1)
            self._entries[block, : len(trie)] = self._device.upload(entries)

    def _make_room(self) -> None:
        while self._lengths.max() > self.room:
            self._entries = torch.cat([self._entries, torch.zeros_like(self._entries)], 1)

    def _widen(self, length: int) -> None:
        if length > self._paths.shape[1]:
            self._paths = np.pad(self._paths, ((0, 0), (0, length)))


def _batch_size(sequences: int) -> int:
    """A power of two, so that few graphs are recorded. A step reads the weights once whatever."""
    return max(1 << (sequences - 1).bit_length(), BLOCK)
