"""A question for a query that has a GROUP BY."""

from typing import Any

from sqlglot import exp

from ramet.data.pairs.phrases import Phrases, counts_rows
from ramet.data.pairs.reading import Unworded
from ramet.data.pairs.traits import RELATIONS, Trait
from ramet.data.sql.english import plural


class GroupQuestion(Phrases):
    def text(self) -> str:
        query, words = self._query, self._words
        if not self._shown or (query.having and query.order):
            raise Unworded
        table = query.group[0].table
        is_entity = len(query.names) > 1 and not all(field.repeats for field in query.group)
        measure = query.having.this if query.having else query.order if query.limit else None
        if measure is None:
            return self._per_group(table, is_entity)
        many = query.limit != "1"
        trait = self._group_trait(measure)
        count = f"{words.count(str(query.limit))} " * (bool(query.limit) and many)
        more = ""
        if self._totals:
            more = f", and {self._pick('the', 'also the')} {self._total_list(self._totals)}"
        if is_entity:
            noun = count + self._traits.other_noun(table, many=many)
            if not more and self._chance(0.35):
                question = self._which(noun, [trait], many=many)
                only_label = self._shown == [words.profile.label(table)]
                return (
                    question
                    if only_label and self._chance(0.7)
                    else f"{question} {self._their(many)}"
                )
            rows = f"the {self._traits.described(noun, [trait], many=many)}"
            return self._asked(self._of(rows, many=many) + more, many=many or len(self._shown) > 1)
        name = self._columns(
            self._shown, many=many, owned=len(query.names) > 1 or self._chance(0.2)
        )
        if query.limit and counts_rows(measure) and self._chance(0.45):
            common = "most " if query.descending else "least "
            common += self._pick("common", "common", "frequent", "popular")
            rows = self._members()
            among = self._pick(
                f" of {rows}",
                f" among {rows}",
                f" for all {rows}",
                f" of {rows}" * bool(query.conditions),
            )
            return self._asked(f"the {count}{common} {name}{among}{more}", many=many)
        if not more and self._chance(0.45):
            return self._which(count + name, [trait], many=many)
        return self._asked(
            f"the {count}{self._traits.described(name, [trait], many=many)}{more}", many=many
        )

    def _per_group(self, table: str, is_entity: bool) -> str:
        query, pick = self._query, self._pick
        if not self._totals:
            raise Unworded
        name = self._columns(self._shown, many=False, owned=len(query.names) > 1)
        group = self._traits.other_noun(table) if is_entity else name
        each, rows, order = (
            f"{pick('each', 'each', 'every')} {group}",
            self._members(),
            self._order(),
        )
        counts = len(self._totals) == 1 and counts_rows(self._totals[0])
        totals = self._total_list(self._totals)
        if not counts and (query.conditions or self._chance(0.5)):
            totals += f" of {rows}"
        columns = self._columns(self._shown, many=False)
        if isinstance(query.items[0], exp.AggFunc):
            also = f" {pick('Also show', 'Also list', 'Include')} the {columns}." * is_entity
            if counts and not order and self._chance(0.5):
                there = pick(
                    f"are there for {each}",
                    f"are in {each}",
                    f"does {each} have",
                    f"are there per {group}",
                )
                return f"How many {rows} {there}?{also}"
            per = pick(f"for {each}", f"for {each}", f"in {each}", f"per {group}", f"by {group}")
            return self._asked(f"the {totals} {per}{order}", many=False) + also
        own = f"{pick('the', 'its')} {columns} and " * (is_entity or self._chance(0.3))
        if counts and not (own or order) and self._chance(0.3):
            return f"For {each}, how many {rows} are there?"
        if self._chance(0.35):
            verb = pick("show", "list", "find", "what is", "return")
            return f"For {each}, {verb} {own}the {totals}{order}."
        if is_entity:
            start = pick(f"the {columns} of {each}", f"the {columns} of all {plural(group)}")
        else:
            start = pick(
                each, f"all {plural(name)}", f"the different {plural(name)}", f"the {name}"
            )
        if counts and not order and self._chance(0.25):
            return self._asked(
                f"{start}, and how many {rows} {pick('each has', 'there are for each')}"
            )
        end = pick("", " for each", " in each", f" for {each}")
        link = pick("and the", "and the", "along with the", "and the corresponding")
        return self._asked(f"{start} {link} {totals}{end}{order}")

    def _group_trait(self, measure: Any) -> Trait:
        query, pick = self._query, self._pick
        if query.having:
            kind, value = type(query.having), query.having.expression
            if not isinstance(value, exp.Literal) or kind not in (*RELATIONS, exp.EQ):
                raise Unworded
            if not counts_rows(measure):
                relation = pick(*RELATIONS.get(kind, ("equal to",)))
                name = self._total(measure) + f" of {self._members()}" * bool(query.conditions)
                return Trait(
                    "have",
                    f"{name} {relation} {value.name}",
                    whose=f"{name} is {relation} {value.name}",
                )
            number = self._words.count(value.name)
            forms = {
                exp.GT: [f"more than {number}"] * 3 + [f"over {number}"],
                exp.GTE: [f"at least {number}"] * 2 + [f"{number} or more"],
                exp.LT: [f"fewer than {number}", f"less than {number}"],
                exp.LTE: [f"at most {number}", f"no more than {number}"],
                exp.EQ: [f"exactly {number}", f"only {number}"],
            }
            return Trait("have", f"{pick(*forms[kind])} {self._members(many=value.name != '1')}")
        if not counts_rows(measure):
            name = self._total(measure) + f" of {self._members()}" * bool(query.conditions)
            return Trait("have", f"the {self._most()} {name}")
        plain = "most" if query.descending else pick("fewest", "least")
        amount = pick(plain, plain, f"{plain} number of", f"{self._most()} number of")
        return Trait("have", f"{pick('the ', 'the ', 'the ', '')}{amount} {self._members()}")
