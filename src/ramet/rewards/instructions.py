"""IFEval's 25 instruction types (Zhou et al. 2023).

Each is a function of the reply and the instruction's arguments. It returns how the reply falls
short, or nothing. Keywords are text, never patterns, and every search takes linear time.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, TypeAlias, TypeVar

from ramet.rewards.prose import count_capital_words, count_sentences
from ramet.rewards.workers import Workers

Relation: TypeAlias = Literal["less than", "at least"]
Rule = TypeVar("Rule", bound=Callable[..., str])

RULES: dict[str, Callable[..., str]] = {}
"""By instruction id. The names of a function's arguments are the keys of its `kwargs`."""

_LANGUAGE = Workers("ramet.rewards.language")
_LANGUAGE_CHARS = 10_000
_ANSWERS = ("My answer is yes.", "My answer is no.", "My answer is maybe.")
_POSTSCRIPTS = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}


def _rule(name: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES[name] = function
        return function

    return register


def _compared(count: int, relation: str, target: int, things: str) -> str:
    holds = {"less than": count < target, "at least": count >= target, "exactly": count == target}
    return "" if holds[relation] else f"{things}: {count}, where {relation} {target} were asked for"


@_rule("keywords:existence")
def _existence(text: str, keywords: list[str]) -> str:
    missing = [word for word in keywords if not re.search(re.escape(word), text, re.IGNORECASE)]
    return f"lacks {', '.join(map(repr, missing))}" if missing else ""


@_rule("keywords:frequency")
def _frequency(text: str, keyword: str, frequency: int, relation: Relation) -> str:
    count = len(re.findall(re.escape(keyword.strip()), text, re.IGNORECASE))
    return _compared(count, relation, frequency, f"uses of {keyword!r}")


@_rule("keywords:forbidden_words")
def _forbidden_words(text: str, forbidden_words: list[str]) -> str:
    used = [w for w in forbidden_words if re.search(rf"(?i)(?<!\w){re.escape(w)}(?!\w)", text)]
    return f"uses {', '.join(map(repr, used))}" if used else ""


@_rule("keywords:letter_frequency")
def _letter_frequency(text: str, letter: str, let_frequency: int, let_relation: Relation) -> str:
    count = text.lower().count((letter.strip() or letter).lower())
    return _compared(count, let_relation, let_frequency, f"uses of {letter!r}")


@_rule("language:response_language")
def _response_language(text: str, language: str) -> str:
    found = _detect(text[:_LANGUAGE_CHARS])
    wanted = language.lower().partition("-")[0]
    return "" if found in (wanted, None) else f"reads as language {found!r}, not {language!r}"


@lru_cache(maxsize=128)
def _detect(text: str) -> str | None:
    return _LANGUAGE.call("detect", text, seconds=60)


@_rule("length_constraints:number_sentences")
def _number_sentences(text: str, num_sentences: int, relation: Relation) -> str:
    return _compared(count_sentences(text), relation, num_sentences, "sentences")


@_rule("length_constraints:number_paragraphs")
def _number_paragraphs(text: str, num_paragraphs: int) -> str:
    if (parts := _divided(text, "***")) is None:
        return "has an empty paragraph between two *** dividers"
    return _compared(len(parts), "exactly", num_paragraphs, "paragraphs between ***")


@_rule("length_constraints:number_words")
def _number_words(text: str, num_words: int, relation: Relation) -> str:
    return _compared(len(re.findall(r"\w+", text)), relation, num_words, "words")


@_rule("length_constraints:nth_paragraph_first_word")
def _first_word(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> str:
    paragraphs = text.split("\n\n")
    count = sum(bool(paragraph.strip()) for paragraph in paragraphs)
    if problem := _compared(count, "exactly", num_paragraphs, "paragraphs"):
        return problem
    words = paragraphs[nth_paragraph - 1].split() if 1 <= nth_paragraph <= count else []
    first = re.split(r"""[.,?!'"]""", words[0].lstrip("'").lstrip('"'))[0] if words else ""
    if first.lower() == first_word.lower():
        return ""
    return f"paragraph {nth_paragraph} starts with {first[:40]!r}, not {first_word!r}"


@_rule("detectable_content:number_placeholders")
def _number_placeholders(text: str, num_placeholders: int) -> str:
    count = sum("[" in piece for line in text.split("\n") for piece in line.split("]")[:-1])
    return _compared(count, "at least", num_placeholders, "[placeholders]")


@_rule("detectable_content:postscript")
def _postscript(text: str, postscript_marker: str) -> str:
    marker = postscript_marker.strip()
    found = re.search(_POSTSCRIPTS.get(marker) or re.escape(marker.lower()), text.lower())
    return "" if found else f"has no {marker}"


@_rule("detectable_format:number_bullet_lists")
def _number_bullets(text: str, num_bullets: int) -> str:
    # A star alone on its line takes the next line as its text.
    stars = re.findall(r"^[^\S\n]*+\*[^*].*", text, re.MULTILINE)
    dashes = re.findall(r"^[^\S\n]*+-", text, re.MULTILINE)
    return _compared(len(stars) + len(dashes), "exactly", num_bullets, "bullets")


@_rule("detectable_format:constrained_response")
def _constrained_response(text: str) -> str:
    return "" if any(answer in text for answer in _ANSWERS) else f"has none of {_ANSWERS}"


@_rule("detectable_format:number_highlighted_sections")
def _number_highlights(text: str, num_highlights: int) -> str:
    spans = re.findall(r"\*([^\n*]*+)\*", text) + re.findall(r"\*\*([^\n*]*+)\*\*", text)
    return _compared(sum(bool(s.strip()) for s in spans), "at least", num_highlights, "highlights")


@_rule("detectable_format:multiple_sections")
def _multiple_sections(text: str, section_spliter: str, num_sections: int) -> str:
    word = section_spliter.strip()
    count = len(re.findall(rf"{re.escape(word)}\s?\d+", text))
    return _compared(count, "at least", num_sections, f"sections marked '{word} N'")


@_rule("detectable_format:json_format")
def _json_format(text: str) -> str:
    body = re.sub(r"\A```(?:json|Json|JSON)?", "", text.strip()).removesuffix("```")
    try:
        json.loads(body.strip())
    except (ValueError, RecursionError) as error:
        return f"is not JSON ({error})"
    return ""


@_rule("detectable_format:title")
def _title(text: str) -> str:
    for line in text.split("\n"):
        if line.partition("<<")[2].rpartition(">>")[0].lstrip("<").rstrip(">").strip():
            return ""
    return "has no <<title>>"


@_rule("combination:two_responses")
def _two_responses(text: str) -> str:
    if (parts := _divided(text, "******")) is None:
        return "has an empty response between two ****** dividers"
    if len(parts) == 2 and parts[0] == parts[1]:
        return "gives the same response twice"
    return _compared(len(parts), "exactly", 2, "responses between ******")


@_rule("combination:repeat_prompt")
def _repeat_prompt(text: str, prompt_to_repeat: str) -> str:
    repeated = text.strip().lower().startswith(prompt_to_repeat.strip().lower())
    return "" if repeated else "does not start with the request"


@_rule("startend:end_checker")
def _end_checker(text: str, end_phrase: str) -> str:
    ends = text.strip().strip('"').lower().endswith(end_phrase.strip().lower())
    return "" if ends else f"does not end with {end_phrase!r}"


@_rule("startend:quotation")
def _quotation(text: str) -> str:
    text = text.strip()
    return "" if len(text) > 1 and text[0] == text[-1] == '"' else "is not inside double quotes"


@_rule("change_case:capital_word_frequency")
def _capital_words(text: str, capital_frequency: int, capital_relation: Relation) -> str:
    count = count_capital_words(text)
    return _compared(count, capital_relation, capital_frequency, "words in capitals")


@_rule("change_case:english_capital")
def _english_capital(text: str) -> str:
    return _response_language(text, "en") if text.isupper() else "is not all in capitals"


@_rule("change_case:english_lowercase")
def _english_lowercase(text: str) -> str:
    return _response_language(text, "en") if text.islower() else "is not all in lower case"


@_rule("punctuation:no_comma")
def _no_comma(text: str) -> str:
    return f"commas: {text.count(',')}" if "," in text else ""


def _divided(text: str, divider: str) -> list[str] | None:
    """The parts between dividers. One may open or close the text, but two may not touch."""
    parts = [part.strip() for part in text.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else None
