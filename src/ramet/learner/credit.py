"""Credit without a critic: each episode, or each turn, against those that it is compared with."""

import statistics
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from ramet.core.task import ENV
from ramet.learner.paths import Floats, Key, Path

Advantage: TypeAlias = Literal[
    "standardized", "centered", "leave-one-out", "asymmetric-clip", "none"
]
Scope: TypeAlias = Literal["group", "environment", "batch"]
T = TypeVar("T")


def normalized(rewards: Sequence[float], kind: Advantage = "standardized") -> list[float]:
    """Each reward against the rest. Rewards that differ only by rounding give zeros."""
    if kind == "none":
        return list(rewards)
    if len(rewards) < 2 or max(rewards) - min(rewards) <= 1e-9 * max(map(abs, rewards)):
        return [0.0] * len(rewards)
    centered = np.array(rewards) - statistics.fmean(rewards)
    if kind == "centered":
        return centered.tolist()
    if kind == "leave-one-out":
        return (centered * len(rewards) / (len(rewards) - 1)).tolist()
    standard = centered / (centered.std(ddof=1) + 1e-4)
    # RAGEN's bounds: a rare success may stand out further than a rare failure.
    return (standard.clip(-1, 3) if kind == "asymmetric-clip" else standard).tolist()


def normalized_totals(paths: Sequence[Path], kind: Advantage, scope: Scope) -> list[float]:
    totals: dict[int, float] = {}
    for pool in _pools((_pool(path, scope), n) for n, path in enumerate(paths)):
        totals |= zip(pool, normalized([paths[n].total for n in pool], kind), strict=True)
    return [totals[n] for n in range(len(paths))]


def by_episode(
    paths: Sequence[Path], kind: Advantage = "standardized", scope: Scope = "group"
) -> dict[Key, float]:
    """Every turn gets its episode's advantage, or the mean of those that run through it."""
    below: dict[Key, list[float]] = {}
    for path, advantage in zip(paths, normalized_totals(paths, kind, scope), strict=True):
        for key in path.keys if path.trained else ():
            below.setdefault(key, []).append(advantage)
    return {key: statistics.fmean(values) for key, values in sorted(below.items())}


def by_turn(
    paths: Sequence[Path],
    kind: Advantage = "standardized",
    scope: Scope = "group",
    discount: float = 1.0,
) -> dict[Key, float]:
    """Each turn's discounted return, against those of the turns that saw the same observation.

    A turn whose observation came up only once is compared with the turns at its depth instead.
    """
    returns: dict[Key, list[float]] = {}
    depths: dict[Key, Hashable] = {}
    views: dict[Key, Hashable] = {}
    for path in paths:
        later, pool = 0.0, _pool(path, scope)
        for depth, turn in reversed(list(enumerate(path.turns))):
            key, later = path.keys[depth], float(path.rewards[depth].sum()) + discount * later
            returns.setdefault(key, []).append(later)
            # The marked state of an opening is what later observations repeat.
            seen = [message for message in turn.inputs if message.get("state")] or turn.inputs
            depths[key], views[key] = (pool, depth), (pool, *(m["content"] for m in seen))

    at_depth = _pools((depths[key], key) for key in sorted(returns))
    alike = _pools((views[key], key) for key in sorted(returns))
    advantages: dict[Key, float] = {}
    for group in (*at_depth, *(group for group in alike if len(group) > 1)):
        means = [statistics.fmean(returns[key]) for key in group]
        advantages |= zip(group, normalized(means, kind), strict=True)
    trained = {key for path in paths if path.trained for key in path.keys}
    return {key: advantages[key] for key in sorted(trained)}


def by_subtree(
    paths: Sequence[Path], kind: Advantage = "standardized", scope: Scope = "group"
) -> dict[Key, float]:
    """TreeRL's: a step's value, the mean of its leaves, against its parent's and the root's.

    TreeRL also divides by the square root of the number of those leaves, to make up for repeating
    a step in every sequence that it is part of. Here a step gets its loss once.
    """
    below: dict[Key, list[float]] = {}
    for path, total in zip(paths, normalized_totals(paths, kind, scope), strict=True):
        for key in [(path.keys[0][0], -1), *path.keys]:
            below.setdefault(key, []).append(total)
    values = {key: statistics.fmean(totals) for key, totals in below.items()}
    advantages = {}
    for path in (path for path in paths if path.trained):
        root = path.keys[0][0], -1
        for parent, key in pairwise([root, *path.keys]):
            advantages[key] = 2 * values[key] - values[root] - values[parent]
    return dict(sorted(advantages.items()))


def whitened(advantages: Mapping[Key, Floats]) -> dict[Key, Floats]:
    """At mean 0 and deviation 1 over all the tokens."""
    every = np.concatenate([np.empty(0), *advantages.values()])
    if len(every) < 2 or np.ptp(every) <= 1e-9 * np.abs(every).max():
        return {key: np.zeros_like(own) for key, own in advantages.items()}
    mean, deviation = every.mean(), np.sqrt(every.var(ddof=1) + 1e-8)
    return {key: (own - mean) / deviation for key, own in advantages.items()}


def _pool(path: Path, scope: Scope) -> Hashable:
    if scope == "group":
        return path.keys[0][0]
    return str(path.tree.task.data.get(ENV)) if scope == "environment" else None


def _pools(labelled: Iterable[tuple[Hashable, T]]) -> list[list[T]]:
    pools: dict[Hashable, list[T]] = {}
    for label, item in labelled:
        pools.setdefault(label, []).append(item)
    return list(pools.values())
