"""SQL as text: finding the query in a reply, and reading its words. All in linear time."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from ramet.core.message import split_reasoning
from ramet.data.sql.database import MAX_QUERY_CHARS

_TOKEN = re.compile(
    r"""--[^\n]*|/\*.*?(?:\*/|\Z)"""
    r"""|'(?:[^']|'')*+'?|"(?:[^"]|"")*+"?|`[^`]*+`?|\[[^\]]*+\]?"""
    r"""|\d+\.\d+|\w+|[<>!=]=|<>|\S""",
    re.DOTALL,
)
_FENCE = re.compile(r"```(?:(?i:sqlite3?|sql)\b|[\w+-]{1,20}[ \t]*(?=\r?\n))?(.*?)(?:```|\Z)", re.S)
_FINAL = re.compile(r"final (?:sql )?(?:query|answer|sql)\**:\**", re.IGNORECASE)
_VERBS = "select|with|values|pragma|explain|insert|replace|update|delete|drop|create|alter|attach"
_STARTS = re.compile(rf"(?:\s|--[^\n]*+|/\*.*?\*/|\()*+(?:{_VERBS}|vacuum)\b", re.I | re.S)
_CTE = r"with\s++(?:recursive\s++)?\S{1,100}+\s*+(?:\([^()]{0,500}+\)\s*+)?as\s*+\("
_IN_PROSE = [
    re.compile(rf"^[ \t]*+(?:select\b|{_CTE})", re.IGNORECASE | re.MULTILINE),
    re.compile(rf"\bSELECT\b|\b(?=WITH)(?i:{_CTE})"),
    re.compile(r"(?<=[:`])[ \t]*+select\b", re.IGNORECASE),
]
_CONTINUES = re.compile(
    r"\s*+(?:[(),]|--|(?:select|from|where|group by|order by|having|limit|join|inner|left|right"
    r"|cross|on|and|or|union|intersect|except)\b)",
    re.IGNORECASE,
)


def tokens(query: str) -> Iterator[re.Match[str]]:
    """Words, numbers, strings and signs, without comments."""
    return (found for found in _TOKEN.finditer(query) if not found[0].startswith(("--", "/*")))


def unquoted(name: str) -> str:
    return name[1:-1].replace('""', '"') if name[:1] in '"`[' else name


def is_final(reply: str) -> bool:
    answer = split_reasoning(reply)[1]
    return "<answer>" in answer or bool(_FINAL.search(answer))


def find_query(reply: str) -> str | None:
    """The reply's last word on the matter, as one statement. Reasoning is never searched."""
    text = split_reasoning(reply)[1]
    marked = [_last_tag(text, "answer"), _FINAL.split(text)[-1], text]
    for region in dict.fromkeys(filter(None, marked)):
        blocks = [_last_tag(region, tag) for tag in ("sql", "query", "solution")]
        for block in [*reversed(_FENCE.findall(region)), *filter(None, blocks)]:
            if _STARTS.match(block[:MAX_QUERY_CHARS]):
                return _first_statement(block)
        if query := _from_prose(region):
            return query
    return None


def orders_rows(query: str) -> bool:
    """Whether the outermost query has ORDER BY. One in a subquery or a window orders nothing."""
    depth, previous = 0, ""
    for found in tokens(query):
        word = found[0].lower()
        depth += (word == "(") - (word == ")")
        if depth == 0 and (previous, word) == ("order", "by"):
            return True
        previous = word
    return False


def similarity(query: str, gold: str) -> float:
    """From 0 to 1: the F1 of the words, and pairs of neighbouring words, that both queries have."""
    ours, theirs = _grams(query), _grams(gold)
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _grams(query: str) -> Counter[object]:
    words = [w[1:-1] if w[0] in "'\"" else w.lower() for w in (t[0] for t in tokens(query))]
    return Counter([*words, *pairwise([*words, ";"])])


def _last_tag(text: str, tag: str) -> str:
    _, opened, rest = text.rpartition(f"<{tag}>")
    return rest.partition(f"</{tag}>")[0] if opened else ""


def _from_prose(text: str) -> str | None:
    text = text.strip()
    # A line that starts a query beats a mention in a sentence, unless that mention runs into it.
    starts = [found.start() for pattern in _IN_PROSE if (found := pattern.search(text))]
    if starts:
        start = starts[0]
        earliest = min(starts)
        if text[earliest - 1 : earliest] == "`" and "`" not in text[earliest:start]:
            start = earliest
        rest = text[start:]
        return _first_statement(
            rest.partition("`")[0] if text[:start].endswith("`") else rest, prose=True
        )
    return _first_statement(text) if _STARTS.match(text[:MAX_QUERY_CHARS]) and ";" in text else None


def _first_statement(text: str, *, prose: bool = False) -> str:
    """Up to the first semicolon. In prose, also up to a fence or a paragraph that is not SQL."""
    text = text.strip()[: MAX_QUERY_CHARS + 1]
    end = 0
    for found in tokens(text):
        paragraph = text.count("\n", end, found.start()) > 1 and text[end - 1] not in ",("
        ends_prose = text.startswith("```", found.start()) or (
            paragraph and not _CONTINUES.match(text, found.start())
        )
        if found[0] == ";" or (prose and ends_prose):
            return text[:end]
        end = found.end()
    return text
