"""Means and 95% intervals of scores, kept as running sums."""

import math
from collections import defaultdict
from typing import Any

from ramet.core.score import Score
from ramet.runs.stats import pooled, wilson


class Tally:
    def __init__(self) -> None:
        self.rows = self.judged = 0
        self._success, self._reward = _Sums(), _Sums()
        self._parts: defaultdict[str, _Sums] = defaultdict(_Sums)

    def add(self, score: Score | None) -> None:
        self.rows += 1
        if score:
            self.judged += 1
            self._success.add(bool(score.success))
            self._reward.add(score.value)
            for name, part in score.parts.items():
                self._parts[name].add(part)

    def summary(self) -> dict[str, Any]:
        count = self.judged
        parts = pooled({name: sums.total / count for name, sums in self._parts.items()})
        intervals = {
            # A pooled share is of instructions, not of rows.
            name: self._parts[name].interval(count)
            if name in self._parts
            else wilson(share, round(self._parts["instructions"].total))
            for name, share in parts.items()
        }
        return {
            "rows": self.rows,
            "failed": self.rows - count,
            "success": self._success.total / count if count else None,
            "success_interval": self._success.interval(count),
            "reward": self._reward.total / count if count else None,
            "reward_interval": self._reward.interval(count),
            "parts": parts,
            "part_intervals": intervals,
        }


class _Sums:
    def __init__(self) -> None:
        self.total = self.squares = 0.0
        self.binary = True

    def add(self, value: float) -> None:
        self.total += value
        self.squares += value * value
        self.binary &= value in (0, 1)

    def interval(self, count: int) -> tuple[float, float] | None:
        """Wilson's for a share, and the normal one for any other mean."""
        if count and self.binary:
            return wilson(self.total / count, count)
        if count < 2:
            return None
        mean = self.total / count
        half = 1.959964 * math.sqrt(max(0.0, self.squares / count - mean * mean) / (count - 1))
        return mean - half, mean + half
