"""Attention over a token trie: each token sees its ancestors, and nothing else.

Queries are taken in depth-first order and cut into blocks. A block gathers only the keys on its
own paths, so the cost follows what is visible rather than the square of the trie. The function is
registered with transformers, and runs inside the stock model classes.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface

from ramet.model.flex import FlexPlan
from ramet.model.kernels.attention import Lanes, block_size
from ramet.model.kernels.build import Kernels, kernels_for
from ramet.model.trie import Ids, TokenTrie

NAME = "ramet_tree"

_BLOCK_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_GATHER_COST = 6
"""Copying one key into a block takes about as long as this many queries take to read it."""
_CALL_COST = 2000
"""One more call of the kernel takes about as long as this many query-key pairs."""
_PLAIN_KEYS = 1024


class KeyStore(Protocol):
    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new rows, and return the layer's keys and values for every slot."""


@dataclass
class _Bucket:
    """Blocks padded to one shape, so that they run in one call."""

    rows: Tensor
    """[blocks, queries]: rows of the model's input."""
    keys: Tensor
    """[blocks, keys]: where each key is stored."""
    visible: Tensor
    """[blocks, queries, keys]"""
    query_depth: Tensor
    key_depth: Tensor
    biases: dict[tuple[int, int | None], Tensor] = field(default_factory=dict, kw_only=True)

    def bias(self, group: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """The additive mask, [blocks, 1, group * queries, keys]. All layers of a kind share it."""
        if (group, window) not in self.biases:
            visible = self.visible
            if window is not None:
                visible = visible & (self.key_depth[:, None] > self.query_depth[..., None] - window)
            bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
            self.biases[group, window] = bias.repeat(1, group, 1)[:, None]
        return self.biases[group, window]


class TreePlan:
    """Which keys each row of one forward pass reads. It is built once and used by every layer.

    `nodes` are the trie's nodes that the pass computes, ascending. Keys are written to `store` and
    read from it, and `trie.values` are its slots.
    """

    def __init__(
        self, trie: TokenTrie, nodes: Ids, device: torch.device, store: KeyStore, flex: bool = False
    ) -> None:
        self.store = store
        self.windows_seen: set[int] = set()
        self.layers_seen = 0
        self.slots = torch.from_numpy(trie.values[nodes]).to(device)
        self.flex = FlexPlan(trie, nodes, device) if flex else None
        self._trie, self._nodes, self._device = trie, nodes, device
        self._lanes: dict[tuple[int, int | None], Lanes] = {}

    def lanes(self, kernels: Kernels, group: int, window: int | None) -> Lanes:
        """Blocks for the compiled kernel, which takes a query in each lane of its vectors."""
        if (group, window) not in self._lanes:
            queries = np.repeat(self._nodes, group)
            size = block_size(kernels, len(queries))
            blocks = (
                self._seen(queries[i : i + size], window) for i in range(0, len(queries), size)
            )
            self._lanes[group, window] = Lanes(kernels, size, blocks)
        return self._lanes[group, window]

    def _seen(self, queries: Ids, window: int | None) -> tuple[Ids, Any]:
        trie, keys = self._trie, _keys_of(self._trie, queries[0], queries[-1])
        visible = self._visible(trie, queries, keys[:, None])
        if window is not None:
            visible &= trie.depth[keys, None] > trie.depth[queries] - window
        return trie.values[keys], visible

    @cached_property
    def blocks(self) -> tuple[list[_Bucket], Tensor]:
        """Blocks for torch's own operators, and the place of each row among them."""
        trie, nodes, device = self._trie, self._nodes, self._device
        location = trie.values
        size = min(_BLOCK_SIZES, key=lambda size: _cost(trie, nodes, size))
        size = min(size, len(nodes))
        # The last block repeats its last row to fill up.
        rows = np.minimum(np.arange(-(-len(nodes) // size) * size), len(nodes) - 1).reshape(
            -1, size
        )
        keys = [_keys_of(trie, block[0], block[-1]) for block in nodes[rows]]
        groups = _group_by_width([len(block) for block in keys], size)

        buckets = []
        for group in groups:
            padded = np.zeros((len(group), len(keys[group[0]])), np.int64)
            real = np.zeros(padded.shape, bool)
            for i, block in enumerate(group):
                padded[i, : len(keys[block])], real[i, : len(keys[block])] = keys[block], True
            queries = nodes[rows[group]]
            visible = self._visible(trie, queries[:, :, None], padded[:, None]) & real[:, None]
            arrays = rows[group], location[padded], visible, trie.depth[queries], trie.depth[padded]
            buckets.append(_Bucket(*(torch.from_numpy(a).to(device) for a in arrays)))

        place = np.argsort(np.concatenate(groups))[:, None] * size + np.arange(size)
        return buckets, torch.from_numpy(place.ravel()[: len(nodes)]).to(device)

    @staticmethod
    def _visible(trie: TokenTrie, query: Ids, key: Ids) -> Any:
        return (key <= query) & (query < trie.end[key])


def _keys_of(trie: TokenTrie, first: int, last: int) -> Ids:
    """The ancestors of a block's first query, then every node up to its last."""
    return np.concatenate([trie.ancestors(first), np.arange(first, last + 1)])


def _cost(trie: TokenTrie, nodes: Ids, size: int) -> int:
    starts = np.arange(0, len(nodes), size)
    first, last = nodes[starts], nodes[np.minimum(starts + size, len(nodes)) - 1]
    return int((trie.depth[first] + last - first + 1).sum()) * (_GATHER_COST + size)


def _group_by_width(widths: list[int], size: int) -> list[list[int]]:
    """Blocks, widest first, in groups whose padding costs less than another call would."""
    groups: list[list[int]] = []
    waste = 0
    for block in sorted(range(len(widths)), key=lambda block: -widths[block]):
        if groups:
            waste += (widths[groups[-1][0]] - widths[block]) * (_GATHER_COST + size)
        if not groups or waste > max(_CALL_COST, widths[block] * size * len(groups[-1]) // 8):
            groups.append([])
            waste = 0
        groups[-1].append(block)
    return groups


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_plan: TreePlan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """transformers' attention signature: [1, heads, rows, dim] in, [1, rows, heads, dim] out."""
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    out = attend(
        tree_plan, module.layer_idx, query, key, value, scale, sliding_window, softcap, s_aux
    )
    return out[None], None


def attend(
    plan: TreePlan,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """[rows, heads, dim] in and out."""
    key, value = plan.store.write(layer, plan.slots, key, value)
    plan.layers_seen += 1
    if window := window or None:
        plan.windows_seen.add(window)

    heads, kv_heads = query.shape[1], key.shape[1]
    group, usual = heads // kv_heads, softcap is None and sinks is None
    if plan.flex:
        assert sinks is None, "FlexAttention is not given attention sinks"
        return plan.flex.attend(query, key, value, scale, window, softcap)
    if usual and key.shape == value.shape and (kernels := kernels_for(query, key, value)):
        return plan.lanes(kernels, group, window).attend(query, key, value, scale)
    outputs, (buckets, unsort) = [], plan.blocks
    for bucket in buckets:
        blocks, size = bucket.rows.shape
        # The query heads of one KV head become extra rows, so its keys are never repeated.
        q = _gather(query, bucket.rows).reshape(blocks, kv_heads, group * size, -1)
        k, v = _gather(key, bucket.keys), _gather(value, bucket.keys)
        bias = bucket.bias(group, window, q.dtype)
        if usual and not _products_are_faster(k):
            out = F.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scale)
        else:
            out = _plain_attention(q, k, v, bias, scale, softcap, sinks)
        out = out.unflatten(2, (group, size)).permute(0, 3, 1, 2, 4)
        outputs.append(out.reshape(blocks * size, heads, -1))
    merged = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return merged.index_select(0, unsort)


def _gather(states: Tensor, index: Tensor) -> Tensor:
    """[n, heads, dim] at [blocks, width] gives [blocks, heads, width, dim]."""
    return states.index_select(0, index.view(-1)).unflatten(0, index.shape).transpose(1, 2)


def _products_are_faster(keys: Tensor) -> bool:
    """A CPU's fused kernel is at half speed in bfloat16, but only it never holds all the scores."""
    slow = keys.device.type == "cpu" and keys.dtype == torch.bfloat16
    return slow and keys.shape[2] <= _PLAIN_KEYS


def _plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Batched products. Unlike the fused kernel, they allow caps (Gemma 2) and sinks (gpt-oss)."""
    scores = q @ k.transpose(-1, -2)
    if softcap is None:
        scores = torch.add(bias, scores, alpha=scale)
    else:
        scores = torch.tanh(scores * (scale / softcap)) * softcap + bias
    if sinks is not None:
        blocks, kv_heads, rows, _ = scores.shape
        sinks = sinks.view(kv_heads, -1)
        column = sinks.repeat_interleave(rows // sinks.shape[1], 1).expand(blocks, -1, -1)
        scores = torch.cat([scores, column[..., None].to(scores.dtype)], -1)
    weights = scores.softmax(-1)
    return (weights if sinks is None else weights[..., :-1]) @ v


AttentionInterface.register(NAME, tree_attention)
