"""Sampling from a hybrid: the KV trie, and the recurrent layers' states at some of its nodes."""

import numpy as np
from torch import Tensor

from ramet.core.timing import timed
from ramet.engines.local.runner import Stream, TrieRunner
from ramet.engines.local.state_cache import StateCache
from ramet.model.model import Model
from ramet.model.recurrent.states import NO_STATE, Carry
from ramet.model.trie import Ids, TokenTrie

HIDDEN = "the last layer's output"
"""It is kept with each state, so a request for a prompt that is known needs no pass."""


class HybridRunner(TrieRunner):
    """A stream goes on from the last state on its path, and computes the tokens after it.

    It holds one state as it runs. Those at the end of its prompt, where that forks from another,
    and at the end of its reply stay until their room is needed.
    """

    def __init__(self, model: Model, capacity: int, batch_tokens: int, states: int) -> None:
        super().__init__(model, capacity, batch_tokens)
        self.states = StateCache(capacity, states)
        self._worth_keeping: dict[Stream, Ids] = {}

    def admit(self, stream: Stream) -> bool:
        if len(self._worth_keeping) == self.states.capacity:
            return False
        known = len(self.cache.match(stream.tokens))
        if admitted := super().admit(stream):
            self._worth_keeping[stream] = stream.path[[known - 1, -1]]
        return admitted

    def release(self, stream: Stream) -> None:
        del self._worth_keeping[stream]
        self.states.keep(stream.path[-1:].tolist())
        super().release(stream)

    def clear(self) -> None:
        super().clear()
        self.states.clear()

    def _tips(self, streams: list[Stream]) -> tuple[Tensor, dict[Stream, int]]:
        for stream in streams:
            self._extend(stream)
        self.states.drop_stale(self.cache.computed)
        trie = TokenTrie.merge([stream.path for stream in streams])
        if len(nodes := self._next_nodes(trie)):
            self._compute(trie, nodes, len(streams))
        rows = self.states.row[[stream.path[-1] for stream in streams]]
        done = np.flatnonzero(rows != NO_STATE)
        unique, places = np.unique(rows[done], return_inverse=True)
        hidden = self.states.table.layers[HIDDEN]
        hidden = hidden.index_select(0, self.model.tensor(self.model.hardware.pad(unique)))
        return hidden, {streams[i]: row for i, row in zip(done, places.tolist(), strict=True)}

    def _next_nodes(self, trie: TokenTrie) -> Ids:
        has_state = self.states.row[trie.values] != NO_STATE
        left = [path[_length_to_last(has_state[path]) :] for path in trie.paths]
        nodes = np.unique(np.concatenate(left))
        # Tips that are ready go first; prompts fill the rest in order, ancestors first.
        ready = np.array([rest[0] for rest in left if len(rest) == 1], np.int64)
        return np.union1d(ready, nodes[: self.batch_tokens])

    def _compute(self, trie: TokenTrie, nodes: Ids, streams: int) -> None:
        slots, before = trie.values[nodes], self.states.row[trie.values]
        reached = before != NO_STATE
        reached[nodes] = True
        held = np.concatenate([path[reached[path]][-1:] for path in trie.paths])
        worth = np.concatenate(list(self._worth_keeping.values()))
        parents = trie.parents[nodes]
        origins = np.where(parents < 0, NO_STATE, before[parents])
        self.states.keep(worth.tolist())
        after = self.states.assign(slots, origins, trie.values[held], worth)

        carry = Carry(self.states.table, before, after)
        kind = "prompts" if len(nodes) > streams else "new tokens"
        with timed(f"sampling: layers, on {kind}"), self.model.activations.keeping(slots):
            hidden = self.model.extend(self.cache.token[slots], trie, nodes, self.cache, carry)
        kept, tensor = np.flatnonzero(after != NO_STATE), self.model.tensor
        self.states.table.write(HIDDEN, tensor(after[kept]), hidden[tensor(kept)])
        self.cache.computed[slots] = True
        self.tokens_computed += len(nodes)


def _length_to_last(flags: np.ndarray) -> int:
    return int(np.flatnonzero(flags).max(initial=-1)) + 1
