"""The compiled attention, with its gradient."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ramet.model.kernels.build import Kernels
from ramet.model.trie import Ids

_MOST_BANDS = 4
_MOST_PARTS = 4
"""Each part of the backward pass has its own copy of the keys' gradient."""


class _Plan(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("starts", "slots", "seen_by")),
        *((name, ctypes.c_long) for name in ("lanes", "rows", "kv_heads", "group", "dim")),
        ("scale", ctypes.c_float),
    )


def block_size(kernels: Kernels, queries: int) -> int:
    """Wider blocks read each key for more queries, but there must be enough for all threads."""
    bands = queries // (kernels.lanes * 2 * torch.get_num_threads())
    return kernels.lanes * min(max(bands, 1), _MOST_BANDS)


class Lanes:
    """Each of `blocks` is the slots of some keys, and [keys, lanes] for which query sees which.

    All but the last have `size` lanes.
    """

    def __init__(
        self, kernels: Kernels, size: int, blocks: Iterable[tuple[Ids, NDArray[np.bool_]]]
    ) -> None:
        self.kernels, self._size = kernels, size
        slots, seen_by = [], []
        for keys, visible in blocks:
            octets = np.zeros((len(keys), 8), np.uint8)
            octets[:, : -(-visible.shape[1] // 8)] = np.packbits(visible, 1, bitorder="little")
            lanes = octets.view("<u8")[:, 0].astype(np.uint64)
            slots.append(keys[lanes > 0].astype(np.int32))
            seen_by.append(lanes[lanes > 0])
        starts = np.cumsum([0, *map(len, slots)], dtype=np.int32)
        self._arrays = starts, np.concatenate(slots), np.concatenate(seen_by)
        self._pointers = [array.ctypes.data for array in self._arrays]
        self._slots = int(self._arrays[1].max()) + 1

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Queries are [rows, heads, dim], and keys and values [slots, kv_heads, dim]."""
        rows, heads, dim = query.shape
        if key.shape[2] != dim:
            raise ValueError(f"keys of shape {list(key.shape)} do not fit the queries")
        plan = self.plan(rows, heads, key, scale)
        states = query.contiguous(), key.contiguous(), value.contiguous()
        if torch.is_grad_enabled():
            return _Attend.apply(self, plan, *states)
        return _forward(self.kernels, plan, *states)[0]

    def plan(self, rows: int, heads: int, key: Tensor, scale: float) -> _Plan:
        slots, kv_heads, dim = key.shape
        if slots < self._slots:
            raise ValueError(f"{slots} keys are too few for the queries' paths")
        return _Plan(*self._pointers, self._size, rows, kv_heads, heads // kv_heads, dim, scale)


def _forward(kernels: Kernels, plan: _Plan, query: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
    out, normalizers = torch.empty_like(query), torch.empty(query.shape[:2], dtype=torch.float32)
    kernels("attend", out, normalizers, query, *rest, plan)
    return out, normalizers


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lanes: Lanes, plan: _Plan, *states: Tensor) -> Tensor:
        out, normalizers = _forward(lanes.kernels, plan, *states)
        ctx.lanes, ctx.plan = lanes, plan
        ctx.save_for_backward(out, normalizers, *states)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kernels, saved = ctx.lanes.kernels, ctx.saved_tensors
        parts, (slots, heads, dim) = min(torch.get_num_threads(), _MOST_PARTS), saved[-1].shape
        queries = torch.empty_like(saved[0])
        sums = torch.zeros(2, parts, slots, heads, kernels("padded_dim", dim), dtype=torch.float32)
        kernels(
            "attend_back", queries, *sums, gradient.contiguous(), *saved, ctx.plan, parts, slots
        )
        return None, None, queries, *sums[..., :dim].sum(1).to(queries.dtype)
