"""A recurrence on a trie: it runs along each unbranched stretch, and each branch gets its state.

Autograd then sums the branches' gradients on that state.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ramet.model.device import Device
from ramet.model.recurrent.rules import step
from ramet.model.recurrent.states import NO_STATE, Carry, StateTable
from ramet.model.trie import Ids

_PADDING = 32
"""One more call of a scan takes about as long as this many tokens in it."""


class Recurrence(Protocol):
    """A token whose inputs are all zero must leave the state as it is."""

    like: Tensor
    """An empty batch of its states."""

    def scan(self, states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and the last states, for inputs of [sequences, tokens, ...]."""

    def step(self, advance: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """The outputs for one token of each sequence. `advance` is `rules.step` on their states."""


class Stretches:
    """The rows of a pass, in batches of stretches whose parents are in earlier batches.

    `parents` are rows of the pass. Where one is negative, `starts` has the row of its state.
    """

    def __init__(self, parents: Ids, starts: Ids, carry: Carry, device: Device) -> None:
        self._store, count, upload = carry.store, len(parents), device.upload
        wanted = carry.after != NO_STATE
        # A state is large, so a sequence that only gains a token is advanced where its state lies.
        alone = (parents < 0) & wanted & ~np.isin(np.arange(count), parents)
        steps = np.flatnonzero(alone & isinstance(carry.store, StateTable))
        moved = steps[starts[steps] != carry.after[steps]]
        self._steps, self._stepped = upload(steps), upload(carry.after[steps])
        self._moves = upload(starts[moved]), upload(carry.after[moved])

        firsts, lasts = _stretches(parents, wanted)
        others = ~np.isin(firsts, steps)
        firsts, lasts = firsts[others], lasts[others]
        read = np.unique(starts[firsts[parents[firsts] < 0]])
        self._read = upload(read)
        # While it runs, a state goes by its last row in the pass, or else by -1 - its stored row.
        self._names: list[int] = (-1 - read).tolist()
        origins = np.where(parents < 0, -1 - starts, parents)
        self._batches: list[tuple[list[int], list[int]]] = []
        grids = []
        for batch in _batches(firsts, lasts, parents):
            first, last = firsts[batch, None], lasts[batch, None]
            grid = first + np.arange((last - first).max() + 1)
            grids.append(np.where(grid <= last, grid, count).ravel())
            self._batches.append((origins[firsts[batch]].tolist(), lasts[batch].tolist()))
        order = np.concatenate([*grids, steps])
        self._sizes = [len(grid) for grid in grids]
        self._gathered = upload(order[: sum(self._sizes)])
        self._places = upload(np.argsort(order, kind="stable")[:count])
        self._kept: list[int] = lasts[wanted[lasts]].tolist()
        self._written = upload(carry.after[self._kept])

    def run(self, layer: Hashable, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        """The outputs for `inputs`, each of which has a row for each of the pass's."""
        read = self._store.read(layer, self._read, recurrence.like)
        states = dict(zip(self._names, read.unbind(), strict=True))
        outputs = list(self._scan(recurrence, inputs, states)) if self._batches else []
        if len(self._steps):
            outputs.append(self._step(layer, recurrence, inputs))
        if self._kept:
            self._store.write(layer, self._written, torch.stack([states[n] for n in self._kept]))
        return torch.cat(outputs).index_select(0, self._places)

    def _scan(
        self, recurrence: Recurrence, inputs: Sequence[Tensor], states: dict[int, Tensor]
    ) -> Iterator[Tensor]:
        padded = (torch.cat([x, torch.zeros_like(x[:1])]) for x in inputs)
        parts = (x.index_select(0, self._gathered).split(self._sizes) for x in padded)
        for (origins, lasts), *own in zip(self._batches, *parts, strict=True):
            initial = torch.stack([states[origin] for origin in origins])
            out, final = recurrence.scan(initial, *(x.unflatten(0, (len(lasts), -1)) for x in own))
            states.update(zip(lasts, final.unbind(), strict=True))
            yield out.flatten(0, 1)

    def _step(self, layer: Hashable, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        assert isinstance(self._store, StateTable)
        table, (sources, targets) = self._store.of(layer, recurrence.like), self._moves
        if len(sources):
            table.index_copy_(0, targets, table.index_select(0, sources))
        own = (x.index_select(0, self._steps) for x in inputs)
        return recurrence.step(partial(step, table, self._stepped), *own)


def _stretches(parents: Ids, wanted: np.ndarray) -> tuple[Ids, Ids]:
    """The first and last row of each. One ends at a fork, and where its state is wanted."""
    follows = (parents == np.arange(len(parents)) - 1) & (parents >= 0)
    ends = wanted | ~np.r_[follows[1:], False]
    ends[parents[~follows & (parents >= 0)]] = True
    lasts = np.flatnonzero(ends)
    return np.r_[0, lasts[:-1] + 1], lasts


def _batches(firsts: Ids, lasts: Ids, parents: Ids) -> list[list[int]]:
    """Stretches with as many others above them and of about one length, the highest first."""
    levels: dict[int, int] = {}
    for parent, last in zip(parents[firsts].tolist(), lasts.tolist(), strict=True):
        levels[last] = levels[parent] + 1 if parent >= 0 else 0
    level, lengths = list(levels.values()), (lasts - firsts + 1).tolist()
    batches: list[list[int]] = []
    padding = 0
    for n in sorted(range(len(lengths)), key=lambda n: (level[n], -lengths[n])):
        if batches:
            longest = batches[-1][0]
            padding += lengths[longest] - lengths[n]
            used = lengths[longest] * len(batches[-1])
            if level[longest] == level[n] and padding <= max(_PADDING, used // 8):
                batches[-1].append(n)
                continue
        batches.append([n])
        padding = 0
    return batches
