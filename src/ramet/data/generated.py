"""Tasks that are made rather than read: word problems, and reasoning-gym's data sets."""

import random
from collections.abc import Iterator
from typing import Any

from ramet.core.errors import InputError, describe, require, suggest

REASONING_GYM = "reasoning-gym:"

_PROBLEMS = {
    "+": (
        "A library has {a} books and gets {b} more. How many books does it have now?",
        "On Monday {a} people came, and on Tuesday {b} came. How many came in total?",
        "What is the sum of {a} and {b}?",
    ),
    "-": (
        "A shop has {a} nails and sells {b} of them. How many nails are left?",
        "Ann has {a} coins and Bob has {b}. How many more coins does Ann have?",
        "What is {a} less {b}?",
    ),
    "*": (
        "There are {a} boxes with {b} pens in each. How many pens are there?",
        "A ticket costs {b} dollars. How much do {a} tickets cost?",
        "What is the product of {a} and {b}?",
    ),
}


def word_problems(count: int, seed: int) -> Iterator[dict[str, Any]]:
    """One step each, with numbers too large for a small model to work in its head."""
    rng = random.Random(seed)
    for _ in range(count):
        sign, a, b = rng.choice(list(_PROBLEMS)), rng.randint(1000, 9999), rng.randint(101, 999)
        question = rng.choice(_PROBLEMS[sign]).format(a=a, b=b)
        answer = {"+": a + b, "-": a - b, "*": a * b}[sign]
        yield {"question": question, "answer": answer, "operation": sign}


def reasoning_gym_rows(name: str, count: int, seed: int, options: dict[str, Any]) -> list[Any]:
    gym = require("reasoning_gym", "reasoning-gym")
    if name not in (known := gym.factory.DATASETS):
        raise InputError(f"reasoning-gym has no data set {name!r}.{suggest(name, known)}")
    try:
        # Its item i has seed + i, so near seeds would give nearly the same tasks.
        return list(gym.create_dataset(name, size=count, seed=seed * 10**7, **options))
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"--data-options for {name}: {describe(error)}") from error
