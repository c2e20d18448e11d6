"""What the convolutions and recurrent layers of one pass need to know of the trie."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
from torch import Tensor, nn

from ramet.model.device import Device
from ramet.model.recurrent.convolution import Windows
from ramet.model.recurrent.states import START, Carry
from ramet.model.recurrent.stretches import Recurrence, Stretches
from ramet.model.trie import Ids, TokenTrie


class TokenMixer(Protocol):
    """A hybrid's convolution and recurrence, for the rows of one pass."""

    def convolve(self, conv1d: nn.Conv1d, inputs: Tensor) -> Tensor:
        """The depthwise convolution of [rows, channels], without its bias, in float32."""

    def recur(self, layer: nn.Module, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        """The recurrence's output for each row."""


class RecurrentPlan:
    """The `TokenMixer` for computing `nodes`, which ascend. Every layer uses the same one."""

    def __init__(self, trie: TokenTrie, nodes: Ids, carry: Carry, device: Device) -> None:
        parents = trie.parents[nodes]
        rows = np.searchsorted(nodes, parents)
        self._parents = np.where(nodes[rows] == parents, rows, -1)
        self._starts = np.where(parents < 0, START, carry.before[parents])
        self._count, self._carry, self._device = len(nodes), carry, device
        self._windows: dict[int, Windows] = {}

    def convolve(self, conv1d: nn.Conv1d, inputs: Tensor) -> Tensor:
        if (width := conv1d.kernel_size[0]) not in self._windows:
            windows = Windows(self._parents, self._starts, self._carry, width, self._device)
            self._windows[width] = windows
        out = self._windows[width].convolve(conv1d, inputs[: self._count], conv1d.weight.squeeze(1))
        return self._padded(out)

    def recur(self, layer: nn.Module, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        out = self._stretches.run(layer, recurrence, [rows[: self._count] for rows in inputs])
        return self._padded(out)

    @cached_property
    def _stretches(self) -> Stretches:
        return Stretches(self._parents, self._starts, self._carry, self._device)

    def _padded(self, rows: Tensor) -> Tensor:
        """Where the device pads a pass, it does so by repeating the last row."""
        return rows.index_select(0, self._padding) if self._device.pads_shapes else rows

    @cached_property
    def _padding(self) -> Tensor:
        return self._device.upload(self._device.pad(np.arange(self._count)))
