"""Up to a fixed number of recurrent states, each belonging to a slot of the KV cache."""

from collections.abc import Iterable

import numpy as np

from ramet.model.recurrent.states import NO_STATE, START, StateTable
from ramet.model.trie import Ids

_FIRST_ROWS = 16


class StateCache:
    """A state is held by a running stream, or kept for later until it is the least recent."""

    def __init__(self, slots: int, capacity: int) -> None:
        self.capacity, self._slots = capacity, slots
        self.table = StateTable(START + 1)
        self.clear()

    def clear(self) -> None:
        self.table = StateTable(self.table.size)  # The next step will need about as many.
        self.row = np.full(self._slots, NO_STATE)
        """Each slot's row in the table."""
        # The last is taken first, so rows that have been written are used again before new ones.
        self._free = list(range(self.table.size - 1, START, -1))
        self._owners: set[int] = set()
        self._kept: dict[int, None] = {}

    def __len__(self) -> int:
        return len(self._owners)

    def keep(self, slots: Iterable[int]) -> None:
        """The states that these slots have now are to outlive their streams."""
        for slot in slots:
            if slot in self._owners:
                self._kept.pop(slot, None)
                self._kept[slot] = None

    def drop_stale(self, computed: np.ndarray) -> None:
        """A slot that is not computed has been given to another token."""
        for slot in sorted(slot for slot in self._owners if not computed[slot]):
            self._drop(slot)

    def assign(self, slots: Ids, origins: Ids, held: Ids, worth_keeping: Ids) -> Ids:
        """The row for each state of a pass over `slots`, or `NO_STATE` for one that is not stored.

        `origins` are the rows of their parents' states. The streams will go on from `held`.
        """
        holding = set(held.tolist())
        self._drop_unwanted(holding)
        new = np.isin(slots, held)
        # A state that takes its parent's row is never copied.
        for slot, origin in zip(slots[new].tolist(), origins[new].tolist(), strict=True):
            if origin in self._free:
                self._free.remove(origin)
                self._give(slot, origin)
        spare = np.intersect1d(slots, worth_keeping).tolist()
        for slot in (*slots[new].tolist(), *spare):
            if slot not in self._owners and self._make_room(holding):
                self._give(slot, self._free.pop())
        self.keep(spare)
        return self.row[slots]

    def lend(self, count: int, reading: Iterable[Ids]) -> list[int]:
        """Rows that belong to no slot. Each path in `reading` keeps its last state."""
        holding = {slot for path in reading for slot in path[self.row[path] != NO_STATE][-1:]}
        self._drop_unwanted(holding)
        rows = []
        for _ in range(count):
            self._make_room(holding)
            rows.append(self._free.pop())
        return rows

    def take_back(self, row: int, slot: int) -> None:
        """A row that was lent, and now has the state of `slot`."""
        if slot in self._owners:
            self._free.append(row)
        else:
            self._give(slot, row)

    def forget(self, slots: Ids) -> None:
        for slot in slots[self.row[slots] != NO_STATE].tolist():
            self._drop(slot)

    def _drop_unwanted(self, holding: set[int]) -> None:
        for slot in sorted(self._owners - holding - self._kept.keys()):
            self._drop(slot)

    def _make_room(self, holding: set[int]) -> bool:
        # A GPU pays for a row whether it is written or not.
        if not self._free and (size := self.table.size) <= self.capacity:
            self.table.grow(min(max(3 * size // 2, _FIRST_ROWS), self.capacity + 1))
            self._free = list(range(self.table.size - 1, size - 1, -1))
        if not self._free and (idle := [slot for slot in self._kept if slot not in holding]):
            self._drop(idle[0])
        return bool(self._free)

    def _give(self, slot: int, row: int) -> None:
        self.row[slot] = row
        self._owners.add(slot)

    def _drop(self, slot: int) -> None:
        self._free.append(int(self.row[slot]))
        self.row[slot] = NO_STATE
        self._owners.remove(slot)
        self._kept.pop(slot, None)
