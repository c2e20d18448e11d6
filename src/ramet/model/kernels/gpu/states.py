"""A hybrid's convolutions and recurrences for one new token of each sequence, in place.

As in `decoding.py`, the states are reached through a table of addresses, so a CUDA graph can hold
these launches while the tables grow, or are given up and made again.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ramet.model.kernels.gpu.launch import blocks, launch, power_of_two
from ramet.model.kernels.gpu.tiles import pointer
from ramet.model.recurrent.stretches import Recurrence

_CHANNELS = 512
_STATE_TILE = 4096
"""How many of a state's numbers one program holds."""


@dataclass(frozen=True)
class StepPlan:
    """The `TokenMixer` of a decoding step. All its tensors are int64, and are updated in place."""

    addresses: Mapping[Hashable, Tensor]
    """For each layer, where its table of states starts."""
    rows: Tensor
    """[rows]: each one's row in those tables. `START`, which is 0, is read and never written."""

    def convolve(self, conv1d: nn.Conv1d, inputs: Tensor) -> Tensor:
        inputs, weight = inputs.contiguous(), conv1d.weight.contiguous()
        (rows, channels), out = inputs.shape, torch.empty_like(inputs, dtype=torch.float32)
        sizes = {"CHANNELS": channels, "PAST": conv1d.kernel_size[0] - 1, "TILE": _CHANNELS}
        tensors = out, inputs, weight, self.addresses[conv1d], self.rows
        launch(_convolve, (rows, blocks(channels, _CHANNELS)), *tensors, **sizes)
        return out

    def recur(self, layer: nn.Module, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        return recurrence.step(partial(self._advance, self.addresses[layer]), *inputs)

    def _advance(self, table: Tensor, *inputs: Tensor | None) -> Tensor:
        query, key, value, log_decay, beta = (x if x is None else x.contiguous() for x in inputs)
        assert key is not None and value is not None
        (rows, heads, width), keys, out = value.shape, key.shape[-1], torch.empty_like(value)
        tile = min(max(_STATE_TILE // power_of_two(keys), 1), power_of_two(width))
        sizes = {"KEYS": keys, "KEYS_TILE": power_of_two(keys), "WIDTH": width, "TILE": tile}
        tensors = out, query, key, value, log_decay, beta, table, self.rows
        launch(_recur, (rows, heads, blocks(width, tile)), *tensors, **sizes)
        return out


@triton.jit(do_not_specialize_on_alignment=["table"])
def _convolve(
    out: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    CHANNELS: tl.constexpr,
    PAST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A state is the last `PAST` inputs, the oldest first."""
    channel, row = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.load(rows + tl.program_id(0))
    place, real = tl.program_id(0) * CHANNELS + channel, channel < CHANNELS
    state = pointer(table, inputs) + row * PAST * CHANNELS + channel
    weight += channel * (PAST + 1)
    later = tl.load(inputs + place, real, 0.0)
    total = later.to(tl.float32) * tl.load(weight + PAST, real, 0.0).to(tl.float32)
    for back in tl.static_range(1, PAST + 1):
        earlier = tl.load(state + (PAST - back) * CHANNELS, real, 0.0)
        total += earlier.to(tl.float32) * tl.load(weight + PAST - back, real, 0.0).to(tl.float32)
        tl.debug_barrier()  # Several threads may read what one of them is about to write.
        tl.store(state + (PAST - back) * CHANNELS, later, real & (row > 0))
        later = earlier
    tl.store(out + place, total, real)


@triton.jit(do_not_specialize_on_alignment=["table"])
def _recur(
    out: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    KEYS: tl.constexpr,
    KEYS_TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The formula of `rules.step`. A state's columns do not depend on each other."""
    row, heads = tl.load(rows + tl.program_id(0)), tl.num_programs(1)
    head = tl.program_id(0) * heads + tl.program_id(1)
    down, across = tl.arange(0, KEYS_TILE)[:, None], tl.program_id(2) * TILE + tl.arange(0, TILE)
    real = (down < KEYS) & (across < WIDTH)[None, :]
    place = pointer(table, value) + (row * heads + tl.program_id(1)) * KEYS * WIDTH
    place += down * WIDTH + across[None, :]
    state = tl.load(place, real, 0.0) * tl.exp(tl.load(log_decay + head))
    k = tl.load(key + head * KEYS + down, down < KEYS, 0.0)
    v = tl.load(value + head * WIDTH + across, across < WIDTH, 0.0)
    if beta is not None:
        v = (v - tl.sum(k * state, 0)) * tl.load(beta + head)
    state += k * v[None, :]
    tl.debug_barrier()  # Several threads may read what one of them is about to write.
    tl.store(place, state, real & (row > 0))
    q = tl.load(query + head * KEYS + down, down < KEYS, 0.0)
    tl.store(out + head * WIDTH + across, tl.sum(q * state, 0), across < WIDTH)
