"""The reward for reasoning-gym's tasks: each data set's own scorer, in a worker with a limit."""

import json

from ramet.core.answers import answer_block, too_long, visible
from ramet.core.errors import BrokenTask
from ramet.core.score import Score
from ramet.core.task import Task
from ramet.core.tree import Episode
from ramet.rewards.workers import OverLimit, Workers

_WORKERS = Workers("ramet.rewards.reasoning_gym_worker")
_LONGEST_ANSWER, _SECONDS = 20_000, 5


class ReasoningGymReward:
    """Scores the `<answer>` block, or else the whole reply. Only full marks are success."""

    def __call__(self, task: Task, episode: Episode) -> Score:
        block = answer_block(episode.reply)
        answer = visible(episode.reply) if block is None else block
        if refusal := too_long(answer, _LONGEST_ANSWER):
            return Score(0.0, False, reason=refusal)
        entry = json.loads(json.dumps(task.data, default=str))
        try:
            value, reason = _WORKERS.call("score", answer, entry, seconds=_SECONDS)
        except OverLimit:
            return Score(0.0, False, reason=f"timed out: scoring passed the limit of {_SECONDS} s")
        if value is None:
            raise BrokenTask(reason)
        return Score(value, value >= 1, reason=reason)
