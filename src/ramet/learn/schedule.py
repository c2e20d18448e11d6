"""How far training has come, and the learning rate that follows."""

import math
from collections import deque


class Schedule:
    """Training ends at `steps`, or before a step that might run past `seconds`."""

    def __init__(self, steps: int | None, seconds: float | None) -> None:
        self.steps, self.limit = steps or math.inf, seconds or math.inf
        self.step, self.seconds = 0, 0.0
        self._recent: deque[float] = deque(maxlen=10)

    def advance(self, seconds: float) -> None:
        self.step += 1
        self.seconds += seconds
        self._recent.append(seconds)

    @property
    def done(self) -> float:
        """The share that is done, by whichever limit is nearer."""
        return min(1.0, max(self.step / self.steps, self.seconds / self.limit))

    @property
    def over(self) -> bool:
        margin = 1.2 * max(self._recent, default=0)
        return self.step >= self.steps or self.seconds + margin > self.limit

    @property
    def seconds_left(self) -> float:
        by_steps = (self.steps - self.step) * sum(self._recent) / len(self._recent)
        return 0.0 if self.over else min(by_steps, self.limit - self.seconds)

    def learning_rate(self, peak: float, decay: float) -> float:
        return peak * min(1.0, (1 - self.done) / decay) if decay else peak
