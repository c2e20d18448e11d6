"""Tree attention over `Lanes`, with its gradient.

The backward pass has one kernel for each block of queries and one for each block of keys. Every
sum then has a fixed order, so there are no atomics, and results repeat bit for bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.model.kernels.gpu.launch import launch
from ramet.model.kernels.gpu.tiles import (
    add_keys,
    constants,
    head_of,
    load_vectors,
    matmul,
    scores_of,
    store_vectors,
)
from ramet.model.kernels.interface import AttentionShape
from ramet.model.lanes import Lanes


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, lanes: Lanes, scale: float, cap: float | None, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        if len(k) < lanes.slots_needed:
            raise ValueError(f"{len(k)} keys are too few for the queries' paths")
        shape = AttentionShape.of(q, k, lanes.window, cap)
        ctx.lanes, ctx.numbers = lanes, (len(q) * shape.group, float(scale), float(cap or 0))
        ctx.fixed = constants(shape) | {"TILE": lanes.size, "num_stages": 2}
        out, normalizers = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        ctx.save_for_backward(out, normalizers, q, k, v)
        arguments = out, normalizers, q, k, v, lanes.starts, lanes.slots, lanes.seen_by
        launch(_forward, (lanes.blocks, shape.kv_heads), *arguments, *ctx.numbers, **ctx.fixed)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (out, normalizers, q, k, v), lanes = ctx.saved_tensors, ctx.lanes
        kv_heads, keys = k.shape[1], lanes.by_key.shape[1]
        at_q, means = torch.empty_like(q), torch.empty_like(normalizers)
        shared = means, gradient.contiguous(), normalizers, q, k, v
        by_block = out, lanes.starts, lanes.slots, lanes.seen_by, *ctx.numbers
        launch(_query_gradient, (lanes.blocks, kv_heads), at_q, *shared, *by_block, **ctx.fixed)

        # A slot that no query sees is never written.
        at_k, at_v = map(torch.empty_like if keys == len(k) else torch.zeros_like, (k, v))
        depths = lanes.row_depths if lanes.window else None
        pieces, cut, partial = lanes.key_tiles
        tile = lanes.size, ctx.fixed["DIM_TILE"]
        parts = means.new_empty((max(partial, 1), kv_heads, 2, *tile))
        sums = at_k, at_v, parts, lanes.by_key, keys
        work = pieces, partial, depths, lanes.window or 0, *ctx.numbers
        launch(_key_gradient, (len(pieces), kv_heads), *sums, *shared, *work, **ctx.fixed)
        sizes = {name: ctx.fixed[name] for name in ("KV_HEADS", "DIM", "DIM_TILE", "TILE")}
        launch(_add_parts, (len(cut), kv_heads), *sums, cut, **sizes)
        return None, None, None, at_q, at_k, at_v


@triton.jit
def _listed_keys(
    slots: tl.tensor,
    seen_by: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    KV_HEADS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Where the next keys of a block's list lie, which of them exist, and which lanes see each."""
    entry = first + tl.arange(0, TILE)
    index = tl.load(slots + entry, entry < stop, 0).to(tl.int64) * KV_HEADS + tl.program_id(1)
    bits = tl.load(seen_by + entry, entry < stop, 0)
    seen = (bits[None, :] >> tl.arange(0, TILE).to(tl.int64)[:, None] & 1) != 0
    return index, entry < stop, seen


@triton.jit
def _score_gradient(
    scores: tl.tensor,
    weights: tl.tensor,
    at_weights: tl.tensor,
    means: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    CAPPED: tl.constexpr,
) -> tl.tensor:
    """The gradient at the dot products of queries and keys, from that at the softmax's weights."""
    gradient = weights * (at_weights - means) * scale
    if CAPPED:
        gradient *= 1 - (scores / cap) * (scores / cap)
    return gradient


