"""The stored values that a question mentions, so that the model sees how they are spelt."""

import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from ramet.data.sql.database import connect
from ramet.data.sql.schema import quoted, read_columns, sql_name

_ROWS_SCANNED, _LONGEST_VALUE, _MOST_WORDS = 100_000, 60, 8
_VALUES_SHOWN, _COLUMNS_SHOWN = 4, 4
_FUNCTION_WORDS = frozenset(
    """all an and any are as at be but by can did do for had has have how id if in is it its many me
    more most much my no not of on one or per so than that the their them they this to up us was we
    were what when where which who with""".split()
)


class ValueIndex:
    """A database's short text values, by their words. It reads each table's first 100,000 rows."""

    def __init__(self, path: Path, tables: frozenset[str] = frozenset()) -> None:
        """With `tables`, which are in lower case, only those are read."""
        self._places: dict[tuple[str, ...], dict[str, list[str]]] = {}
        with closing(connect(path)) as connection:
            # A view repeats its tables' values, and may take any time to compute.
            views = connection.execute("SELECT name FROM sqlite_master WHERE type = 'view'")
            skipped = {name for (name,) in views}
            for table, columns in read_columns(connection).items():
                if table not in skipped and (not tables or table.lower() in tables):
                    for column, _, _ in columns:
                        self._read(connection, table, column)

    def mentioned(self, question: str) -> str:
        """A line for each value in `question`, with the columns that hold it. Longer ones win."""
        words, taken = _words(question[:10_000]), set[int]()
        found: dict[str, list[str]] = {}
        for length in range(_MOST_WORDS, 0, -1):
            for start in range(len(words) - length + 1):
                span = range(start, start + length)
                key = words[start : start + length]
                if key in self._places and not taken.issuperset(span):
                    taken.update(span)
                    found |= self._places[key]
        return "\n".join(
            f"{_literal(value)} is in {', '.join(columns[:_COLUMNS_SHOWN])}"
            for value, columns in list(found.items())[:_VALUES_SHOWN]
        )

    def _read(self, connection: sqlite3.Connection, table: str, column: str) -> None:
        query = (
            f"SELECT DISTINCT v FROM (SELECT {quoted(column)} COLLATE BINARY AS v"
            f" FROM {quoted(table)} LIMIT ?) WHERE typeof(v) = 'text' AND length(v) <= ?"
        )
        name = f"{sql_name(table)}.{sql_name(column)}"
        # A column that needs a missing extension cannot be queried by the model either.
        with suppress(sqlite3.Error):
            for (value,) in connection.execute(query, [_ROWS_SCANNED, _LONGEST_VALUE]):
                if _is_telling(value):
                    self._places.setdefault(_words(value), {}).setdefault(value, []).append(name)


def _is_telling(value: str) -> bool:
    """Numbers, single letters and words like `the` are in questions by chance."""
    word = value.strip().lower()
    has_letter = any(map(str.isalpha, word))
    return len(word) > 1 and has_letter and word not in _FUNCTION_WORDS and value.isprintable()


def _words(text: str) -> tuple[str, ...]:
    """Without case or a plural's s, so that `dogs` finds `Dog`."""
    words = re.findall(r"[^\W_]+", text.casefold())
    return tuple(word.removesuffix("s") if len(word) > 3 else word for word in words)


def _literal(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"
