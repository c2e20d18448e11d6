"""The stored values that a question mentions, so that the model sees how they are spelt."""

import re
from collections.abc import Collection
from typing import TypeAlias

from ramet.data.sql.database import Database

Mentions: TypeAlias = dict[str, list[tuple[str, str]]]
"""Each value, with the tables and columns that hold it."""

_ROWS_SCANNED, _LONGEST_VALUE, _MOST_WORDS = 100_000, 60, 8
_VALUES_SHOWN, _COLUMNS_SHOWN = 4, 4
CHARACTERS_SEARCHED = 10_000
"""How much of a question is searched for values and names. The model is shown all of it."""
FUNCTION_WORDS = frozenset(
    """all an and any are as at be but by can did do for had has have how id if in is it its many me
    more most much my no not of on one or per so than that the their them they this to up us was we
    were what when where which who with""".split()
)


class ValueIndex:
    """A database's short text values, by their words. It reads each table's first 100,000 rows."""

    def __init__(self, database: Database, tables: Collection[str] | None = None) -> None:
        """With `tables`, only those are read."""
        self._database, self._places = database, dict[tuple[str, ...], Mentions]()
        for name, table in database.tables.items():
            # A view repeats its tables' values, and may take any time to compute.
            if table.is_view or (tables is not None and name not in tables):
                continue
            for column in table.columns:
                values = database.short_texts(table, column, _LONGEST_VALUE, _ROWS_SCANNED)
                place = name, column.name
                for value in filter(_is_telling, values):
                    self._places.setdefault(_words(value), {}).setdefault(value, []).append(place)

    def find(self, question: str) -> Mentions:
        """The values in `question`. Longer ones win."""
        words, taken = _words(question[:CHARACTERS_SEARCHED]), set[int]()
        found: Mentions = {}
        for length in range(_MOST_WORDS, 0, -1):
            for start in range(len(words) - length + 1):
                span = range(start, start + length)
                key = words[start : start + length]
                if key in self._places and not taken.issuperset(span):
                    taken.update(span)
                    found |= self._places[key]
        return found

    def describe(self, mentions: Mentions) -> str:
        """A line for each of the first few, with the columns that hold it."""
        database, lines = self._database, []
        for value, places in list(mentions.items())[:_VALUES_SHOWN]:
            columns = [database.dotted(database.tables[table], own) for table, own in places]
            lines.append(f"{database.literal(value)} is in {', '.join(columns[:_COLUMNS_SHOWN])}")
        return "\n".join(lines)


def _is_telling(value: str) -> bool:
    """Numbers, single letters and words like `the` are in questions by chance."""
    word = value.strip().lower()
    has_letter = any(map(str.isalpha, word))
    return len(word) > 1 and has_letter and word not in FUNCTION_WORDS and value.isprintable()


def _words(text: str) -> tuple[str, ...]:
    """Without case or a plural's s, so that `dogs` finds `Dog`."""
    words = re.findall(r"[^\W_]+", text.casefold())
    return tuple(word.removesuffix("s") if len(word) > 3 else word for word in words)
