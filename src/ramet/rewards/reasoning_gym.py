"""The reward for reasoning-gym's tasks: each data set's own scorer."""

from collections.abc import Callable
from functools import cache

from ramet.core.errors import BrokenTask, require
from ramet.core.score import Score
from ramet.core.task import Task
from ramet.core.tree import Episode
from ramet.rewards.answers import answer_block, too_long, visible

_LONGEST_ANSWER = 20_000


class ReasoningGymReward:
    """Scores the `<answer>` block, or else the whole reply. Only full marks are success."""

    def __init__(self) -> None:
        require("reasoning_gym", "reasoning-gym")

    def __call__(self, task: Task, episode: Episode) -> Score:
        scorer, block = _scorer_of(task), answer_block(episode.reply)
        answer = visible(episode.reply) if block is None else block
        if refusal := too_long(answer, _LONGEST_ANSWER):
            return Score(0.0, False, reason=refusal)
        try:
            value = float(scorer(answer, task.data))
        except Exception as error:
            # Some scorers parse the answer, and raise on one that they cannot read.
            self.check(task)
            return Score(0.0, False, reason=f"the answer cannot be read ({type(error).__name__})")
        return Score(value, value >= 1)

    def check(self, task: Task) -> None:
        scorer = _scorer_of(task)
        try:
            scorer(task.data["answer"], task.data)
        except Exception as error:
            raise BrokenTask(f"its scorer raises on the gold answer: {error!r}") from error


def _scorer_of(task: Task) -> Callable[..., float]:
    try:
        return _scorer(task.data["metadata"]["source_dataset"])
    except (KeyError, TypeError, ValueError) as error:
        raise BrokenTask("metadata.source_dataset must name a reasoning-gym data set") from error


@cache
def _scorer(name: str) -> Callable[..., float]:
    return require("reasoning_gym", "reasoning-gym").get_score_answer_fn(name)
