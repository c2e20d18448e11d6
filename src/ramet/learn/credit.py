"""Credit: from a tree's rewards to an advantage for each turn."""

import statistics
from typing import Literal, TypeAlias

from ramet.core.tree import Tree

Advantage: TypeAlias = Literal["standardized", "centered", "leave-one-out"]


def group_advantages(rewards: list[float], kind: Advantage = "standardized") -> list[float]:
    """Each reward against its group. A group whose rewards differ only by rounding gets zeros."""
    if len(rewards) < 2 or max(rewards) - min(rewards) <= 1e-9 * max(map(abs, rewards)):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    if kind == "standardized":
        scale = 1 / (statistics.stdev(rewards) + 1e-4)
    else:
        scale = len(rewards) / (len(rewards) - 1) if kind == "leave-one-out" else 1.0
    return [(reward - mean) * scale for reward in rewards]


def grpo(
    tree: Tree, kind: Advantage = "standardized", *, mask_truncated: bool = False
) -> dict[int, float]:
    """The advantage of each turn that gets loss: the mean over the episodes that run through it.

    A failed episode has no score, so it is neither in the baseline nor trained on. A masked
    truncated episode stays in the baseline.
    """
    scored = {leaf: score for leaf in tree.leaves() if (score := tree.turns[leaf].score)}
    advantages = group_advantages([score.value for score in scored.values()], kind)
    below: dict[int, list[float]] = {}
    for leaf, advantage in zip(scored, advantages, strict=True):
        if not (mask_truncated and tree.turns[leaf].status == "truncated"):
            for index in tree.path(leaf):
                below.setdefault(index, []).append(advantage)
    return {index: statistics.fmean(values) for index, values in sorted(below.items())}
