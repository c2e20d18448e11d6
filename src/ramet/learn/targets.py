"""The sampled tokens of a micro-batch, lined up with the trie nodes that predict them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ramet.learn.batch import Sample
from ramet.model.trie import TokenTrie


@dataclass(frozen=True)
class Targets:
    """A few rows of logits, and the sampled tokens that are read from them."""

    nodes: Tensor
    temperatures: Tensor | None
    candidates: list[list[int] | None]

    rows: Tensor
    """For each token, its row. Samples that began alike read the same row."""
    tokens: Tensor
    old: Tensor
    advantages: Tensor
    places: Tensor
    """Each token's index among the micro-batch's sampled tokens, sample after sample."""

    def logprobs(self, logits: Tensor) -> Tensor:
        """Under the distribution that the sampler drew from."""
        if self.temperatures is not None:
            logits = logits / self.temperatures[:, None]
        if any(self.candidates):
            barred = torch.zeros_like(logits, dtype=torch.bool)
            for row, ids in enumerate(self.candidates):
                if ids:
                    barred[row] = True
                    barred[row, ids] = False
            logits = logits.masked_fill(barred, -torch.inf)
        return logits.log_softmax(-1)[self.rows, self.tokens]


def chunks(
    samples: list[Sample], trie: TokenTrie, size: int, device: torch.device
) -> Iterator[Targets]:
    """At most `size` rows at a time: a row is as wide as the vocabulary."""
    counts = [len(sample.logprobs) for sample in samples]
    nodes = np.concatenate([path[-n:] for path, n in zip(trie.paths, counts, strict=True)])
    tokens = np.concatenate([s.ids[-n:] for s, n in zip(samples, counts, strict=True)])
    old = np.concatenate([sample.logprobs for sample in samples], dtype=np.float32)
    advantages = np.repeat([sample.advantage for sample in samples], counts).astype(np.float32)
    temperatures = np.repeat([sample.temperature for sample in samples], counts).astype(np.float32)
    candidates = [ids for s in samples for ids in s.candidates or [None] * len(s.logprobs)]

    # Tokens share a row when they share a node and a temperature, and have no candidates.
    own = [i if ids else -1 for i, ids in enumerate(candidates)]
    keys = np.stack([nodes, temperatures.view(np.int32), own], axis=1)
    _, firsts, rows = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    rows = rows.ravel()

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device)

    start = 0
    for first in np.array_split(firsts, -(-len(firsts) // size)):
        places = np.flatnonzero((rows >= start) & (rows < start + len(first)))
        yield Targets(
            nodes=tensor(nodes[first]),
            temperatures=None if (temperatures[first] == 1).all() else tensor(temperatures[first]),
            candidates=[candidates[i] for i in first],
            rows=tensor(rows[places] - start),
            tokens=tensor(tokens[places]),
            old=tensor(old[places]),
            advantages=tensor(advantages[places]),
            places=tensor(places),
        )
        start += len(first)
