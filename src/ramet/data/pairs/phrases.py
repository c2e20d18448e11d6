"""The phrases that questions of every kind are built from."""

from itertools import groupby
from typing import Any

from sqlglot import exp

from ramet.data.pairs.profile import Field
from ramet.data.pairs.reading import Reading, Unworded
from ramet.data.pairs.traits import Trait, Traits
from ramet.data.pairs.vocabulary import Vocabulary

_TOTALS: dict[type, tuple[str, ...]] = {
    exp.Avg: ("average", "average", "average", "mean"),
    exp.Sum: ("total", "total", "total", "sum of"),
    exp.Max: ("maximum", "maximum", "highest", "largest", "greatest"),
    exp.Min: ("minimum", "minimum", "lowest", "smallest"),
}
_COMMANDS = ("Show", "Show", "List", "List", "Find", "Find", "Return", "Give", "Give me", "Tell me")


class Phrases:
    """The base of a question's writer. Each call picks one of several wordings."""

    def __init__(self, reading: Reading, words: Vocabulary) -> None:
        self._query, self._words, self._traits = reading, words, Traits(words, reading)
        self._pick, self._chance = words.pick, words.chance
        self._totals = [item for item in reading.items if isinstance(item, exp.AggFunc)]
        plain = [item for item in reading.items if not isinstance(item, exp.AggFunc | exp.Star)]
        self._shown = list(map(reading.field, plain))

    def _members(self, *, many: bool = True) -> str:
        """The rows that a group holds."""
        table = self._query.counted
        is_plain = self._query.group and not self._query.conditions and len(self._query.names) == 2
        called = self._words.linked(table, self._query.group[0].table) if is_plain else table
        noun = self._words.noun(called, many=many)
        return self._traits.described(noun, self._traits.of(table), many=many)

    def _total_list(self, totals: list[Any]) -> str:
        """Several totals of one column name it once, as in `minimum and maximum age`."""
        names = [self._total(total) for total in totals]
        if all(type(t) in _TOTALS and t.this == totals[0].this for t in totals) and totals[1:]:
            kinds = [self._pick(*_TOTALS[type(total)][:3]) for total in totals]
            return f"{self._words.listed(kinds)} {self._words.phrase(self._argument(totals[0]))}"
        return self._words.listed(names)

    def _total(self, total: Any) -> str:
        words = self._words
        if counts_rows(total):
            return f"{self._pick('number', 'number', 'number', 'count')} of {self._members()}"
        field = self._argument(total)
        if isinstance(total, exp.Count):
            is_distinct = isinstance(total.this, exp.Distinct)
            different = f"{self._pick('different', 'distinct', 'unique')} " * is_distinct
            return f"number of {different}{words.phrase(field, many=True)}"
        if type(total) not in _TOTALS or isinstance(total.this, exp.Distinct):
            raise Unworded
        if field.kind != "number" and isinstance(total, exp.Min | exp.Max):
            return f"{'latest' if isinstance(total, exp.Max) else 'earliest'} {words.phrase(field)}"
        return f"{self._pick(*_TOTALS[type(total)])} {words.phrase(field)}"

    def _argument(self, total: Any) -> Field:
        inner = total.this
        is_distinct = isinstance(inner, exp.Distinct) and len(inner.expressions) == 1
        return self._query.field(inner.expressions[0] if is_distinct else inner)

    def _most(self, in_time: Field | None = None) -> str:
        if in_time:
            return self._pick("latest", "most recent") if self._query.descending else "earliest"
        return self._pick(
            *_TOTALS[exp.Max if self._query.descending else exp.Min][1:],
            "highest" if self._query.descending else "lowest",
        )

    def _order(self) -> str:
        query, words, pick = self._query, self._words, self._pick
        if query.order is None:
            return ""
        key = None if isinstance(query.order, exp.AggFunc) else query.field(query.order)
        if key and key.kind == "text" and key is self._shown[0] and self._chance(0.75):
            if query.descending:
                return f" in {pick('reverse', 'descending')} alphabetical order"
            return pick(
                " in alphabetical order", ", ordered alphabetically", " sorted alphabetically"
            )
        is_own = key and self._shown and key.table == self._shown[0].table
        name = (
            (words.phrase(key) if is_own else words.owned(key)) if key else self._total(query.order)
        )
        way = pick(
            *("descending", "descending", "decreasing")
            if query.descending
            else ("ascending", "ascending", "increasing")
        )
        by = (
            f"{pick(',', '')} {pick('ordered', 'sorted')} by {pick('', '', 'their ', 'the ')}{name}"
        )
        high, low = ((is_own and key and words.scale(key)) or ["", "", "highest", "lowest"])[2:]
        span = f"from {high} to {low}" if query.descending else f"from {low} to {high}"
        forms = [f" in {way} order of {name}"] * 3 + [
            f"{by} in {way} order",
            f"{by} {way}",
            f"{by} {span}",
        ]
        return pick(*forms, *[by, f" in order of {name}"] * (not query.descending))

    def _of(self, rows: str, different: str = "", *, many: bool) -> str:
        """The shown columns of these rows, and then those of any joined table."""
        runs = [list(own) for _, own in groupby(self._shown, lambda field: field.table)]
        link = self._pick("of", "of", "of", "for")
        if len(runs) > 1 and self._chance(0.4) and not self._query.role(runs[1][0].table):
            return (
                f"the {different}{self._columns(self._shown, many=many, owned=True)} {link} {rows}"
            )
        text = f"the {different}{self._columns(runs[0], many=many)} {link} {rows}"
        for own in runs[1:]:
            noun = self._traits.other_noun(own[0].table, many=many)
            whose = self._pick("their" if many else "its", "the corresponding", "the")
            text += self._pick(" and", ", and", " along with")
            text += f" the {self._columns(own, many=many)} of {whose} {noun}"
        return text

    def _columns(self, fields: list[Field], *, many: bool, owned: bool = False) -> str:
        name = self._words.owned if owned else self._words.phrase
        return self._words.listed([name(field, many=many) for field in fields])

    def _their(self, many: bool) -> str:
        owned = len({field.table for field in self._shown}) > 1
        columns = self._columns(self._shown, many=many, owned=owned)
        return (
            f"{self._pick(*_COMMANDS)} {self._pick('the', 'their' if many else 'its')} {columns}."
        )

    def _which(self, noun: str, traits: list[Trait], *, many: bool) -> str:
        predicate = self._traits.predicate(traits, many=many)
        return f"{self._pick('Which', 'Which', 'What')} {noun} {predicate}?"

    def _counted(self, things: str) -> str:
        if self._chance(0.35):
            return f"Count the {self._pick('number of ', 'number of ', '')}{things}."
        return self._asked(
            f"the {self._pick('number', 'number', 'total number', 'count')} of {things}", many=False
        )

    def _asked(self, what: str, *, many: bool = True) -> str:
        if self._chance(0.48):
            return f"What {'are' if many else 'is'} {what}?"
        return f"{self._pick(*_COMMANDS)} {what}."


def counts_rows(total: Any) -> bool:
    return isinstance(total, exp.Count) and isinstance(total.this, exp.Star | exp.Literal)
