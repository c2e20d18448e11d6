"""How far training has come, and the learning rate that follows."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

_LEARNT_NATS = 0.5
"""A demonstration with this loss is sampled, token for token, three times in five."""
_SHORTEST_EPOCH = 4
"""In steps. A handful of demonstrations needs more passes than a large set."""


@dataclass
class Progress:
    """What a checkpoint keeps of the schedule, the data's order and the KL controller."""

    step: int = 0
    seconds: float = 0.0
    tokens: int = 0
    tasks: int = 0
    """How many have been drawn, those that were skipped too."""
    kl: float = 0.0
    """KL's present weight."""
    recent: list[float] = field(default_factory=list)
    """The seconds of the last few steps."""
    success: dict[str, float] = field(default_factory=dict)
    """Under --prioritize-tasks, each task's latest share of successes, by id, oldest first."""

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
        return max(
            at.step / self.steps if self.steps else 1.0,
            at.tasks / self.tasks,
            at.tokens / self.tokens,
        )


@dataclass
class SftProgress(Progress):
    """What a checkpoint keeps of the supervised phase."""

    losses: list[float] = field(default_factory=list)
    """Each step's loss, in nats a demonstration."""
    last_step: int | None = None
    """Set once the cool-down has begun."""
    ended: bool = False


def sft_schedule(at: SftProgress, seconds: float) -> Schedule:
    """The rate is held until the phase's end is known, and falls to zero over its last third."""
    return Schedule(steps=at.last_step or math.inf, seconds=seconds, warmup=3, decay=1 / 3)


def sft_last_step(losses: list[float], steps_an_epoch: int) -> int | None:
    """The supervised phase's last step, if it is time to cool down: half as many steps again.

    That is when the demonstrations are learnt, when a whole epoch has not lowered the loss, or
    after 8 epochs. Each loss was measured before its own update, so no tasks are set aside.
    """
    step, epoch = len(losses), max(steps_an_epoch, _SHORTEST_EPOCH)
    recent = min(max(steps_an_epoch, 2), 50)
    learnt = step >= recent and fmean(losses[-recent:]) < _LEARNT_NATS
    stalled = step >= 2 * epoch and fmean(losses[-epoch:]) > 0.97 * fmean(
        losses[-2 * epoch : -epoch]
    )
    return step + math.ceil(step / 2) if learnt or stalled or step >= 8 * epoch else None
