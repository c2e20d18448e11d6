"""Decoding a hybrid on a GPU: a seated stream has a state of its own, which the graph advances."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ramet.engines.local.graph_runner import GraphRunner
from ramet.engines.local.hybrid_runner import HIDDEN, HybridRunner
from ramet.engines.local.runner import Stream, TrieRunner
from ramet.model.kernels.gpu.states import StepPlan
from ramet.model.model import Model
from ramet.model.recurrent.states import START
from ramet.model.trie import Ids


class HybridGraphRunner(GraphRunner, HybridRunner):
    """Prompts are read as in `HybridRunner`. A stream that leaves gives its state to the cache."""

    def __init__(
        self, model: Model, capacity: int, batch_tokens: int, max_batch: int, states: int = 8
    ) -> None:
        super().__init__(model, capacity, batch_tokens, max_batch, states)
        self._row_of: dict[Stream, int] = {}
        self._rows = torch.full([self.seats.count], START, device=model.device)
        """The row of each seat's state."""
        self._addresses: dict[Hashable, Tensor] = {}
        self._sent: tuple[list[int], ...] = ()

    def release(self, stream: Stream) -> None:
        if stream in self._row_of:
            self.seats.leave(stream)
            self.states.take_back(self._row_of.pop(stream), int(stream.path[-1]))
        super().release(stream)

    def _unrecorded(self) -> TrieRunner:
        return HybridRunner(self.model, self.capacity, self.batch_tokens, self.states.capacity)

    def _seat(self, ready: Iterable[Stream], streams: list[Stream]) -> None:
        if not (ready := list(ready)):
            return
        super()._seat(ready, streams)
        sources = self.states.row[[stream.path[-1] for stream in ready]]
        reading = (stream.path for stream in streams if stream not in self.seats.of)
        rows = self.states.lend(len(ready), reading)
        self._row_of |= zip(ready, rows, strict=True)
        self.states.table.copy(self.model.tensor(sources), self.model.tensor(np.array(rows)))

    def _overwrite(self, slots: Ids) -> None:
        self.states.forget(slots)

    def _decode(self) -> Tensor:
        hidden = super()._decode()
        self.states.table.write(HIDDEN, self._taken_rows, hidden[self._taken_seats])
        return hidden

    def _pass(self, size: int) -> Callable[[], Tensor]:
        self._send()
        if size not in self._passes:
            # Recording runs the pass more than once, and no state may move meanwhile.
            rows = self._rows.clone()
            self._rows.fill_(START)
            try:
                super()._pass(size)
            finally:
                self._rows.copy_(rows)
        return self._passes[size]

    def _run(self, size: int) -> Callable[[], Tensor]:
        return partial(super()._run(size), StepPlan(self._addresses, self._rows[:size]))

    def _send(self) -> None:
        """Tell the device where each seat's state lies, if that has changed."""
        tables, upload = self.states.table.layers, self.model.tensor
        seats, rows = list(self.seats.of.values()), [self._row_of[s] for s in self.seats.of]
        addresses = [table.data_ptr() for table in tables.values()]
        if self._sent == (seats, rows, addresses):
            return
        self._taken_seats, self._taken_rows = upload(np.array(seats)), upload(np.array(rows))
        self._rows.fill_(START).index_copy_(0, self._taken_seats, self._taken_rows)
        if not self._sent or self._sent[2] != addresses:
            for layer, address in zip(tables, upload(np.array(addresses)), strict=True):
                self._addresses.setdefault(layer, address).copy_(address)
        self._sent = seats, rows, addresses
