"""Trees as padded arrays, for trainers that take one row an episode."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ramet.core.errors import InputError
from ramet.core.tree import Tree


@dataclass
class _Row:
    prompt: list[int]
    tree: int
    episode: int
    reward: float
    response: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def add(self, ids: list[int], logprobs: list[float] | None = None) -> None:
        self.response += ids
        self.mask += [int(logprobs is not None)] * len(ids)
        self.logprobs += logprobs or [0.0] * len(ids)


def padded_arrays(trees: Iterable[Tree], pad_id: int) -> dict[str, np.ndarray]:
    rows = [row for number, tree in enumerate(trees) for row in _rows(tree, number)]
    if not rows:
        raise InputError("there is no scored episode with tokens to export")
    prompts = _padded([row.prompt for row in rows], pad_id, left=True)
    responses = _padded([row.response for row in rows], pad_id)
    seen = [
        _padded([[1] * len(row.prompt) for row in rows], 0, left=True),
        _padded([[1] * len(row.response) for row in rows], 0),
    ]
    attention = np.concatenate(seen, axis=1)
    return {
        "prompts": prompts,
        "responses": responses,
        "input_ids": np.concatenate([prompts, responses], axis=1),
        "attention_mask": attention,
        "position_ids": np.maximum(attention.cumsum(axis=1) - 1, 0),
        "response_mask": _padded([row.mask for row in rows], 0),
        "logprobs": _padded([row.logprobs for row in rows], 0.0).astype(np.float32),
        "rewards": np.array([row.reward for row in rows], np.float32),
        "tree": np.array([row.tree for row in rows], np.int64),
        "episode": np.array([row.episode for row in rows], np.int64),
    }


def _rows(tree: Tree, number: int) -> Iterator[_Row]:
    """A turn whose history was cut or rewritten starts a new row, in the context that it had."""
    counted: set[int] = set()
    for episode, (leaf, calls) in enumerate(tree.calls().items()):
        if not (score := tree.turns[leaf].score):
            continue
        rows: list[_Row] = []
        for last, index in pairwise([-1, *calls]):
            turn = tree.turns[index]
            if (
                rows
                and turn.parent == last
                and turn.keep == len(rows[-1].prompt) + len(rows[-1].response)
            ):
                rows[-1].add(turn.context_ids)
            else:
                sequence = tree.sequence(index)
                prompt = sequence[: len(sequence) - len(turn.sampled_ids)]
                rows.append(_Row(prompt, number, episode, score.value))
            # A turn that several episodes share was sampled once, and so is marked once.
            rows[-1].add(turn.sampled_ids, None if index in counted else turn.logprobs)
            counted.add(index)
        yield from (row for row in rows if any(row.mask))


def _padded(rows: Sequence[Sequence[float]], fill: float, *, left: bool = False) -> np.ndarray:
    width = max(map(len, rows))
    array = np.full((len(rows), width), fill, np.int64 if isinstance(fill, int) else np.float64)
    for target, row in zip(array, rows, strict=True):
        target[slice(width - len(row), None) if left else slice(len(row))] = row
    return array