@triton.jit(do_not_specialize=["lane_count"])
def _forward(
    out: tl.tensor,
    normalizers: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    seen_by: tl.tensor,
    lane_count: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    CAPPED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    lane = block * TILE + tl.arange(0, TILE)
    head, live = head_of(lane, KV_HEADS, GROUP), lane < lane_count
    q = load_vectors(query, head, live, DIM, DIM_TILE)
    top, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    sums, stop = tl.zeros([TILE, DIM_TILE], tl.float32), tl.load(starts + block + 1)
    for first in range(tl.load(starts + block), stop, TILE):
        index, real, seen = _listed_keys(slots, seen_by, first, stop, KV_HEADS, TILE)
        scores = scores_of(q, load_vectors(key, index, real, DIM, DIM_TILE), scale, cap, CAPPED)
        v = load_vectors(value, index, real, DIM, DIM_TILE)
        top, total, sums = add_keys(top, total, sums, scores, seen, v)
    total = tl.where(live, total, 1.0)
    store_vectors(out, head, sums / total[:, None], live, DIM, DIM_TILE)
    tl.store(normalizers + head, top + tl.log(total), live)


@triton.jit(do_not_specialize=["lane_count"])
def _query_gradient(
    at_query: tl.tensor,
    means: tl.tensor,
    gradient: tl.tensor,
    normalizers: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    seen_by: tl.tensor,
    lane_count: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    CAPPED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """It also leaves `means`: for each query, the weighted mean of the gradient at its weights."""
    block = tl.program_id(0)
    lane = block * TILE + tl.arange(0, TILE)
    head, live = head_of(lane, KV_HEADS, GROUP), lane < lane_count
    q = load_vectors(query, head, live, DIM, DIM_TILE)
    after = load_vectors(gradient, head, live, DIM, DIM_TILE)
    result = load_vectors(out, head, live, DIM, DIM_TILE).to(tl.float32)
    mean = tl.sum(after.to(tl.float32) * result, 1)
    tl.store(means + head, mean, live)
    normalizer = tl.load(normalizers + head, live, 0.0)[:, None]
    sums, stop = tl.zeros([TILE, DIM_TILE], tl.float32), tl.load(starts + block + 1)
    for first in range(tl.load(starts + block), stop, TILE):
        index, real, seen = _listed_keys(slots, seen_by, first, stop, KV_HEADS, TILE)
        k = load_vectors(key, index, real, DIM, DIM_TILE)
        v = load_vectors(value, index, real, DIM, DIM_TILE)
        scores = scores_of(q, k, scale, cap, CAPPED)
        weights = tl.exp(tl.where(seen, scores - normalizer, -float("inf")))
        at_weights = matmul(after, tl.trans(v))
        at_scores = _score_gradient(scores, weights, at_weights, mean[:, None], scale, cap, CAPPED)
        sums += matmul(at_scores.to(k.dtype), k)
    store_vectors(at_query, head, sums, live, DIM, DIM_TILE)


@triton.jit
def _part(
    parts: tl.tensor,
    piece: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM_TILE: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Where a piece's sums for the keys and for the values lie."""
    within = tl.arange(0, TILE)[:, None] * DIM_TILE + tl.arange(0, DIM_TILE)[None, :]
    parts += (piece * KV_HEADS + tl.program_id(1)).to(tl.int64) * 2 * TILE * DIM_TILE
    return parts + within, parts + TILE * DIM_TILE + within


@triton.jit(do_not_specialize=["key_count", "partial", "window", "lane_count"])
def _key_gradient(
    at_key: tl.tensor,
    at_value: tl.tensor,
    parts: tl.tensor,
    by_key: tl.tensor,
    key_count: tl.tensor,
    means: tl.tensor,
    gradient: tl.tensor,
    normalizers: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    pieces: tl.tensor,
    partial: tl.tensor,
    row_depths: tl.tensor,
    window: tl.tensor,
    lane_count: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    CAPPED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    piece = tl.program_id(0)
    number = tl.load(pieces + 3 * piece).to(tl.int32) * TILE + tl.arange(0, TILE)
    real = number < key_count
    index = tl.load(by_key + number, real, 0) * KV_HEADS + tl.program_id(1)
    low = tl.load(by_key + key_count + number, real, lane_count).to(tl.int32)
    high = tl.load(by_key + 2 * key_count + number, real, 0).to(tl.int32)
    reach = tl.load(by_key + 3 * key_count + number, real, 0) + window
    k = load_vectors(key, index, real, DIM, DIM_TILE)
    v = load_vectors(value, index, real, DIM, DIM_TILE)
    key_sums = tl.zeros([TILE, DIM_TILE], tl.float32)
    value_sums = tl.zeros([TILE, DIM_TILE], tl.float32)
    stop = tl.load(pieces + 3 * piece + 2).to(tl.int32)
    for first in range(tl.load(pieces + 3 * piece + 1).to(tl.int32), stop, TILE):
        lane = first + tl.arange(0, TILE)
        head, live = head_of(lane, KV_HEADS, GROUP), lane < lane_count
        seen = (low[:, None] <= lane[None, :]) & (lane[None, :] < high[:, None])
        if row_depths is not None:
            seen &= tl.load(row_depths + lane // GROUP, live, 0)[None, :] < reach[:, None]
        q = load_vectors(query, head, live, DIM, DIM_TILE)
        after = load_vectors(gradient, head, live, DIM, DIM_TILE)
        normalizer = tl.load(normalizers + head, live, 0.0)[None, :]
        mean = tl.load(means + head, live, 0.0)[None, :]
        scores = scores_of(k, q, scale, cap, CAPPED)
        weights = tl.exp(tl.where(seen, scores - normalizer, -float("inf")))
        value_sums += matmul(weights.to(q.dtype), after)
        at_weights = matmul(v, tl.trans(after))
        at_scores = _score_gradient(scores, weights, at_weights, mean, scale, cap, CAPPED)
        key_sums += matmul(at_scores.to(q.dtype), q)
    if piece < partial:
        key_part, value_part = _part(parts, piece, KV_HEADS, DIM_TILE, TILE)
        tl.store(key_part, key_sums)
        tl.store(value_part, value_sums)
    else:
        store_vectors(at_key, index, key_sums, real, DIM, DIM_TILE)
        store_vectors(at_value, index, value_sums, real, DIM, DIM_TILE)


@triton.jit(do_not_specialize=["key_count"])
def _add_parts(
    at_key: tl.tensor,
    at_value: tl.tensor,
    parts: tl.tensor,
    by_key: tl.tensor,
    key_count: tl.tensor,
    cut: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    cut += 3 * tl.program_id(0)
    number = tl.load(cut) * TILE + tl.arange(0, TILE)
    real = number < key_count
    index = tl.load(by_key + number, real, 0) * KV_HEADS + tl.program_id(1)
    key_sums = tl.zeros([TILE, DIM_TILE], tl.float32)
    value_sums = tl.zeros([TILE, DIM_TILE], tl.float32)
    for piece in range(tl.load(cut + 1).to(tl.int32), tl.load(cut + 2).to(tl.int32)):
        key_part, value_part = _part(parts, piece, KV_HEADS, DIM_TILE, TILE)
        key_sums += tl.load(key_part)
        value_sums += tl.load(value_part)
    store_vectors(at_key, index, key_sums, real, DIM, DIM_TILE)
    store_vectors(at_value, index, value_sums, real, DIM, DIM_TILE)
