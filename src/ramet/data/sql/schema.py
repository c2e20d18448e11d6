"""A database's schema, as the model is shown it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Literal

from ramet.core.errors import InputError, suggest
from ramet.data.sql.database import Database
from ramet.data.sql.tables import Column, ForeignKey, Table

_SCANNED_FOR_SAMPLES = 1000


@dataclass(frozen=True)
class SchemaView:
    style: Literal["create", "compact"] = "create"
    tables: Sequence[str] = ()
    """Only these are shown. The model can still query the others."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """By `table`, by `table.column`, or under `*` for the whole database."""
    sample_values: int = 0
    descriptions: bool = True
    """Add the database's comments, or BIRD's column descriptions where they lie beside it."""
    foreign_keys: bool = True
    """List them under a compact schema, as the conditions that join its tables."""

    def check_names(self, database: Database) -> None:
        """Refuse a name in `tables` or `notes` that the database lacks."""
        tables = {name.lower() for name in database.tables}
        dotted = {f"{t.name}.{c.name}".lower() for t in database.tables.values() for c in t.columns}
        options = ("tables", self.tables, tables), ("notes", self.notes, {"*"} | tables | dotted)
        for option, names, known in options:
            for name in names:
                if name.lower() not in known:
                    hint = suggest(name.lower(), known)
                    raise InputError(f"--sql.{option}: {database} has no {name!r}.{hint}")


class Schema:
    """One database under a view."""

    def __init__(self, database: Database, view: SchemaView = SchemaView()) -> None:
        self.database, self._view = database, view
        wanted = {name.lower() for name in view.tables}
        self.tables = {
            name: table
            for name, table in database.tables.items()
            if not wanted or name.lower() in wanted
        }
        if not self.tables and wanted:
            raise InputError(f"--sql.tables: {database} has none of {', '.join(view.tables)}")
        if not self.tables:
            raise InputError(f"{database} has no table that can be read")
        self.keys = [k for k in database.foreign_keys if {k.table, k.parent} <= self.tables.keys()]
        self.notes = database.remarks() if view.descriptions else {}
        self.notes |= {name.lower(): " ".join(note.split()) for name, note in view.notes.items()}
        self._samples: dict[tuple[str, str], str] = {}

    @cached_property
    def whole(self) -> str:
        tables = list(map(self.table_text, self.tables.values()))
        return "\n".join([*tables, *self.key_lines(self.keys), *self.general_note])

    def without_comments(self) -> "Schema":
        """The database's own are left out. The view's notes stay."""
        return Schema(self.database, replace(self._view, descriptions=False))

    @property
    def general_note(self) -> list[str]:
        return [f"-- {self.notes['*']}"] if "*" in self.notes else []

    def key_lines(self, keys: Sequence[ForeignKey]) -> list[str]:
        listed = self._view.style == "compact" and self._view.foreign_keys
        return [key.condition for key in keys if listed]

    def table_text(self, table: Table, only: Collection[str] | None = None) -> str:
        """With `only`, the other columns are left out."""
        columns = [column for column in table.columns if only is None or column.name in only]
        fields = [self._field(table, column) for column in columns]
        comments = [self._comment(table, column) for column in columns]
        start, end = ("CREATE TABLE {} (", ");") if self._view.style == "create" else ("{}(", ")")
        body = ", ".join(fields)
        if any(comments):
            commas = [","] * (len(fields) - 1) + [""]
            lines = zip(fields, commas, comments, strict=True)
            body = "".join(f"\n  {f}{comma}{note and ' -- '}{note}" for f, comma, note in lines)
            body += "\n"
        note = self.notes.get(table.name.lower())
        return ("" if note is None else f"-- {note}\n") + start.format(table.sql) + body + end

    def _field(self, table: Table, column: Column) -> str:
        words = [self.database.sql_name(column.name)]
        if self._view.style == "create":
            is_the_key = column.key and sum(bool(own.key) for own in table.columns) == 1
            words += [column.type, "PRIMARY KEY" if is_the_key else "", self._target(table, column)]
        return " ".join(filter(None, words))

    def _target(self, table: Table, column: Column) -> str:
        database = self.database
        for reference in table.references:
            for own, target in reference.columns:
                if own.lower() == column.name.lower():
                    parent = database.tables.get(reference.parent)
                    name = parent.sql if parent else database.sql_name(reference.parent)
                    return f"REFERENCES {name}" + (
                        f"({database.sql_name(target)})" if target else ""
                    )
        return ""

    def _comment(self, table: Table, column: Column) -> str:
        if (count := self._view.sample_values) and (table.name, column.name) not in self._samples:
            values = self.database.samples(table, column, count, _SCANNED_FOR_SAMPLES)
            shown = ", ".join(map(_sample, values))
            self._samples[table.name, column.name] = shown and f"e.g. {shown}"
        note = self.notes.get(f"{table.name}.{column.name}".lower())
        return "; ".join(filter(None, [note, self._samples.get((table.name, column.name))]))


def _sample(value: object) -> str:
    if isinstance(value, str) and len(value) > 40:
        return repr(value[:40] + "...")
    return str(value) if isinstance(value, Decimal) else repr(value)
