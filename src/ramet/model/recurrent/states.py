"""The states that convolutions and recurrent layers hand from one pass to a later one."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ramet.model.trie import Ids

START = 0
"""The row of the state before any token, which is all zeros."""
NO_STATE = -1


class StateStore(Protocol):
    def read(self, layer: Hashable, rows: Tensor, like: Tensor) -> Tensor:
        """A copy of the layer's states in these rows. `like` is an empty batch of them."""

    def write(self, layer: Hashable, rows: Tensor, states: Tensor) -> None: ...


@dataclass(frozen=True)
class Carry:
    """Where one pass finds the states that it starts from, and leaves those that are wanted.

    A node's state is the one after its token. A layer reads before it writes, so a row may be both.
    """

    store: StateStore
    before: Ids
    """A row for each node of the trie. Every parent outside the pass must have one."""
    after: Ids
    """A row, or `NO_STATE`, for each node of the pass."""


class StateTable:
    """For each layer, `size` states by row."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.layers: dict[Hashable, Tensor] = {}

    @property
    def row_bytes(self) -> int:
        return sum(states[START].nbytes for states in self.layers.values())

    def of(self, layer: Hashable, like: Tensor) -> Tensor:
        if layer not in self.layers:
            self.layers[layer] = like.new_empty(self.size, *like.shape[1:])
            self.layers[layer][START].zero_()
        return self.layers[layer]

    def grow(self, size: int) -> None:
        for layer, states in self.layers.items():
            self.layers[layer] = states.new_empty(size, *states.shape[1:])
            self.layers[layer][: self.size] = states
        self.size = size

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """In every layer. A row may be in both."""
        for states in self.layers.values():
            states.index_copy_(0, targets, states.index_select(0, sources))

    def read(self, layer: Hashable, rows: Tensor, like: Tensor) -> Tensor:
        return self.of(layer, like).index_select(0, rows)

    def write(self, layer: Hashable, rows: Tensor, states: Tensor) -> None:
        self.of(layer, states).index_copy_(0, rows, states)
