"""The pieces that the attention kernels share.

Queries are [rows, kv_heads, group, dim], and keys and values [slots, kv_heads, dim]. The second
axis of every grid is the KV head. `DIM_TILE` is `DIM`, padded to a power of two.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ramet.model.kernels.gpu.launch import power_of_two
from ramet.model.kernels.interface import AttentionShape


def tile_size(shape: AttentionShape, dtype: torch.dtype) -> int:
    """Queries or keys in a tile. These fit the 99 KB of shared memory that an RTX 4090 has."""
    row_bytes = power_of_two(shape.dim) * dtype.itemsize
    return 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16


def constants(shape: AttentionShape) -> dict[str, Any]:
    return {
        "KV_HEADS": shape.kv_heads,
        "GROUP": shape.group,
        "DIM": shape.dim,
        "DIM_TILE": max(power_of_two(shape.dim), 16),
        "CAPPED": shape.capped,
    }


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Plain tf32 would leave float32 with three digits."""
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def pointer(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    """To a tensor whose own address is stored at `address`."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def head_of(lane: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """A lane's index among the [rows * heads] of the queries."""
    return (lane // GROUP * KV_HEADS + tl.program_id(1)).to(tl.int64) * GROUP + lane % GROUP


@triton.jit
def load_vectors(
    states: tl.tensor, index: tl.tensor, real: tl.tensor, DIM: tl.constexpr, DIM_TILE: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, DIM_TILE)[None, :]
    return tl.load(states + index[:, None] * DIM + column, real[:, None] & (column < DIM), 0.0)


@triton.jit
def store_vectors(
    states: tl.tensor,
    index: tl.tensor,
    vectors: tl.tensor,
    real: tl.tensor,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
) -> None:
    column = tl.arange(0, DIM_TILE)[None, :]
    tl.store(states + index[:, None] * DIM + column, vectors, real[:, None] & (column < DIM))


@triton.jit
def scores_of(
    a: tl.tensor, b: tl.tensor, scale: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr
) -> tl.tensor:
    scores = matmul(a, tl.trans(b)) * scale
    if CAPPED:
        scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # cap * tanh(scores / cap)
    return scores


@triton.jit
def add_keys(
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    scores: tl.tensor,
    seen: tl.tensor,
    values: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """One step of an online softmax: the largest score, and the sums of weights and values."""
    scores = tl.where(seen, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
    sums = sums * fade[:, None] + matmul(weights.to(values.dtype), values)
    return new_top, total * fade + tl.sum(weights, 1), sums
