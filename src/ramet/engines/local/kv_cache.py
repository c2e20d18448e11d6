"""Keys and values, one slot a trie node, kept until their room is needed."""

import numpy as np
from torch import Tensor

from ramet.model.footprint import LEAST_SLOTS
from ramet.model.trie import Ids

ROOT = -1


class KVCache:
    """A slot is pinned while a request's path runs through it.

    Unpinned slots stay, so a later turn finds its history. The least recently used go first.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def clear(self) -> None:
        self.token = np.zeros(self.capacity, np.int64)
        self.computed = np.zeros(self.capacity, bool)
        self.pinned = 0
        self._pins = np.zeros(self.capacity, np.int32)
        self._parent = np.zeros(self.capacity, np.int64)
        self._released = np.zeros(self.capacity, np.int64)
        self._clock = 0
        self._children: dict[tuple[int, int], int] = {}
        self._free: list[int] = []
        self._used = self._addressed = 0
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._addresses: Ids | None = None

    def __len__(self) -> int:
        return len(self._children)

    def match(self, tokens: list[int]) -> Ids:
        """The slots of the longest prefix of `tokens` that the cache holds."""
        slots, slot = [], ROOT
        for token in tokens:
            if (slot := self._children.get((slot, token), ROOT)) == ROOT:
                break
            slots.append(slot)
        return np.array(slots, np.int64)

    def unpinned(self, slots: Ids) -> int:
        return int((self._pins[slots] == 0).sum())

    def pin(self, slots: Ids) -> None:
        self.pinned += self.unpinned(slots)
        self._pins[slots] += 1

    def extend(self, path: Ids, tokens: list[int]) -> Ids:
        """A pinned `path`, longer by `tokens`. Paths that go the same way share the new slots."""
        slots, parent = [], int(path[-1]) if len(path) else ROOT
        for token in tokens:
            slot = self._children.get((parent, token))
            if slot is None:
                slot = self._children[parent, token] = self._allocate(1)[0]
                self.token[slot], self._parent[slot], self.computed[slot] = token, parent, False
            self.pinned += not self._pins[slot]
            self._pins[slot] += 1
            slots.append(parent := slot)
        return np.concatenate([path, np.array(slots, np.int64)])

    def extend_each(self, parents: Ids, tokens: list[int]) -> Ids:
        """As `extend` for many paths at once, by one token each. Gives the new tips."""
        keys, children = list(zip(parents.tolist(), tokens, strict=True)), self._children
        slots = np.array([children.get(key, ROOT) for key in keys], np.int64)
        # Those that are known are pinned first, so that making room cannot evict them.
        self._pin_each(slots[slots != ROOT])
        if len(missing := np.flatnonzero(slots == ROOT)):
            keys = [keys[row] for row in missing.tolist()]
            new = dict.fromkeys(keys)
            children.update(zip(new, self._allocate(len(new)), strict=True))
            slots[missing] = fresh = np.array([children[key] for key in keys])
            self.token[fresh], self._parent[fresh] = np.array(tokens)[missing], parents[missing]
            self.computed[fresh] = False
            self._pin_each(fresh)
        return slots

    def release(self, path: Ids) -> None:
        self._pins[path] -= 1
        self.pinned -= self.unpinned(path)
        # A parent is always stamped later than its children, so eviction never leaves an orphan.
        self._released[path] = self._clock + np.arange(len(path), 0, -1)
        self._clock += len(path)

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        held = self.room(layer, key, value)
        held[0].index_copy_(0, slots, key)
        held[1].index_copy_(0, slots, value)
        return held

    def room(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's keys and values, with a row like these for every slot in use."""
        held = self._layers.get(layer) or (key[:0], value[:0])
        if held[0].shape[0] < self._used:
            size = min(self.capacity, max(LEAST_SLOTS, 2 * self._used))
            held = self._layers[layer] = _grown(held[0], size), _grown(held[1], size)
            self._addresses = None
        return held

    def addresses(self) -> Ids:
        """[layers, 2]: where the keys and values lie. It is the same array until they move."""
        if self._addresses is None or self._addressed < self._used:
            layers = {layer: self.room(layer, *held) for layer, held in self._layers.items()}
            self._addressed = min(len(keys) for keys, _ in layers.values())
            self._addresses = np.zeros((max(layers) + 1, 2), np.int64)  # A hybrid's has gaps.
            self._addresses[list(layers)] = [[s.data_ptr() for s in own] for own in layers.values()]
        return self._addresses

    def _pin_each(self, slots: Ids) -> None:
        self.pinned += len(set(slots[self._pins[slots] == 0].tolist()))
        np.add.at(self._pins, slots, np.ones(len(slots), np.int32))

    def _allocate(self, count: int) -> list[int]:
        unused = min(count, self.capacity - self._used)
        if (lacking := count - unused - len(self._free)) > 0:
            self._evict(max(lacking, self.capacity // 16 + 1))
        self._used += unused
        reused = (self._free.pop() for _ in range(count - unused))
        return [*range(self._used - unused, self._used), *reused]

    def _evict(self, count: int) -> None:
        idle = np.setdiff1d(np.flatnonzero(self._pins[: self._used] == 0), self._free)
        for slot in idle[np.argsort(self._released[idle])[:count]].tolist():
            del self._children[int(self._parent[slot]), int(self.token[slot])]
            self._free.append(slot)


def _grown(states: Tensor, size: int) -> Tensor:
    # A block may gather a slot that is still unwritten. It is masked, but a stray NaN would spread.
    grown = states.new_zeros(size, *states.shape[1:])
    grown[: len(states)] = states
    return grown
