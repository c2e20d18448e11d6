"""Counting sentences and words as IFEval does with NLTK, by rules that need no downloaded model."""

import re
from itertools import pairwise

_ABBREVIATIONS = frozenset(
    """mr mrs ms dr prof st sr jr vs inc corp co ltd bros gen gov sen rep col lt maj adm ft ave
    jan feb aug sep sept oct nov dec calif fla u.s u.s.a u.k u.n d.c l.a n.y a.m p.m a.d ph.d
    m.b.a""".split()
)
"""As in NLTK, `e.g.` and `P.S.` are not among them, and so end a sentence."""
_OPENERS = frozenset(
    """the he it they this these there in but however i if many most so some when while yet under
    since even both according although among despite instead meanwhile moreover nevertheless
    nonetheless separately similarly thus indeed""".split()
)
"""Words that, capitalised, start a new sentence even after an abbreviation."""

_TOKEN = re.compile(r"\S+")
_ENDING = re.compile(r"[.?!](?=[)\";}\]*:@'({\[]|$)")
_CLOSERS = re.compile(r"[\"')\]}]*")
# `A. Overview` in an outline, but not `J. K. Rowling`.
_LIST_LETTER = re.compile(r"^[ \t]*+[A-Z]\.(?=[ \t]++[A-Z][a-zA-Z])", re.MULTILINE)
_NUMERIC = re.compile(r"-?[.,]?\d[\d,.-]*")
_BEFORE_WORD = re.compile(r"[)\";}\]*:@'({\[`]|--")

_PIECE = re.compile(
    r"(?:[^\s;@#$%&?!*()\[\]{}<>\"`«»“”\u2018\u2019„,:.-]|[,:](?=\d)|\.(?!\.)|-(?!-))+"
)
_CLITIC = re.compile(r"(?i)(?<=[^'])(n't|'(?:s|m|d|ll|re|ve))[.']*$|(?<=^can)(not)\.?$")


def count_sentences(text: str) -> int:
    words = _TOKEN.findall(_LIST_LETTER.sub("item.", text))
    count, open_, bare_end = 0, False, False
    for word, following in pairwise([*words, ""]):
        # A closing quote on its own still belongs to the sentence before it.
        open_, bare_end = not (bare_end and _CLOSERS.fullmatch(word)), False
        for mark in reversed(list(_ENDING.finditer(word[-200:]))):
            before, after = mark.string[: mark.start()], mark.string[mark.end() :]
            if mark[0] != "." or _ends_sentence(before, after or following):
                count += 1
                open_, bare_end = not _CLOSERS.fullmatch(after), not after
                break
    return count + open_


def _ends_sentence(before: str, following: str) -> bool:
    """Whether a full stop between these two pieces of text ends a sentence."""
    written = _BEFORE_WORD.split(before)[-1]
    word = written.lower()
    opener = (
        following[:1].isupper() and following.partition("'")[0].rstrip(",.").lower() in _OPENERS
    )
    if word.endswith(".") or word.rpartition("-")[2] in _ABBREVIATIONS:
        return opener
    if len(word) == 1 and word.isalpha():
        if written.islower() and following[:1].isupper():
            return True  # Only a capital is an initial.
        return opener or not (following[:1].isalpha() or following[:1] in ";:,")
    if _NUMERIC.fullmatch(word):
        return not (following[:1].islower() or following[:1] in ";:,")
    return True


def count_capital_words(text: str) -> int:
    """A hyphenated word is one. A contraction is two, so `I'm` has a word in capitals."""
    count = 0
    for piece in _PIECE.findall(text):
        clitic = _CLITIC.search(piece[-40:])
        cut = len(piece) - len(clitic[0]) if clitic else len(piece)
        count += piece[:cut].isupper() + piece[cut:].isupper()
    return count
