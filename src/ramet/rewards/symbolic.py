"""The maths worker's side: math-verify, with its own signal-based time limits off."""

import logging
import re
from functools import lru_cache
from typing import Any

from math_verify import parse, verify

logging.disable()

_LONGEST_UNMARKED = 200
"""Parsing takes seconds on a long run of symbols, which is no answer unless it is marked as one."""
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_IN_A_SENTENCE = re.compile(r"\$|\\\(|\\\[|(?<![\\{a-zA-Z])[a-zA-Z]{2,} +(?:is|are)\b")


def compare(gold: str, answer: str, marked: bool) -> tuple[bool, str]:
    """Whether they are equal, and the text that was read as the answer."""
    if (word := _word(gold)) and len(word) > 1:
        # As algebra, `no` would equal `on`.
        said = answer if marked else re.split(r"\bis\b|:", answer)[-1]
        return _word(said) == word, said.strip()
    # A whole reply that is one formula is read as one, not searched for a number.
    words = re.search(r"(?<![\\{a-zA-Z])[a-zA-Z]{3,}", answer)
    formula = not (words or "\n" in answer) and len(answer) <= _LONGEST_UNMARKED
    bare = (marked or formula) and not _has_prose(answer)
    parsed = _parsed(answer) if bare else parse(answer, parsing_timeout=None)
    read = answer if bare else next((item for item in parsed if isinstance(item, str)), "")
    return verify(_parsed(gold), parsed, timeout_seconds=None), read


def _has_prose(answer: str) -> bool:
    outside = _TEXT.sub("", answer.strip("$").replace("\\$", ""))
    return bool(_IN_A_SENTENCE.search(outside))


def _word(text: str) -> str:
    """The plain words of an answer such as `\\text{Evelyn}`, or nothing if it is mathematics."""
    plain = _TEXT.sub(r"\1", text).strip(" .$*\n")
    is_words = re.fullmatch(r"[A-Za-z ]+", plain) and (_TEXT.search(text) or len(plain) > 3)
    return (
        " ".join(plain.lower().split()) if is_words or plain.lower() in ("yes", "no", "odd") else ""
    )


@lru_cache(maxsize=1024)
def _parsed(latex: str) -> Any:
    latex = re.sub(r"^\$+|(?<!\\)\$+$", "", latex.strip())
    return parse(f"\\boxed{{{latex}}}", parsing_timeout=None)


# The parser builds its tables on first use, which must not count against a reply's time.
compare("\\frac{1}{2} + x", "The answer is $0.5 + \\sqrt{y}$", False)
