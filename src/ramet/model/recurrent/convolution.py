"""A short causal convolution on a trie: each token gathers its nearest ancestors."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ramet.model.device import Device, kernels_for
from ramet.model.recurrent.states import NO_STATE, Carry
from ramet.model.trie import Ids


class Windows:
    """The last `width` inputs on the path to each row of a pass. A state is all but the oldest.

    `parents` are rows of the pass. Where one is negative, `starts` has the row of its state.
    """

    def __init__(self, parents: Ids, starts: Ids, carry: Carry, width: int, device: Device) -> None:
        outside, past = parents < 0, width - 1
        read, which = np.unique(starts[outside], return_inverse=True)
        # The inputs are those in the states that are read, and then the pass's own.
        first = len(read) * past
        previous = np.r_[np.arange(first) - 1, first + parents]
        previous[first + np.flatnonzero(outside)] = (which + 1) * past - 1
        taps = [first + np.arange(len(parents))]
        for _ in range(past):
            taps.insert(0, previous[taps[0]])
        kept = carry.after != NO_STATE
        self._store, self._past = carry.store, past
        self._read, self._written = device.upload(read), device.upload(carry.after[kept])
        self._taps = device.upload(np.stack(taps))
        self._kept = device.upload(np.stack(taps, 1)[kept, 1:].ravel())

    def convolve(self, layer: Hashable, inputs: Tensor, weight: Tensor) -> Tensor:
        """Inputs are [rows, channels], and the weight [channels, width]. The sum is in float32."""
        shape = self._past, inputs.shape[1]
        states = self._store.read(layer, self._read, inputs.new_empty(0, *shape))
        inputs = torch.cat([states.flatten(0, 1), inputs])
        kept = inputs.index_select(0, self._kept).view(len(self._written), *shape)
        self._store.write(layer, self._written, kept)
        return _Taps.apply(inputs, weight.T.float().contiguous(), self._taps)


class _Taps(torch.autograd.Function):
    """Autograd would save a gathered copy of the inputs for each tap."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight, taps)
        if kernels := kernels_for(weight, kernel="convolve"):
            out = weight.new_empty(taps.shape[1], inputs.shape[1])
            kernels("convolve", out, inputs.float(), weight, taps, len(taps), *out.shape)
            return out
        out = inputs[-taps.shape[1] :] * weight[-1]
        for rows, factors in zip(taps[:-1], weight[:-1], strict=True):
            out.addcmul_(inputs.index_select(0, rows), factors)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight, taps = ctx.saved_tensors
        total = gradient.new_zeros(inputs.shape)
        if kernels := kernels_for(weight, kernel="convolve"):
            known = gradient.contiguous(), inputs.float(), weight, taps, len(taps), *gradient.shape
            kernels("convolve_back", total, at_weight := torch.zeros_like(weight), *known)
            return total.to(inputs.dtype), at_weight, None
        for rows, factors in zip(taps, weight, strict=True):
            total.index_add_(0, rows, gradient * factors)
        if not ctx.needs_input_grad[1]:
            return total.to(inputs.dtype), None, None
        change = [(gradient * inputs.index_select(0, rows)).sum(0) for rows in taps]
        return total.to(inputs.dtype), torch.stack(change), None
