"""What the sampler's wide linear layers gave, kept so that the learner need not multiply again.

Until the weights change, the learner's forward pass repeats the sampler's, and that is a quarter
of a step's matmuls. The learner still runs attention, its output projection, the norms and the
logits by itself. So a wrong mask, position or token shows in `logprob_gap` as before.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ramet.model.multimodal import text_layers
from ramet.model.patches.projection import Projection
from ramet.model.trie import Ids, TokenTrie

KEPT = {
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "in_proj", "in_proj_qkv", "in_proj_z"),
    *("gate_proj", "up_proj", "gate_up_proj", "down_proj", "input_linear", "output_linear"),
    *("w1", "w2", "w3"),
}
_ABSENT = -1
_LEAST_SHARE = 0.3
"""With fewer of a pass's rows kept, picking out the others costs more than is saved."""


@dataclass(frozen=True)
class Recalled:
    """Where the rows of one of the learner's passes lie in the tables."""

    tables: dict[nn.Module, Tensor]
    projections: dict[nn.Module, Projection]
    rows: Tensor
    absent: Tensor
    """The rows of the pass that were not kept."""

    def missing(self, states: Tensor) -> Tensor:
        return states.reshape(len(self.rows), -1)[self.absent]

    def output(self, layer: nn.Module, missing: Tensor, out: Tensor | None = None) -> Tensor:
        """The layer's whole output, given that for the absent rows."""
        kept = torch.index_select(self.tables[layer], 0, self.rows, out=out)
        return kept.index_copy_(0, self.absent, missing)


class Activations:
    """A table for each layer, filled a row a token until it is full. Empty until `reserve`."""

    def __init__(self) -> None:
        self.capacity, self.paused = 0, False
        self._tables: dict[nn.Module, Tensor] = {}
        self._projections: dict[nn.Module, Projection] = {}
        self._writing: slice | None = None
        self.recalled: Recalled | None = None
        self.forget()

    def reserve(self, module: nn.Module, size: int) -> None:
        """At most `size` bytes, which take no memory until they are written."""
        self._projections = {
            layer: projection
            for name, layer in text_layers(module).items()
            # An expert sees only some of the rows.
            if name.rpartition(".")[2] in KEPT
            and "expert" not in name
            and (projection := Projection.of(layer))
        }
        weights = {layer: own.weight for layer, own in self._projections.items()}
        token = sum(len(weight) * weight.itemsize for weight in weights.values())
        self.capacity = min(size // token, 2**20) if token else 0
        for layer, weight in weights.items():
            layer.forward = partial(self._forward, layer, layer.forward)
            self._tables[layer] = weight.new_empty(self.capacity, len(weight))

    def forget(self) -> None:
        """This must follow every change of the weights."""
        self._used = 0
        self._by_slot: dict[int, int] = {}
        self._by_sequence: dict[bytes, Ids] = {}

    @contextmanager
    def keeping(self, slots: Ids) -> Iterator[None]:
        """Around the sampler's pass, whose rows go to these slots of its cache."""
        start, stop = self._used, self._used + len(slots)
        if self.paused or stop > self.capacity:
            for slot in slots.tolist() if self._by_slot else ():
                self._by_slot.pop(slot, None)
            yield
            return
        self._writing = slice(start, stop)
        try:
            yield
        finally:
            self._writing = None
        self._used = stop
        self._by_slot.update(zip(slots.tolist(), range(start, stop), strict=True))

    def room(self, layer: nn.Module) -> Tensor | None:
        """Where the layer's output in this pass is to be kept, if it is."""
        table = self._tables.get(layer)
        return None if self._writing is None or table is None else table[self._writing]

    def name(self, tokens: Ids, slots: Ids) -> None:
        """The sampler has finished a sequence. Its slots may soon hold others."""
        if self._by_slot:
            rows = [self._by_slot.get(slot, _ABSENT) for slot in slots.tolist()]
            self._by_sequence[tokens.tobytes()] = np.array(rows, np.int64)

    def rows_of(self, trie: TokenTrie) -> Ids:
        """Each node's row in the tables, for `recalling`. `trie.values` are token ids."""
        rows = np.full(len(trie), _ABSENT)
        for path in trie.paths if self._by_sequence else ():
            if (own := self._by_sequence.get(trie.values[path].tobytes())) is not None:
                rows[path] = np.maximum(rows[path], own)
        return rows

    @contextmanager
    def recalling(self, rows: Ids | None, nodes: Ids) -> Iterator[int]:
        """Around the learner's pass over `nodes`, both ways, as a layer may be computed twice.

        Yields how many of them are read from the tables.
        """
        if rows is None or (kept := rows[nodes] != _ABSENT).mean() < _LEAST_SHARE:
            yield 0
            return
        absent = np.flatnonzero(~kept)
        places = map(torch.from_numpy, (rows[nodes] * kept, absent))
        self.recalled = Recalled(self._tables, self._projections, *places)
        try:
            yield len(nodes) - len(absent)
        finally:
            self.recalled = None

    def _forward(self, layer: nn.Module, own: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        if self.recalled is None:
            out = own(states)
            if (room := self.room(layer)) is not None:
                room.copy_(out.view(room.shape))
            return out
        return self._projections[layer].differentiable(partial(self._recall, layer), states)

    def _recall(self, layer: nn.Module, states: Tensor) -> Tensor:
        assert self.recalled
        projection = self._projections[layer]
        out = states.new_empty((*states.shape[:-1], len(projection.weight)))
        missing = projection.output(self.recalled.missing(states))
        self.recalled.output(layer, missing, out.flatten(0, -2))
        return out
