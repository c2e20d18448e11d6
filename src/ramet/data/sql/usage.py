"""The tables, columns and values that a query uses."""

from contextlib import suppress

from sqlglot import exp
from sqlglot.errors import SqlglotError

from ramet.data.sql.database import Database
from ramet.data.sql.normalize import resolved


def table_name(table: exp.Table) -> str:
    """With its schema before it, if the query gives one."""
    return ".".join(filter(None, (table.db, table.name)))


def columns_used(query: str, database: Database) -> dict[str, set[str]]:
    """By table. It is empty if the query cannot be parsed."""
    used: dict[str, set[str]] = {}
    with suppress(SqlglotError, RecursionError):
        tree, named = resolved(query, database), dict[str, str]()
        for table in tree.find_all(exp.Table):
            if (name := table_name(table)) in database.tables:
                used[name], named[table.alias_or_name] = set(), name
        for column in tree.find_all(exp.Column):
            if (name := named.get(column.table, "")) and not column.is_star:
                used[name] |= {column.name} & {own.name for own in database.tables[name].columns}
    return used
