"""The reward for word problems whose answer is one number."""

import re
from fractions import Fraction
from functools import lru_cache

from ramet.core.answers import blocks, reasoning_is_closed, think_blocks, too_long, visible
from ramet.core.errors import BrokenTask, InputError
from ramet.core.score import Score
from ramet.core.task import Task
from ramet.core.tree import Episode
from ramet.rewards.gold import gold_text
from ramet.rewards.numbers import final_number, numbers, read_number
from ramet.rewards.weights import overridden, weigh

_PARTS = ("correct", "format", "answer_block", "think_block", "right_attempt", "contains_gold")
PRESETS = {
    "default": {"correct": 1.0, "format": 0.1},
    "torchrl": {
        "answer_block": 5.0,
        "think_block": 5.0,
        "right_attempt": 20.0,
        "contains_gold": 10.0,
        "correct": 60.0,
    },
}
_ATTEMPTS_READ, _ATTEMPT_CHARS = 32, 2000
_THOUSANDS_OR_NOT = re.compile(r"-?[1-9]\d{0,2}\.000")
_DECIMAL_COMMA = re.compile(
    r"-?(?:\d+,(?:\d{1,2}|\d{4,20})|(?:0|\d{4,20}),\d{3}"
    r"|\d{1,3}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,}))"
)
"""Forms that only a European sheet writes. `1,250` and `1.250` are read the English way."""


class Gsm8kReward:
    """A weighted sum of parts that are each 0 or 1. Give weights by name: `Gsm8kReward(format=0)`.

    - `correct`: the final number equals the gold. This alone is success.
    - `format`: that number stood in `<answer>`, after `####` or in `\\boxed{}`.
    - `answer_block`, `think_block`: there is exactly one such block.
    - `right_attempt`: some `<answer>` block is right.
    - `contains_gold`: some `<answer>` block has the gold among its numbers.

    Under the `torchrl` preset, as in TorchRL, only an `<answer>` block can be correct.
    """

    def __init__(self, preset: str = "default", **weights: float) -> None:
        if preset not in PRESETS:
            raise InputError(f"preset is {preset!r}; use {' or '.join(PRESETS)}")
        known = overridden(dict.fromkeys(_PARTS, 0.0) | PRESETS[preset], weights)
        self.weights = {name: known[name] for name in (*PRESETS[preset], *weights)}
        self.needs_tags = preset == "torchrl"

    def __call__(self, task: Task, episode: Episode) -> Score:
        gold, reply = _gold(gold_text(task)), episode.reply
        if refusal := too_long(reply):
            return Score(0.0, False, dict.fromkeys(["correct", *self.weights], 0.0), refusal)
        value, marked = final_number(reply)
        attempts = blocks(visible(reply), "answer") if "</answer>" in reply else []
        if self.needs_tags and not attempts:
            value = None
        found = {
            "correct": (right := value == gold),
            "format": marked and reasoning_is_closed(reply),
        }
        if self.weights.keys() - found.keys():
            last = [attempt[:_ATTEMPT_CHARS] for attempt in attempts[-_ATTEMPTS_READ:]]
            found |= {
                "answer_block": len(attempts) == 1,
                "think_block": think_blocks(reply) == 1 and reasoning_is_closed(reply),
                "right_attempt": any(read_number(a, whole=True).value == gold for a in last),
                "contains_gold": any(gold in numbers(attempt) for attempt in last),
            }
        parts = {name: float(found[name]) for name in self.weights}
        return Score(weigh(self.weights, parts), right, parts, self._reason(value, gold, right))

    def check(self, task: Task) -> None:
        """Raise `BrokenTask` unless the task has a number as its gold."""
        _gold(gold_text(task))

    def gold_reply(self, task: Task) -> str:
        return f"<answer>{_gold(gold_text(task))}</answer>"

    def demonstration(self, task: Task) -> str:
        """GSM8K's worked solution, without its calculator notes; or else the bare answer."""
        text = gold_text(task)
        if "####" not in text:
            return self.gold_reply(task)
        worked = re.sub(r"<<[^<>]*>>", "", text)
        if self.needs_tags:
            return f"<think>{worked.partition('####')[0].strip()}</think>{self.gold_reply(task)}"
        return worked

    def _reason(self, value: Fraction | None, gold: Fraction, right: bool) -> str:
        if value is None:
            where = "an <answer> block" if self.needs_tags else "the reply"
            return f"no single final number in {where}; the gold is {_shown(gold)}"
        return f"answered {_shown(value)}" + ("" if right else f", not {_shown(gold)}")


@lru_cache(maxsize=256)
def _gold(text: str) -> Fraction:
    """A reply's number is found by habit. A gold that could be misread is refused instead."""
    if (last := text.rpartition("#### ")[2]).isdecimal() and len(last) < 100:
        return Fraction(int(last))
    if _THOUSANDS_OR_NOT.fullmatch(text):
        raise BrokenTask(f"the gold {text} is ambiguous: write {text[:-4]} or {text[:-4]}000")
    if _DECIMAL_COMMA.fullmatch(text):
        return Fraction(text.replace(".", "").replace(",", "."))
    value, marked = final_number(text)
    several = not (marked or re.search(r"[^\W\d]{3}|=", text)) and len(numbers(text)) > 1
    if value is None or several or text.startswith("#DIV/0"):
        raise BrokenTask(f"the gold answer is not a number: {text[-60:]!r}; try --reward math")
    return value


def _shown(value: Fraction) -> str:
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"
