"""Schema linking: which tables and columns a question is about, by its words and values."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import pairwise

from ramet.data.sql.english import singular, words_of
from ramet.data.sql.schema import Schema
from ramet.data.sql.values import CHARACTERS_SEARCHED, FUNCTION_WORDS, Mentions

_TABLE, _COLUMN, _NOTE, _VALUE = 2.5, 1.0, 0.5, 1.5
"""What a word counts, by where it is found."""
_A_JOIN_AWAY, _JOINS = 0.7, 2
_LEAST_SHARE, _LEAST_SHARE_APART = 0.45, 0.7
"""Of the best table's score: for any table, and for one that joins none of the likeliest."""
_SHARED_SUFFICE = 0.6
_OF_ANY_QUESTION = """show list find give return display tell count number average total sum maximum
minimum largest smallest highest lowest greatest least fewest top different distinct each every
there those these does from also along both either only been being ascending descending
alphabetical sorted corresponding whose common such some above below between after before less"""
_SORTING = re.compile(r"(?i)\b(?:in(?: \w+){0,3} order|order(?:ed)? by|\w+(?:ical|ending) order)\b")
"""These say nothing of a table of orders."""


class Linker:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._weights: dict[str, dict[str, float]] = {}
        """By term, and then by table."""
        self._names = {name: _terms(name) for name in schema.tables}
        self._note_terms = {
            name: _terms(note) | _terms(name.rpartition(".")[2])
            for name, note in schema.notes.items()
        }
        for name, table in schema.tables.items():
            notes = [name, *(f"{name}.{column.name}" for column in table.columns)]
            for note in notes:
                self._add(name, _terms(schema.notes.get(note.lower(), "")), _NOTE)
            for column in table.columns:
                self._add(name, _terms(column.name), _COLUMN)
            # One word of a long name says less than a name of one word.
            self._add(name, self._names[name], _TABLE / math.sqrt(len(words_of(name)) or 1))
        self._neighbours = {name: set[str]() for name in schema.tables}
        for key in schema.keys:
            self._neighbours[key.table].add(key.parent)
            self._neighbours[key.parent].add(key.table)

    def tables(self, question: str, mentions: Mentions, shared: Collection[str] = ()) -> list[str]:
        """The likeliest first. A table scores for the question's words in it, or in one it joins.

        If the `shared` tables answer it about as well as any, only those near them are named.
        """
        matches = [self._holders(term) for term in sorted(_telling_terms(question))]
        for value, places in mentions.items():
            holders = {table: _VALUE for table, _ in places}
            matches.append({} if self._is_there_by_chance(value, len(holders)) else holders)
        scores = dict.fromkeys(self._schema.tables, 0.0)
        for weights in filter(None, matches):
            rarity = math.log(1 + len(scores) / len(weights))
            for table, weight in self._spread(weights).items():
                scores[table] += rarity * weight
        best = max(scores.values())
        # A small model mixes up tables that are alike, so a weak match far from these only harms.
        likeliest = [t for t, score in scores.items() if score >= _LEAST_SHARE_APART * best]
        suffice = shared and max(scores[table] for table in shared) >= _SHARED_SUFFICE * best
        near = self._spread(dict.fromkeys(shared if suffice else likeliest, 1.0))
        scores = {table: score for table, score in scores.items() if table in near}
        best = max(scores.values())
        ranked = sorted(scores, key=lambda table: -scores[table])
        return [table for table in ranked if scores[table] >= _LEAST_SHARE * best]

    def columns(self, table: str, question: str, mentions: Mentions) -> list[str]:
        """The table's keys, then the columns that the question names best, then the rest."""
        terms = _terms(question)
        held = {own for places in mentions.values() for name, own in places if name == table}
        keys = {own for k in self._schema.keys if k.table == table for own, _ in k.columns}
        keys |= {own for k in self._schema.keys if k.parent == table for _, own in k.columns}

        def need(column: str, is_key: bool) -> float:
            own, note = _terms(column), self._schema.notes.get(f"{table}.{column}".lower(), "")
            named = len(own & terms) / (len(own) or 1) + _NOTE * bool(_terms(note) & terms)
            return 3 * (is_key or column in keys) + (column in held) + named

        columns = self._schema.tables[table].columns
        return [c.name for c in sorted(columns, key=lambda c: -need(c.name, bool(c.key)))]

    def notes(self, question: str, names: Collection[str]) -> list[str]:
        """Those of `names` whose notes have the question's rarer words, the likeliest first."""
        asked = _telling_terms(question)
        found = {name: asked & self._note_terms[name.lower()] for name in names}
        holders = Counter(term for terms in found.values() for term in terms)
        # A long note has more words by chance.
        scores = {
            name: math.fsum(math.log(1 + len(found) / holders[term]) for term in terms)
            / math.sqrt(len(self._note_terms[name.lower()]))
            for name, terms in found.items()
            if terms
        }
        least = _LEAST_SHARE * max(scores.values(), default=0)
        return sorted((name for name in scores if scores[name] >= least), key=lambda n: -scores[n])

    def _is_there_by_chance(self, value: str, tables: int) -> bool:
        """Whether it is a word of any question, or one that more tables use as a name."""
        terms = _terms(value)
        is_a_name = len(terms) == 1 and len(self._weights.get(min(terms), ())) > tables
        return is_a_name or (bool(terms) and terms <= _IGNORED)

    def _add(self, table: str, terms: Iterable[str], weight: float) -> None:
        for term in terms:
            weights = self._weights.setdefault(term, {})
            weights[table] = max(weights.get(table, 0), weight)

    def _holders(self, term: str) -> dict[str, float]:
        """A name may run its words together, as `countrylanguage` does."""
        inside = {
            table: _COLUMN
            for table, own in self._names.items()
            if len(term) > 3 and any(word.startswith(term) or word.endswith(term) for word in own)
        }
        return inside | self._weights.get(term, {})

    def _spread(self, weights: dict[str, float]) -> dict[str, float]:
        for _ in range(_JOINS):
            wider = dict(weights)
            for table, weight in weights.items():
                for other in self._neighbours[table]:
                    wider[other] = max(wider.get(other, 0), _A_JOIN_AWAY * weight)
            weights = wider
        return weights


def _telling_terms(question: str) -> set[str]:
    return _terms(_SORTING.sub(" ", question[:CHARACTERS_SEARCHED])) - _IGNORED


def _terms(text: str) -> set[str]:
    """Its words' stems, and those of each pair run together."""
    words = [word for word in words_of(text) if word not in FUNCTION_WORDS]
    return set(map(_stem, [*words, *(first + second for first, second in pairwise(words))]))


def _stem(word: str) -> str:
    return re.sub(r"(?<=\w{4})(?:ing|ed|ion|e)$", "", singular(word))


_IGNORED = {_stem(word) for word in _OF_ANY_QUESTION.split()}
