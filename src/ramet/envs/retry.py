"""A maths problem that may be tried again, for half as much each time."""

import copy
from typing import Literal, Self

from pydantic import validate_call

from ramet.core.env import Env, Step
from ramet.core.message import Message
from ramet.core.score import Score
from ramet.core.task import Task
from ramet.core.tree import Episode
from ramet.rewards.gsm8k import Gsm8kReward
from ramet.rewards.math import MathReward


class MathRetry(Env):
    """Pays 1 for a right first answer, 1/2 for a right second one, and so on."""

    @validate_call
    def __init__(self, *, verifier: Literal["gsm8k", "math"] = "gsm8k") -> None:
        self.verifier = Gsm8kReward() if verifier == "gsm8k" else MathReward()

    def reset(self, task: Task, seed: int) -> None:
        self.verifier.check(task)
        self.task, self.worth = task, 1.0

    def step(self, message: Message) -> Step:
        score = self.verifier(self.task, Episode.of([message]))
        if score.success:
            return Step(
                reward=Score(self.worth, True, reason=score.reason), done=True, ending="right"
            )
        self.worth /= 2
        return Step("That is not right. Try again.", Score(0.0, False, reason=score.reason))

    def demonstration(self) -> str:
        if isinstance(self.verifier, Gsm8kReward):
            return self.verifier.demonstration(self.task)
        return self.task.data.get("solution") or self.verifier.gold_reply(self.task)

    def fork(self) -> Self:
        return copy.copy(self)
