"""A maths problem over several turns, with nothing but the model's own thinking in between."""

from collections.abc import Callable

from pydantic import validate_call

from ramet.core.env import Env, Step
from ramet.core.message import Message

GO_ON = "Go on. When you are sure, give your final answer as <answer>...</answer>."
AGAIN = "Check your work, then give your final answer again as <answer>...</answer>."


class AnswerEnv(Env):
    """It never says whether an answer is right. The reward scores the last reply."""

    @validate_call
    def __init__(
        self, has_answer: Callable[[str], bool], max_turns: int, *, end_on_answer: bool = True
    ) -> None:
        self.has_answer, self.turns_left, self.end_on_answer = has_answer, max_turns, end_on_answer

    def step(self, message: Message) -> Step:
        self.turns_left -= 1
        answered = self.has_answer(message["content"])
        if self.turns_left == 0 or (answered and self.end_on_answer):
            return Step(done=True)
        return Step(AGAIN if answered else GO_ON)
