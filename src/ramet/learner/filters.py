"""Which of a step's groups are trained on."""

import math
import statistics
from collections.abc import Sequence

from ramet.core.tree import Tree


def spread(tree: Tree) -> float:
    """The deviation of a group's rewards. Rewards that differ only by rounding have none."""
    rewards = [episode.score.value for episode in tree.episodes() if episode.score]
    deviation = statistics.pstdev(rewards) if rewards else 0.0
    return deviation if deviation > 1e-9 * max(map(abs, rewards), default=0) else 0.0


def top_share(spreads: Sequence[float], share: float) -> list[int]:
    """RAGEN's filter: that share of the groups, the widest first, and at least one."""
    return sorted(_widest_first(spreads)[: max(1, math.floor(share * len(spreads) + 1e-9))])


def top_p(spreads: Sequence[float], p: float) -> list[int]:
    """The fewest groups that hold `p` of the summed spread, and at least one."""
    kept, missing = [], p * sum(spreads)
    for index in _widest_first(spreads):
        kept.append(index)
        if (missing := missing - spreads[index]) <= 1e-12:
            break
    return sorted(kept)


def _widest_first(spreads: Sequence[float]) -> list[int]:
    return sorted(range(len(spreads)), key=lambda index: -spreads[index])
