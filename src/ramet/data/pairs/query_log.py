"""A user's own queries, and the same queries with other values."""

import random
import re
from pathlib import Path
from typing import Any

from sqlglot import exp

from ramet.core.errors import InputError
from ramet.data.pairs.filters import Filters
from ramet.data.pairs.profile import Profile
from ramet.data.sql.catalog import gold_query
from ramet.data.sql.syntax import tokens
from ramet.data.sql.usage import table_name
from ramet.data.tasks import read_tasks
from ramet.data.text import open_text

_TEXT_FILES = ("", ".sql", ".txt", ".log")
_SERVERS_ENTRY = re.compile(
    r"(?m)^\S.*?\b(?:LOG|ERROR|DETAIL|STATEMENT|HINT): +(?:.*?(?:statement|execute [^:]*): )?"
)
"""How PostgreSQL starts each entry of its log."""
_BEFORE_A_SUBQUERY = ("(", ")", "union", "all", "intersect", "except", "as")


def read_log(path: Path) -> list[str]:
    """The different statements in a file of SQL, or in a table's `query` column."""
    if not path.is_file():
        raise InputError(f"--sql.query-log {path}: there is no such file")
    if path.suffix.lower() in _TEXT_FILES:
        with open_text(path) as file:
            statements = _statements(_SERVERS_ENTRY.sub(";", file.read()))
    else:
        statements = [gold_query(task) or "" for task in read_tasks(path, need_prompt=False)]
    if not (found := [*dict.fromkeys(filter(None, (s.strip().rstrip(";") for s in statements)))]):
        raise InputError(f"--sql.query-log {path}: it has no SQL, and no 'query' column")
    return found


def _statements(text: str) -> list[str]:
    """A statement ends at a semicolon, or where a line starts another query."""
    found, start, end, previous, opening = [], 0, 0, ";", ""
    for token in tokens(text):
        word = token[0].lower()
        inner = _BEFORE_A_SUBQUERY if opening != "select" else set(_BEFORE_A_SUBQUERY) - {")"}
        is_next = word == "select" and "\n" in text[end : token.start()] and previous not in inner
        if previous == ";" or is_next:
            found.append(text[start:end])
            start, opening = token.start(), word
        end, previous = token.end(), word
    return [*found, text[start:end]]


def with_other_values(tree: Any, profile: Profile, rng: random.Random) -> str:
    """The query, with another of a column's values wherever it compares that column with one."""
    tree, dialect = tree.copy(), profile.database.sqlglot_dialect
    tables = {table.alias_or_name: table_name(table) for table in tree.find_all(exp.Table)}
    for test in list(tree.find_all(exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE)):
        column, value = test.this, test.expression
        if isinstance(column, exp.Column) and isinstance(value, exp.Literal):
            field = profile.field(tables.get(column.table, ""), column.name)
            if field and field.kind not in ("other", "date"):
                literal = Filters(profile, rng).literal(rng.choice(field.filled))
                value.replace(exp.maybe_parse(literal, dialect=dialect))
    return str(tree.sql(dialect=dialect, comments=False))
