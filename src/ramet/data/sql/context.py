"""What a prompt says of a database: its schema, or as much as fits, and the question's values."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from ramet.data.sql.linking import Linker
from ramet.data.sql.schema import Schema
from ramet.data.sql.values import Mentions, ValueIndex

_WIDEST_SHARE = 0.3
"""Of the budget, for one table of several."""
_SHARED_SHARE = 0.6
_FEWEST_TOKENS = 12
_MOST_COMMENTS = 4


@dataclass(frozen=True)
class Budget:
    tokens: int
    count: Callable[[str], int]
    """The tokens in a text."""
    shared: Sequence[str] = ()
    """Tables that every question is shown, before its own."""


@dataclass(frozen=True)
class Shown:
    text: str
    columns: dict[str, list[str]]
    """By table."""


class Context:
    """It depends on the question alone, and so is the same in training and in use.

    Comments give way before tables and columns do. A question then gets the few that it is about,
    after the schema, whose tokens all questions can so still share.
    """

    def __init__(
        self, schema: Schema, *, matching_values: bool = False, budget: Budget | None = None
    ) -> None:
        self.commented, self._lists_values, self._budget = schema, matching_values, budget
        self._lock, self._shown = threading.Lock(), lru_cache(maxsize=1024)(self._chosen)
        self._cost = lru_cache(maxsize=2**14)(lambda line: budget.count(line) + 1 if budget else 0)

    def shown(self, question: str) -> Shown:
        # A group's episodes all ask at once, and would each scan the database.
        with self._lock:
            return self._shown(question)

    @cached_property
    def schema(self) -> Schema:
        """With the database's comments, if all of it fits with them."""
        fits = self._fits(self.commented.whole)
        return self.commented if fits else self.commented.without_comments()

    @property
    def picks_comments(self) -> bool:
        """Whether each question gets only some of the database's comments."""
        return self.schema.notes != self.commented.notes

    @cached_property
    def is_too_large(self) -> bool:
        """Whether each question gets only some of the tables and columns."""
        return not self._fits(self.schema.whole)

    def fitting_as_shared(self, tables: Sequence[str]) -> list[str]:
        """As many of `tables` as leave room for a question's own."""
        assert self._budget
        kept: dict[str, list[str]] = {}
        for name in tables:
            more = kept | {name: self._all_columns(name)}
            if sum(map(self._cost, self._lines(more))) <= _SHARED_SHARE * self._budget.tokens:
                kept = more
        return list(kept)

    @cached_property
    def _values(self) -> ValueIndex:
        return ValueIndex(self.schema.database, self.schema.tables)

    @cached_property
    def _linker(self) -> Linker:
        return Linker(self.commented)

    @cached_property
    def _shared(self) -> dict[str, list[str]]:
        assert self._budget
        known = [name for name in self._budget.shared if name in self.schema.tables]
        return {name: self._all_columns(name) for name in self.fitting_as_shared(known)}

    def _chosen(self, question: str) -> Shown:
        mentions = self._values.find(question) if self._lists_values else {}
        if not self.is_too_large:
            columns = {name: self._all_columns(name) for name in self.schema.tables}
            text = self._with_values(self.schema.whole, mentions, columns)
            return Shown(self._with_comments(text, question, columns), columns)
        assert self._budget
        tokens, columns = self._budget.tokens, dict(self._shared)
        ranked = self._linker.tables(question, mentions, self._shared)
        widest = tokens * max(_WIDEST_SHARE, 0.9 / len(ranked))
        for name in (name for name in ranked if name not in self._shared):
            # The lines of its keys count too, so it is first put in with no columns.
            left = tokens - sum(map(self._cost, self._lines(columns | {name: []})))
            if left < _FEWEST_TOKENS:
                break
            if own := self._fitting_columns(name, question, mentions, min(left, widest)):
                columns[name] = own
        while True:
            text = self._with_values("\n".join(self._lines(columns)), mentions, columns)
            if len(columns) < 2 or self._fits(text):
                return Shown(self._with_comments(text, question, columns), columns)
            columns.popitem()

    def _fits(self, text: str) -> bool:
        # A token has at least a byte, so a short text needs no tokenizer.
        if not (budget := self._budget) or len(text.encode(errors="replace")) <= budget.tokens:
            return True
        return budget.count(text) <= budget.tokens

    def _all_columns(self, table: str) -> list[str]:
        return [column.name for column in self.schema.tables[table].columns]

    def _fitting_columns(
        self, name: str, question: str, mentions: Mentions, tokens: float
    ) -> list[str]:
        table, ranked = self.schema.tables[name], self._linker.columns(name, question, mentions)
        while ranked and (cost := self._cost(self.schema.table_text(table, ranked))) > tokens:
            ranked = ranked[: min(len(ranked) - 1, int(len(ranked) * tokens / cost))]
        return ranked

    def _lines(self, columns: dict[str, list[str]]) -> list[str]:
        """The shared tables and their keys come first, so that all questions share those tokens."""
        schema, shared = self.schema, set(self._budget.shared if self._budget else ())
        lines, seen = list(schema.general_note), set[str]()
        for part in (columns.keys() & shared, columns.keys() - shared):
            seen |= part
            tables = (table for name, table in schema.tables.items() if name in part)
            lines += [schema.table_text(table, columns[table.name]) for table in tables]
            ends = [(key, {key.table, key.parent}) for key in schema.keys]
            lines += schema.key_lines([key for key, own in ends if own <= seen and own & part])
        return lines

    def _with_comments(self, text: str, question: str, columns: dict[str, list[str]]) -> str:
        if not self.picks_comments:
            return text
        notes, start = self.commented.notes, "\n\n"
        names = [*columns, *(f"{table}.{own}" for table in columns for own in columns[table])]
        unseen = notes.keys() - self.schema.notes.keys()
        ranked = self._linker.notes(question, [name for name in names if name.lower() in unseen])
        for name in ranked[:_MOST_COMMENTS]:
            if self._fits(longer := f"{text}{start}-- {name}: {notes[name.lower()]}"):
                text, start = longer, "\n"
        return text

    def _with_values(self, text: str, mentions: Mentions, columns: dict[str, list[str]]) -> str:
        visible = {
            value: own
            for value, places in mentions.items()
            if (own := [place for place in places if place[1] in columns.get(place[0], ())])
        }
        return f"{text}\n\n{self._values.describe(visible)}" if visible else text
