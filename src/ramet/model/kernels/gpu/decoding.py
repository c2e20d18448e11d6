"""Attention for one new token of each sequence, on keys and values where they lie in the cache.

No argument's shape or address depends on the sequences, so a CUDA graph can hold these launches.
Even the cache is reached through a table of addresses, so it may grow, or be given up and made
again, with no new graph. A block's keys are split among programs to fill the card, and the parts
are merged by their log-sum-exp.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.model.kernels.gpu.launch import launch, power_of_two
from ramet.model.kernels.gpu.tiles import (
    add_keys,
    constants,
    head_of,
    load_vectors,
    pointer,
    scores_of,
    store_vectors,
    tile_size,
)
from ramet.model.kernels.interface import AttentionShape

_MOST_SPLITS = 16
_PROGRAMS = 512
"""About as many as a large card runs at once."""


@dataclass(frozen=True)
class DecodePlan:
    """The `Plan` of a decoding step. All its tensors are int64, and are updated in place."""

    addresses: Tensor
    """[layers, 2]: where each layer's keys and values start."""
    new_slots: Tensor
    """[rows]: where each row's key and value go, or -1 if they are not to be stored."""
    positions: Tensor
    """[rows]"""
    entries: Tensor
    """[blocks, room, 3]: a key's slot, a bit for each row of the block that sees it, its depth."""
    lengths: Tensor
    """[blocks]: how many of a block's entries are in use. Blocks have equally many rows."""

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if sinks is not None or key.shape != value.shape:
            raise NotImplementedError("the kernel has no sinks, and one size for keys and values")
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        shape, (rows, heads, dim) = AttentionShape.of(query, key, window, softcap), query.shape
        cache, fixed, width = self.addresses[layer], constants(shape), shape.kv_heads * dim
        sizes = {"WIDTH": width, "TILE": power_of_two(width)}
        launch(_store, (rows,), key, value, cache, self.new_slots, **sizes)

        blocks, out = len(self.lengths), torch.empty_like(query)
        splits = min(max(_PROGRAMS // (blocks * shape.kv_heads), 1), _MOST_SPLITS)
        parts = query.new_empty((rows, heads, splits, dim), dtype=torch.float32)
        normalizers = parts.new_empty((rows, heads, splits))
        lanes = rows // blocks * shape.group
        launch(
            _attend_part,
            (blocks, shape.kv_heads, splits),
            *(parts, normalizers, query, cache),
            *(self.entries, self.entries.stride(0), self.lengths),
            *(self.positions if window else None, window or 0, float(scale), float(softcap or 0)),
            **fixed,
            LANES=lanes,
            LANES_TILE=max(power_of_two(lanes), 16),
            TILE=tile_size(shape, query.dtype),
            num_stages=3 if query.dtype.itemsize == 2 and lanes <= 64 else 2,
        )
        sizes = {"DIM": dim, "DIM_TILE": fixed["DIM_TILE"], "SPLITS": _MOST_SPLITS}
        launch(_merge, (rows * heads,), out, parts, normalizers, splits, **sizes, num_warps=2)
        return out


@triton.jit(do_not_specialize_on_alignment=["new_slots"])
def _store(
    key: tl.tensor,
    value: tl.tensor,
    cache: tl.tensor,
    new_slots: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0), tl.arange(0, TILE)
    slot = tl.load(new_slots + row)
    source, target, wanted = row * WIDTH + column, slot * WIDTH + column, column < WIDTH
    if slot >= 0:
        tl.store(pointer(cache, key) + target, tl.load(key + source, wanted), wanted)
        tl.store(pointer(cache + 1, key) + target, tl.load(value + source, wanted), wanted)


@triton.jit(
    do_not_specialize=["block_stride", "window"],
    do_not_specialize_on_alignment=["lengths", "positions"],
)
def _attend_part(
    parts: tl.tensor,
    normalizers: tl.tensor,
    query: tl.tensor,
    cache: tl.tensor,
    entries: tl.tensor,
    block_stride: tl.tensor,
    lengths: tl.tensor,
    positions: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    CAPPED: tl.constexpr,
    LANES: tl.constexpr,
    LANES_TILE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    block, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    within = tl.arange(0, LANES_TILE)
    lane, live = block * LANES + within, within < LANES
    head = head_of(lane, KV_HEADS, GROUP)
    q = load_vectors(query, head, live, DIM, DIM_TILE)
    key, value = pointer(cache, query), pointer(cache + 1, query)
    entries += block.to(tl.int64) * block_stride
    length = tl.load(lengths + block).to(tl.int32)
    top, total = tl.full([LANES_TILE], -1e30, tl.float32), tl.zeros([LANES_TILE], tl.float32)
    sums = tl.zeros([LANES_TILE, DIM_TILE], tl.float32)
    for first in range(split * TILE, length, splits * TILE):
        entry = first + tl.arange(0, TILE)
        real = entry < length
        index = tl.load(entries + 3 * entry, real, 0) * KV_HEADS + tl.program_id(1)
        bits = tl.load(entries + 3 * entry + 1, real, 0).to(tl.int32)
        seen = (bits[None, :] >> (within // GROUP)[:, None] & 1) != 0
        if positions is not None:
            reach = tl.load(entries + 3 * entry + 2, real, 0) + window
            seen &= tl.load(positions + lane // GROUP, live, 0)[:, None] < reach[None, :]
        scores = scores_of(q, load_vectors(key, index, real, DIM, DIM_TILE), scale, cap, CAPPED)
        v = load_vectors(value, index, real, DIM, DIM_TILE)
        top, total, sums = add_keys(top, total, sums, scores, seen, v)
    # A lane that saw no key keeps a `top` so low that this part counts for nothing.
    total = tl.where(total == 0, 1.0, total)
    store_vectors(parts, head * splits + split, sums / total[:, None], live, DIM, DIM_TILE)
    tl.store(normalizers + head * splits + split, top + tl.log(total), live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tl.tensor,
    parts: tl.tensor,
    normalizers: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    head, split, column = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, DIM_TILE)
    index, real = head * splits + split, split < splits
    normalizer = tl.load(normalizers + index, real, -float("inf"))
    weights = tl.exp(normalizer - tl.max(normalizer))
    merged = tl.sum(load_vectors(parts, index, real, DIM, DIM_TILE) * weights[:, None], 0)
    tl.store(out + head * DIM + column, merged / tl.sum(weights), column < DIM)
