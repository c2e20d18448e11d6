"""The reward for answers in LaTeX. math-verify compares them, in a worker with a hard limit."""

import re
from decimal import Decimal
from functools import lru_cache

from ramet.core.answers import answer_block, last_boxed, reasoning_is_closed, too_long, visible
from ramet.core.errors import BrokenTask, InputError
from ramet.core.score import Score
from ramet.core.task import Task
from ramet.core.tree import Episode
from ramet.rewards.gold import gold_text
from ramet.rewards.weights import overridden, weigh
from ramet.rewards.workers import OverLimit, Workers

_WORKERS = Workers("ramet.rewards.symbolic")
_ANSWER_CHARS = 1000
_HASHES = re.compile(r"####[ \t]*+(?!\d+[.):] |[A-Za-z]{2,})([^\n#]{1,200})\Z")
_LAYOUT = re.compile(r"\\(?:left|right|displaystyle)(?![a-zA-Z])|(?<!\\)\\[!,; ]|\\?\$")


class MathReward:
    """Pays `correct` for an answer equal to the gold, and `format` for one in a box or tags.

    An answer that takes more than `timeout` CPU seconds to compare is wrong, and has the part
    `timed_out`: otherwise a policy could learn to hang the checker.
    """

    def __init__(self, timeout: float = 3.0, **weights: float) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
            raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self.timeout = timeout
        self.weights = overridden({"correct": 1.0, "format": 0.0}, weights)

    def __call__(self, task: Task, episode: Episode) -> Score:
        gold, reply = _gold(task), episode.reply
        answer, marked = ("", False) if too_long(reply) else find_answer(reply)
        correct = timed_out = False
        if not answer:
            reason = too_long(reply) or "no final answer in the reply"
        else:
            try:
                correct, read = _compare(gold, answer, marked, self.timeout)
                reason = f"answered {read:.80}" if read else "no final answer in the reply"
                reason += f", not {gold:.80}" if read and not correct else ""
            except OverLimit:
                self._blame_gold(gold)
                timed_out = True
                reason = (
                    f"timed out: checking {answer[-80:]} passed the limit of {self.timeout:g} s"
                )
        found = {"correct": correct, "format": marked and reasoning_is_closed(reply)}
        parts = {name: float(value) for name, value in (found | {"timed_out": timed_out}).items()}
        return Score(weigh(self.weights, parts), correct, parts, reason)

    def check(self, task: Task) -> None:
        """Raise `BrokenTask` unless the task has a gold answer."""
        _gold(task)

    def gold_reply(self, task: Task) -> str:
        return f"\\boxed{{{_gold(task)}}}"

    def _blame_gold(self, gold: str) -> None:
        if not _can_be_compared(gold, self.timeout):
            raise BrokenTask(f"the gold answer {gold:.80} cannot be checked in {self.timeout:g} s")


def find_answer(reply: str) -> tuple[str, bool]:
    """The last marked answer and True; or else the end of the reply, as prose, and False."""
    block = answer_block(reply)
    text = visible(reply) if block is None else block
    if box := last_boxed(text):
        return box[1], bool(box[1])
    if hashes := _HASHES.search(text[-_ANSWER_CHARS:]):
        return hashes[1].strip(), True
    if block is not None:
        return (block, bool(block)) if len(block) <= _ANSWER_CHARS else ("", False)
    if "\\boxed{" in text:
        return "", False  # The reply was cut off in its box, and what came before is working.
    if len(text) > _ANSWER_CHARS:
        text = "".join(text[-_ANSWER_CHARS:].split(maxsplit=1)[1:])
    return text, False


def _gold(task: Task) -> str:
    text = gold_text(task)
    if re.fullmatch(r"-?\d+(\.\d+)?e[-+]\d{1,3}", text):
        return f"{Decimal(text):f}"  # How Python prints a float that is very large or small.
    answer, marked = find_answer(text)
    if marked:
        return answer
    if len(text) > _ANSWER_CHARS or "\\boxed" in text:
        raise BrokenTask("the gold is a worked solution with no answer in \\boxed{}")
    return text


@lru_cache(maxsize=4096)
def _compare(gold: str, answer: str, marked: bool, seconds: float) -> tuple[bool, str]:
    """Whether they are equal, and what was read as the answer."""
    if _LAYOUT.sub("", answer).split() == _LAYOUT.sub("", gold).split():
        return True, answer
    correct, read = _WORKERS.call("compare", gold, answer, marked, seconds=seconds)
    return correct, read


@lru_cache(maxsize=256)
def _can_be_compared(gold: str, seconds: float) -> bool:
    try:
        _WORKERS.call("compare", gold, "1", True, seconds=seconds)
    except OverLimit:
        return False
    return True
