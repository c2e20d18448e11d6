"""The reasoning-gym worker's side. Some of its scorers pass the answer to `eval`."""

import inspect
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import reasoning_gym

_EVALUATES = re.compile(r"(?<![\w.])eval\(|parse_expr\(|sympify\(")
_MATHS = re.compile(
    r"(?:[0-9\s+\-*/^(),\[\]]|\.(?!\s*[^\W\d])"
    r"|\b(?:[a-zA-Z]|pi|sqrt|exp|log|ln|Abs|a?(?:sin|cos|tan|sec|csc|cot)h?)\b)*+"
)


def score(answer: str, entry: dict[str, Any]) -> tuple[float | None, str]:
    """The value and a reason. No value means that the task is broken."""
    try:
        scorer, evaluates = _scorer(entry["metadata"]["source_dataset"])
    except (KeyError, TypeError, ValueError):
        return None, "metadata.source_dataset must name a reasoning-gym data set"
    # With no bracket nothing can be called. With one, there may be no names but those of maths.
    if evaluates and "(" in answer and not _MATHS.fullmatch(answer):
        return 0.0, "the answer is not plain mathematics, and this scorer would run it"
    try:
        return float(scorer(answer, entry)), ""
    except Exception as error:
        try:
            scorer(entry["answer"], entry)
        except Exception:
            return None, f"its scorer raises on the gold answer too: {error!r}"
        return 0.0, f"the answer cannot be read ({type(error).__name__})"


@cache
def _scorer(name: str) -> tuple[Callable[..., float], bool]:
    scorer = reasoning_gym.get_score_answer_fn(name)
    return scorer, bool(_EVALUATES.search(inspect.getsource(scorer)))
