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


def by_turn(
    tree: Tree,
    kind: Advantage = "standardized",
    *,
    discount: float = 1.0,
    mask_truncated: bool = False,
) -> dict[int, float]:
    """Each turn's discounted return, against those of the turns that saw the same observation.

    A turn whose observation came up only once is compared with the turns at its depth instead.
    """
    below: dict[int, list[float]] = {}
    depth: dict[int, int] = {}
    trained: set[int] = set()
    for leaf in tree.leaves():
        if score := tree.turns[leaf].score:
            path = tree.path(leaf)
            # What a reward function added belongs to the last turn.
            later = score.value - sum(tree.turns[index].reward for index in path)
            for index in reversed(path):
                later += tree.turns[index].reward
                below.setdefault(index, []).append(later)
                later *= discount
            depth |= {index: number for number, index in enumerate(path)}
            if not (mask_truncated and tree.turns[leaf].status == "truncated"):
                trained.update(path)

    at_depth: dict[int, list[int]] = {}
    alike: dict[tuple[str, ...], list[int]] = {}
    for index in sorted(below):
        # The marked state of an opening is what later observations repeat.
        inputs = tree.turns[index].inputs
        seen = [message for message in inputs if message.get("state")] or inputs
        at_depth.setdefault(depth[index], []).append(index)
        alike.setdefault(tuple(message["content"] for message in seen), []).append(index)
    advantages: dict[int, float] = {}
    for group in (*at_depth.values(), *(group for group in alike.values() if len(group) > 1)):
        returns = [statistics.fmean(below[index]) for index in group]
        advantages |= zip(group, group_advantages(returns, kind), strict=True)
    return {index: advantages[index] for index in sorted(trained)}
