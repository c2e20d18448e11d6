"""Where a task keeps the answer to a maths problem."""

from typing import Any

from ramet.core.errors import BrokenTask
from ramet.core.task import Task

_COLUMNS = ("answer", "ground_truth", "gold", "final_answer", "target", "solution")


def gold_column(task: Task) -> Any:
    """The first of the usual columns that is filled, or `None`."""
    values = (task.data.get(name) for name in _COLUMNS)
    return next((v for v in values if v is not None and v == v and str(v).strip()), None)


def gold_text(task: Task) -> str:
    gold = gold_column(task)
    if isinstance(gold, list) and len(gold) == 1:
        gold = gold[0]
    if gold is None:
        raise BrokenTask(
            "no gold in an 'answer' or 'solution' column; name yours with --columns answer=NAME"
        )
    if isinstance(gold, bool) or not isinstance(gold, str | int | float):
        raise BrokenTask(f"the gold answer must be text or a number, not {gold!r:.60}")
    return str(gold).strip()
