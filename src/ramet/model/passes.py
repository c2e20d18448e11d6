"""A trie of any size in passes of a fixed size, with the gradient that one pass would give.

The trie is cut into runs of its depth-first order. All that a run needs from earlier ones is the
keys and values of its first node's ancestors, the *stems*. Those are computed once beforehand,
without a graph. The runs then go from last to first: each leaves a gradient on the stems that it
read, and takes up what later runs left on its own. So a shared prompt costs one extra forward pass
however many micro-batches read it, and a path may be longer than any of them.

A hybrid's run also needs the state at each stem that it branches from. Those go the same way.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ramet.core.timing import timed
from ramet.model.footprint import PASSES_A_TRIE, most_stems
from ramet.model.model import Model
from ramet.model.recurrent.gradients import StateReader, StemStates, handed_over
from ramet.model.recurrent.states import Carry
from ramet.model.trie import Ids, TokenTrie, common_prefix, split


@dataclass(frozen=True)
class Pass:
    start: int
    """The node that the first row of `hidden` belongs to."""
    hidden: Tensor
    backward: Callable[[Tensor], object]
    """Takes the gradient of `hidden`. It must be called before the next pass is asked for."""
    tokens_computed: int
    tokens_reused: int = 0


class Prefix:
    """The keys and values of the tokens that all of the last trie's sequences began with.

    They serve the next trie too, as long as the weights are the same.
    """

    def __init__(self) -> None:
        self.tokens: Ids = np.empty(0, np.int64)
        self.states: dict[int, tuple[Tensor, Tensor]] = {}

    def keep(self, tokens: Ids, states: dict[int, tuple[Tensor, Tensor]]) -> None:
        count, self.tokens = len(tokens), tokens
        self.states = {n: (k[:count].clone(), v[:count].clone()) for n, (k, v) in states.items()}


def split_into_tries(
    sequences: Mapping[int, Ids], budget: int, *, share: bool = True, size: int | None = None
) -> Iterator[tuple[list[int], TokenTrie]]:
    """Batches of the sequences, and their tries, whose stems stay small beside one pass."""
    names, longest = list(sequences), max(map(len, sequences.values()), default=0)
    size = max(size or budget * PASSES_A_TRIE, 2 * longest)
    for some in split(list(sequences.values()), size, share=share):
        batch = {names[n]: sequences[names[n]] for n in some}
        trie = TokenTrie.merge(list(batch.values()))
        # Where paths are about as long as a pass, most of their tokens are stems.
        stems, most = len(_stems_of(trie, _runs(0, len(trie), budget))), most_stems(budget, longest)
        if stems > most:
            yield from split_into_tries(batch, budget, size=len(trie) * most // stems)
        else:
            yield list(batch), trie


def passes(
    model: Model,
    trie: TokenTrie,
    budget: int,
    *,
    checkpointing: bool = False,
    reuse: bool = False,
    prefix: Prefix | None = None,
    first_read: int = 0,
) -> Iterator[Pass]:
    """Every node once, at most `budget` at a time. `trie.values` are token ids.

    With `reuse`, the matmuls that the sampler has kept are not formed again. A `prefix` is for
    passes with no graph. They then leave out the nodes before `first_read` that all paths share.
    """
    if not model.shares_prefixes:
        with _checkpointing(model, checkpointing or len(trie) > budget):
            hidden = model.plain(trie.values)
            yield Pass(0, hidden, hidden.backward, len(trie))
        return
    # A hybrid's states are not kept.
    first = min(trie.trunk, first_read) if prefix and not model.hybrid_layers else 0
    runs = _runs(first, len(trie), budget)
    nodes = _stems_of(trie, runs)
    kept = model.activations.rows_of(trie) if reuse else None
    known = common_prefix(prefix.tokens, trie.values[:first]) if prefix else 0
    stems = _Stems(model, trie, nodes, runs, budget, kept, prefix.states if prefix else {}, known)
    if prefix:
        prefix.keep(trie.values[:first], stems.states)
    for start, stop in reversed(runs):
        reader, own = _Reader(stems, trie.ancestors(start), start, stop), np.arange(start, stop)
        computed = len(own) + (len(nodes) - known if start == first else 0)
        with _checkpointing(model, checkpointing), model.activations.recalling(kept, own) as reused:
            with timed("learning: layers, forward"):
                hidden = reader.forward(trie, own)
            yield Pass(start, hidden, reader.backward, computed, reused)


def logits_of(model: Model, ids: Ids) -> Tensor:
    """For one short sequence, by the pass that the model is trained with."""
    with torch.no_grad():
        (hidden,) = (own.hidden for own in passes(model, TokenTrie.merge([ids]), len(ids)))
        return model.logits(hidden)


def _runs(first: int, stop: int, budget: int) -> list[tuple[int, int]]:
    count = -((first - stop) // budget)
    return list(pairwise(first + (stop - first) * i // max(count, 1) for i in range(count + 1)))


def _stems_of(trie: TokenTrie, runs: list[tuple[int, int]]) -> Ids:
    return np.unique(np.concatenate([trie.ancestors(start) for start, _ in runs]))


class _Stems:
    """For each layer, the keys and the values of `nodes`, and the gradient left on them.

    Those of the first `known` nodes are taken from `earlier`.
    """

    def __init__(
        self,
        model: Model,
        trie: TokenTrie,
        nodes: Ids,
        runs: list[tuple[int, int]],
        budget: int,
        kept: Ids | None,
        earlier: dict[int, tuple[Tensor, Tensor]],
        known: int,
    ) -> None:
        self.model, self.nodes = model, nodes
        self.states: dict[int, tuple[Tensor, Tensor]] = {}
        self.gradients: dict[int, list[Tensor]] = {}
        slots = np.arange(len(nodes))
        within = TokenTrie(slots, trie.depth[nodes], np.searchsorted(nodes, trie.end[nodes]), [])
        for layer, (keys, values) in earlier.items() if known else ():
            self.write(layer, model.tensor(slots[:known]), keys[:known], values[:known])
        own_runs = _runs(known, len(nodes), budget)
        on_the_way = nodes[handed_over(within, own_runs)]
        self.recurrent = StemStates(len(trie), handed_over(trie, runs), on_the_way)
        rows = self.recurrent.rows[nodes]
        with torch.no_grad(), timed("learning: shared prefixes, once more"):
            for start, stop in own_runs:
                carry = Carry(self.recurrent.table, rows, rows[start:stop])
                with model.activations.recalling(kept, own := nodes[start:stop]):
                    model.extend(trie.values[own], within, slots[start:stop], self, carry)

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self.states:
            keys, values = (s.new_zeros(len(self.nodes), *s.shape[1:]) for s in (key, value))
            self.states[layer] = keys, values
            self.gradients[layer] = [torch.zeros_like(s, dtype=torch.float) for s in (keys, values)]
        for held, new in zip(self.states[layer], (key, value), strict=True):
            held[slots] = new
        return self.states[layer]


class _Reader:
    """One run's key store: its ancestors' rows from the stems, then its own."""

    def __init__(self, stems: _Stems, ancestors: Ids, start: int, stop: int) -> None:
        self._slots = np.zeros(stop, np.int64)
        self._slots[np.r_[ancestors, start:stop]] = np.arange(len(ancestors) + stop - start)
        own = np.flatnonzero((stems.nodes >= start) & (stems.nodes < stop))
        self._stems, tensor = stems, stems.model.tensor
        self._read = tensor(np.searchsorted(stems.nodes, ancestors))
        self._own, self._own_rows = tensor(own), tensor(stems.nodes[own] - start)
        self._links: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}
        self._recurrent = StateReader(stems.recurrent)

    def forward(self, trie: TokenTrie, own: Ids) -> Tensor:
        model, held = self._stems.model, self._stems.recurrent
        carry = Carry(self._recurrent, held.rows, held.owed[own])
        self._hidden = model.extend(trie.values[own], trie.holding(self._slots), own, self, carry)
        return self._hidden.detach()

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._stems.states:
            return key, value
        joined = []
        held = self._stems.states[layer], self._stems.gradients[layer]
        for kind, (states, gradient, new) in enumerate(zip(*held, (key, value), strict=True)):
            link = states[self._read].requires_grad_(), new[self._own_rows], gradient
            # Activation checkpointing calls a layer twice, and uses the first call's graph.
            past = self._links.setdefault((layer, kind), link)[0]
            joined.append(torch.cat([past, new]))
        return joined[0], joined[1]

    def backward(self, gradient: Tensor) -> None:
        owed = [(own, left[self._own].to(own.dtype)) for _, own, left in self._links.values()]
        owed += self._recurrent.owed()
        pairs = [(self._hidden, gradient), *(pair for pair in owed if pair[0].requires_grad)]
        torch.autograd.backward([output for output, _ in pairs], [grad for _, grad in pairs])
        for past, _, left in self._links.values():
            assert past.grad is not None
            left.index_add_(0, self._read, past.grad.float())
        self._recurrent.hand_back()
        # The graph's small nodes lie between the freed activations, and would keep the allocator
        # from joining those for the next pass.
        self._links.clear()
        del self._hidden


@contextmanager
def _checkpointing(model: Model, wanted: bool) -> Iterator[None]:
    """Keep only each layer's input, and compute the rest again in the backward pass."""
    module = model.module
    if not (wanted and torch.is_grad_enabled() and module.supports_gradient_checkpointing):
        yield
        return
    module.activation_checkpointing_enable({"use_reentrant": False})
    # transformers checkpoints only layers in training mode. Setting the flag on those layers
    # alone, and not on what they contain, leaves dropout off.
    layers = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    for layer in layers:
        layer.training = True
    try:
        yield
    finally:
        for layer in layers:
            layer.training = False
        module.activation_checkpointing_disable()
        module.disable_input_require_grads()
