"""Numbers as people write them, and the one that a reply gives as its answer."""

import re
from fractions import Fraction
from typing import NamedTuple

from ramet.core.answers import answer_block, last_boxed, visible

_WINDOW = 2000
"""An answer is looked for in this many characters: after its marker, or at the reply's end."""
_MAX_DIGITS = 100

_SEPARATOR = r"(?:,|\{,\}|,\\!|\\,|[\u00a0\u2009\u202f])"
_UNSIGNED = rf"(?:\d{{1,3}}(?:{_SEPARATOR}\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)}%])[-\u2212](?:\\?[$€£])?)?(?:"
    r"(?:(?P<whole>\d+) ?)?"
    rf"\\[dt]?frac\{{(?P<top>-?(?:{_UNSIGNED}))\}}\{{(?P<bottom>{_UNSIGNED})\}}"
    # Not the digit of a name or a unit, as in H2O or m^2.
    rf"|(?<![A-Za-z\d^_])(?<!\^\{{)(?P<plain>{_UNSIGNED})"
    rf"(?:/(?P<over>{_UNSIGNED})|[eE](?P<power>[-+]?\d{{1,2}})(?!\d))?)"
)
# `#### 1. Find the cost` is a Markdown heading.
_HASHES = re.compile(r"####(?=[\s*$€£\\(]{0,20}+[-\u2212]?\$?\.?\d)(?!\s*+\d++[.):] +\**[A-Za-z])")
# It starts with a set of plain letters, which `re` can scan for several times faster.
_PHRASE = re.compile(r"[Aa](?:(?<!\w.)(?i:nswer(?: is\b|\**:))|(?<![^\n].):)")
_SENTENCE_END = re.compile(r"\n|[.!?](?:\s|$)")
_BOLD = re.compile(r"\*\*([^*\n]{1,100})\*\*")
_HEDGE = re.compile(r"[\s,;$]*+(?:(?:or|and|to)\b(?: maybe| perhaps)?)?[\s$]*+", re.IGNORECASE)


class Answer(NamedTuple):
    value: Fraction | None
    marked: bool = False
    """It stood in `<answer>`, after `####` or in `\\boxed{}`."""


def numbers(text: str) -> list[Fraction]:
    return [value for value, _ in _found(text)]


def final_number(reply: str) -> Answer:
    block = answer_block(reply)
    answer = read_number(visible(reply) if block is None else block, whole=block is not None)
    return Answer(answer.value, answer.value is not None and (answer.marked or block is not None))


def read_number(text: str, *, whole: bool) -> Answer:
    """The last marked number, or else the one that the text ends on.

    With `whole`, all of `text` is offered as the answer, so a list of guesses gives none.
    """
    hashes = [(found.start(), found.end()) for found in _HASHES.finditer(text)][-1:]
    box = last_boxed(text)
    if hashes and (not box or hashes[0][0] > box[0]):
        line = text[hashes[0][1] :][:_WINDOW].strip().partition("\n")[0]
        return Answer(_stated(line, 0), True)
    if box:
        return Answer(_stated(box[1], 0), True)

    if len(text) > _WINDOW:
        if whole:
            return Answer(None)
        text = text[-_WINDOW:].lstrip("0123456789,.")
    if phrases := list(_PHRASE.finditer(text)):
        rest = text[phrases[-1].end() :].lstrip(" \n:*\\[")
        sentence = _SENTENCE_END.split(rest, maxsplit=1)[0]
        if sentence.isdecimal() and len(sentence) <= _MAX_DIGITS:
            return Answer(Fraction(int(sentence)))
        if numbers(sentence):
            return Answer(_stated(sentence, 0))
    if whole:
        return Answer(_stated(text, -1))
    line = next((line for line in reversed(text.splitlines()) if numbers(line)), "")
    stressed = numbers(" ; ".join(_BOLD.findall(line.rpartition("=")[2])).partition(":")[0])
    return Answer(next(reversed(stressed or numbers(line)), None))


def _stated(text: str, pick: int) -> Fraction | None:
    """The result of a sum, or else number `pick`. `4 or 5` states nothing."""
    result = text.rpartition("=")[2]
    if not (found := _found(result) or _found(text)):
        return None
    text, pair = found[0][1].string, found[:2] if pick == 0 else found[-2:]
    if len(pair) == 2 and pair[0][0] != pair[1][0]:
        between = text[pair[0][1].end() : pair[1][1].start()]
        if _HEDGE.fullmatch(between) or re.fullmatch(r"\s*([-+*/x^]|\\times|\\cdot)\s*", between):
            return None
    # A power is not its base.
    return None if text.startswith("^", found[pick][1].end()) else found[pick][0]


def _found(text: str) -> list[tuple[Fraction, re.Match[str]]]:
    matches = (match for match in _NUMBER.finditer(text) if len(match[0]) <= _MAX_DIGITS)
    return [(value, match) for match in matches if (value := _value(match)) is not None]


def _value(match: re.Match[str]) -> Fraction | None:
    top, bottom = match["top"] or match["plain"], match["bottom"] or match["over"]
    value = _decimal(top)
    if bottom:
        if not (divisor := _decimal(bottom)):
            return None
        value = value / divisor + int(match["whole"] or 0)
    if match["power"]:
        value *= Fraction(10) ** int(match["power"])
    return -value if match["minus"] else value


def _decimal(text: str) -> Fraction:
    return Fraction(int(text)) if text.isdigit() else Fraction(re.sub(r"[^-\d.]", "", text))
