"""Countdown: reach a target with + - * / and each of the given numbers once."""

import itertools
import json
import random
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Annotated, Any, TypeAlias

from pydantic import Field, PositiveInt, validate_call

from ramet.core.errors import BrokenTask
from ramet.envs.games.game import Game, Outcome
from ramet.tools.arithmetic import evaluate

_Term: TypeAlias = tuple[Fraction, str]
_MOST_NUMBERS = 6
_TRIES = 50_000


class Countdown(Game):
    """Pays 1 for the target, and 0.1 for an expression that uses the right numbers but misses."""

    level_keys = ("nums", "target")
    turns = 1

    @validate_call
    def __init__(
        self,
        *,
        count: Annotated[int, Field(ge=2, le=_MOST_NUMBERS)] = 3,
        largest: PositiveInt = 20,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.count, self.largest = count, largest

    def generate(self, rng: random.Random) -> dict[str, Any]:
        while True:
            numbers = [rng.randint(1, self.largest) for _ in range(self.count)]
            term, *rest = _terms(rng.sample(numbers, self.count))
            for other in rest:
                term = rng.choice(list(_joined(term, other)))
            if term[0].denominator == 1 and 0 < term[0] <= 5 * self.largest:
                return {"nums": numbers, "target": int(term[0])}

    def start(self, level: dict[str, Any]) -> None:
        numbers, target = level["nums"], level["target"]
        try:
            numbers = json.loads(numbers) if isinstance(numbers, str) else numbers
            self.numbers, self.target = [int(str(n)) for n in numbers], int(str(target))
        except (ValueError, TypeError) as error:
            raise BrokenTask("'nums' must be a list of whole numbers, and 'target' one") from error
        if not 1 <= len(self.numbers) <= _MOST_NUMBERS or min(self.numbers) < 0:
            raise BrokenTask(f"'nums' must hold 1 to {_MOST_NUMBERS} numbers, none negative")

    def rules(self) -> str:
        return (
            "Your action is an expression that makes the target with + - * / and each number once."
        )

    def state(self) -> str:
        return f"Numbers: {', '.join(map(str, self.numbers))}. Target: {self.target}."

    def act(self, action: str) -> Outcome | None:
        expression = action.partition("=")[0].rstrip(". ")
        if not re.fullmatch(r"[0-9 +\-*/()]+", expression) or re.search(r"\*\*|//", expression):
            return None
        if sorted(map(int, re.findall(r"\d+", expression))) != sorted(self.numbers):
            return None
        try:
            right = evaluate(expression) == self.target
        except ValueError:
            return None
        return Outcome(1.0, "target", success=True) if right else Outcome(0.1, "missed")

    def scripted(self) -> str:
        tried = itertools.islice(_expressions(_terms(self.numbers)), _TRIES)
        missed = " + ".join(map(str, self.numbers))
        return next((text for value, text in tried if value == self.target), missed)


def _terms(numbers: list[int]) -> list[_Term]:
    return [(Fraction(number), str(number)) for number in numbers]


def _joined(first: _Term, second: _Term) -> Iterator[_Term]:
    yield first[0] + second[0], f"({first[1]} + {second[1]})"
    yield first[0] * second[0], f"({first[1]} * {second[1]})"
    for (a, left), (b, right) in ((first, second), (second, first)):
        yield a - b, f"({left} - {right})"
        if b:
            yield a / b, f"({left} / {right})"


def _expressions(terms: list[_Term]) -> Iterator[_Term]:
    if len(terms) == 1:
        yield terms[0]
    for i, j in itertools.combinations(range(len(terms)), 2):
        rest = [term for k, term in enumerate(terms) if k not in (i, j)]
        for term in _joined(terms[i], terms[j]):
            yield from _expressions([*rest, term])
