"""A question for a query, by rules. It names the columns in the order that the query has them."""

from typing import Any

from sqlglot import exp

from ramet.data.pairs.group_questions import GroupQuestion
from ramet.data.pairs.phrases import Phrases, counts_rows
from ramet.data.pairs.reading import Reading, Unworded
from ramet.data.pairs.traits import Trait, Traits, without_null_guard
from ramet.data.pairs.vocabulary import Vocabulary


def question_for(query: Any, words: Vocabulary) -> str:
    """`query` is a tree whose columns name their tables. Raises `Unworded`."""
    if isinstance(query, exp.Intersect | exp.Except):
        one, other = (Reading.of(side, words.profile) for side in (query.this, query.expression))
        text = _Question(one, words).both(other, isinstance(query, exp.Except))
    else:
        reading = Reading.of(query, words.profile)
        text = (GroupQuestion if reading.group else _Question)(reading, words).text()
    text = " ".join(text.split())
    if words.chance(0.06):  # As it is typed in a hurry.
        return text[0].lower() + text[1:].rstrip(".?")
    return text[0].upper() + text[1:]


class _Question(Phrases):
    def text(self) -> str:
        query = self._query
        if query.having or (self._totals and (self._shown or query.order)):
            raise Unworded
        if self._totals:
            return self._of_totals()
        if query.limit and not query.order:
            raise Unworded
        return self._of_extreme() if query.limit else self._of_rows()

    def both(self, other: Reading, excepted: bool) -> str:
        """Of two queries that differ only in a condition."""
        query, words, traits = self._query, self._words, self._traits
        alike = (query.items, query.tables, query.joins) == (other.items, other.tables, other.joins)
        if not (alike and self._shown and query.conditions and other.conditions) or self._totals:
            raise Unworded
        if any(each.group or each.order or each.limit for each in (query, other)):
            raise Unworded
        table = query.names[-1]
        first, second = (
            traits.described(words.noun(table, many=True), Traits(words, each).of(table), many=True)
            for each in (query, other)
        )
        link = self._pick("but no", "but not", "and no") if excepted else "and"
        trait = Trait(
            "have", f"{'both ' * (not excepted and self._chance(0.7))}{first} {link} {second}"
        )
        if len(query.names) > 1:
            return self._rows(self._shown[0].table, [trait])
        return self._which(self._columns(self._shown, many=True), [trait], many=True)

    def _of_rows(self) -> str:
        query, words = self._query, self._words
        subject = self._shown[0].table if self._shown else query.names[0]
        traits = self._traits.of(subject)
        if query.order:
            used = {query.field(query.order).table}
        else:
            used = {field.table for field in self._shown}
        # A table that is joined and never mentioned still leaves out the rows that it lacks.
        if not query.conditions and query.names[-1] not in used | {subject}:
            other = self._traits.other_noun(query.names[-1], many=True)
            traits = [Trait("have", self._pick(other, f"some {other}", f"any {other}"))]
        if not self._shown:
            rows = self._traits.described(words.noun(subject, many=True), traits, many=True)
            everything = self._pick("all information about", "all details of", "everything about")
            return self._asked(
                f"{everything} {self._pick('the ', '')}{rows}{self._order()}", many=False
            )
        return self._rows(subject, traits, self._order())

    def _rows(self, subject: str, traits: list[Trait], order: str = "") -> str:
        words, described = self._words, self._traits.described
        is_one = any(t.text.startswith(("named ", "called ")) and not t.negated for t in traits)
        many = not (is_one and self._chance(0.8))
        nouns = words.noun(subject, many=many)
        different = f"{self._pick('distinct', 'different', 'unique')} " * self._query.distinct
        if is_one and len(traits) == 1 and self._chance(0.5):
            value = traits[0].text.partition(" ")[2]
            rows = self._pick(value, f"the {words.noun(subject)} {value}")
            return self._asked(
                self._of(rows, different, many=False) + order, many=len(self._shown) > 1
            )
        only_label = self._shown == [words.profile.label(subject)]
        if traits and not (order or different) and self._chance(0.2):
            question = self._which(nouns, traits, many=many)
            return (
                question if only_label and self._chance(0.6) else f"{question} {self._their(many)}"
            )
        if len(self._shown) == 1 and self._chance(0.3 if not traits or only_label else 0.05):
            head = (
                nouns
                if only_label and self._chance(0.5)
                else words.owned(self._shown[0], many=True)
            )
            start = self._pick("all", "all the", "the")
            return self._asked(f"{start} {different}{described(head, traits, many=True)}{order}")
        if not traits and self._chance(0.25):
            rows = f"{self._pick('each', 'every')} {words.noun(subject)}"
            return self._asked(
                self._of(rows, different, many=False) + order, many=len(self._shown) > 1
            )
        start = self._pick("the", "the", "all", "all the", "") if many else "the"
        rows = f"{start} {described(nouns, traits, many=many)}"
        many = many and self._chance(0.75)
        return self._asked(
            self._of(rows, different, many=many) + order, many=many or len(self._shown) > 1
        )

    def _of_extreme(self) -> str:
        query, words = self._query, self._words
        if not self._shown:
            raise Unworded
        key, subject, many = query.field(query.order), self._shown[0].table, query.limit != "1"
        traits = self._traits.of(subject, without_null_guard(query, key))
        count = f"{self._pick('', '', 'top ')}{words.count(str(query.limit))} " * many
        noun, scale = words.noun(subject, many=many), words.scale(key)
        only_label = self._shown == [words.profile.label(subject)]
        superlative = scale and scale[2 if query.descending else 3]
        if superlative and key.table == subject and self._chance(0.55):
            rows = f"the {count}{superlative} {self._traits.described(noun, traits, many=many)}"
            if only_label and self._chance(0.35):
                return f"{self._pick('Who', 'What', 'Which')} {'are' if many else 'is'} {rows}?"
        else:
            most = self._most(key if key.kind != "number" else None)
            name = words.phrase(key)
            if key.table != subject and self._chance(0.6):
                other = self._traits.other_noun(key.table)
                trait = Trait(
                    "have",
                    f"the {superlative} {other}"
                    if superlative
                    else f"the {other} with the {most} {name}",
                )
            elif name.endswith("s") and key.kind == "number" and self._chance(0.5):
                amount = "most" if query.descending else self._pick("fewest", "least")
                trait = Trait("have", f"the {amount} {name.removeprefix('number of ')}")
            else:
                trait = Trait("have", f"the {most} {name}", whose=f"{name} is the {most}")
            if self._chance(0.45 if only_label else 0.12):
                question = self._which(
                    self._traits.described(count + noun, traits, many=many), [trait], many=many
                )
                return question if only_label else f"{question} {self._their(many)}"
            rows = f"the {count}{self._traits.described(noun, [*traits, trait], many=many)}"
        return self._asked(self._of(rows, many=many), many=many or len(self._shown) > 1)

    def _of_totals(self) -> str:
        query, words, first = self._query, self._words, self._totals[0]
        subject = query.counted if counts_rows(first) else self._argument(first).table
        traits, nouns = self._traits.of(subject), words.noun(subject, many=True)
        if not query.conditions and len(query.names) > 1:
            raise Unworded
        rows = self._traits.described(nouns, traits, many=True)
        if len(self._totals) > 1 or not isinstance(first, exp.Count):
            rows = f"{self._pick('all', 'all', 'the', 'all the', '')} {rows}"
            totals = self._total_list(self._totals)
            return self._asked(
                f"the {totals} {self._pick('of', 'of', 'for', 'across')} {rows}",
                many=len(self._totals) > 1,
            )
        if not counts_rows(first):
            things = self._total(first).removeprefix("number of ")
            ends = [f"do {rows} have", f"are there {self._pick('for', 'among')} {rows}"]
            if self._chance(0.6):
                return f"How many {things} {self._pick(*ends, *['are there'] * 2 * (not traits))}?"
            return self._counted(f"{things} of {rows}" if traits or self._chance(0.5) else things)
        if self._chance(0.4):
            return self._counted(rows)
        if traits and self._chance(0.7):
            return f"How many {nouns} {self._traits.predicate(traits, many=True)}?"
        ends = ["are there", "are there", "do we have", "exist", "are listed", "are there in total"]
        return f"How many {rows} {self._pick(*ends)}?"
