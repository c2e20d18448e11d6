"""What the learner is given: tokens and numbers, with no text and no environments."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ramet.core.tree import Tree
from ramet.model.trie import Ids


@dataclass(frozen=True)
class Sample:
    """One sampling event: the last `len(logprobs)` of `ids` were drawn, and get loss once."""

    ids: Ids
    logprobs: list[float]
    advantage: float
    temperature: float = 1.0
    candidates: list[list[int]] | None = None


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    tokens: int
    """The denominator: every token that gets loss, those left out for a zero advantage too."""
    tokens_flat: int = 0
    """What a trainer with one row an episode would compute, before any padding."""


def make_batch(
    trees: Iterable[Tree], credit: Callable[[Tree], dict[int, float]], *, run_all: bool = False
) -> Batch:
    """A turn with no advantage is counted, but is run only for an entropy term (`run_all`)."""
    samples: list[Sample] = []
    spare: list[Sample] = []
    tokens = flat = 0
    for tree in trees:
        flat += _flat_tokens(tree)
        for index, advantage in credit(tree).items():
            turn = tree.turns[index]
            # A greedy token was not drawn from the policy, so it says nothing of its gradient.
            if turn.sampling.greedy or not turn.sampled_ids:
                continue
            tokens += len(turn.sampled_ids)
            if advantage or run_all or not spare:
                ids = np.array(tree.sequence(index), np.int64)
                sample = Sample(
                    ids, turn.logprobs, advantage, turn.sampling.temperature, turn.candidates
                )
                (samples if advantage or run_all else spare).append(sample)
    # With no signal at all, one turn still runs, so that every step measures `logprob_gap`.
    return Batch(samples or spare, tokens, flat)


def _flat_tokens(tree: Tree) -> int:
    total = 0
    for episode in tree.episodes():
        length = 0
        for turn in episode.turns:
            if turn.keep < length:
                total += length  # The history was rewritten, so a new row starts.
            length = turn.keep + len(turn.context_ids) + len(turn.sampled_ids)
        total += length
    return total
