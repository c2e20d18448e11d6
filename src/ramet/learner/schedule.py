"""How far training has come, and the learning rate that follows."""

import math
from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Progress:
    """What a checkpoint keeps of the schedule, the data's order and the KL controller."""

    step: int = 0
    seconds: float = 0.0
    tokens: int = 0
    tasks: int = 0
    """How many have been drawn."""
    kl: float = 0.0
    """KL's present weight."""
    recent: list[float] = field(default_factory=list)
    """The seconds of the last few steps."""

    def advance(self, seconds: float, tokens: int, tasks: int) -> None:
        self.step += 1
        self.seconds += seconds
        self.tokens += tokens
        self.tasks += tasks
        self.recent = [*self.recent[-9:], seconds]


@dataclass(frozen=True)
class Schedule:
    """Training ends at `steps`, `tasks` or `tokens`, or before a step might pass `seconds`."""

    steps: float = math.inf
    tasks: float = math.inf
    tokens: float = math.inf
    seconds: float = math.inf
    warmup: int = 0
    decay: float = 0.0
    """The last share of training, over which the learning rate falls to zero."""
    shape: Literal["linear", "cosine"] = "linear"

    def done(self, at: Progress) -> float:
        """The share that is done, by whichever limit is nearest."""
        return min(1.0, max(self._counted(at), at.seconds / self.seconds))

    def ending(self, at: Progress) -> str | None:
        if self._counted(at) >= 1:
            return "finished"
        # Only the latest steps foretell the next: the first few are often far slower.
        next_step = 1.2 * max(at.recent[-3:], default=0)
        return "time limit" if at.seconds + next_step > self.seconds else None

    def seconds_left(self, at: Progress) -> float:
        if self.ending(at):
            return 0.0
        share = self._counted(at)
        steps = at.step * (1 - share) / share if share else math.inf
        return min(steps * sum(at.recent) / len(at.recent), self.seconds - at.seconds)

    def rate(self, at: Progress) -> float:
        """The next step's share of the peak learning rate."""
        left = min(1.0, (1 - self.done(at)) / self.decay) if self.decay else 1.0
        fall = (1 - math.cos(math.pi * left)) / 2 if self.shape == "cosine" else left
        return fall * min(1.0, (at.step + 1) / self.warmup) if self.warmup else fall

    def _counted(self, at: Progress) -> float:
        return max(at.step / self.steps, at.tasks / self.tasks, at.tokens / self.tokens)
