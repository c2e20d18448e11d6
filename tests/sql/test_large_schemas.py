"""A schema that is too large to show whole."""

import itertools
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
import tiny
from files import read_rows, write_rows

import ramet
from ramet.data.sql.context import Budget, Context
from ramet.data.sql.databases import open_database
from ramet.data.sql.schema import Schema, SchemaView

WORDS = ["".join(letters) for letters in itertools.product("bdgkm", "aiu", "lnv", ["ok", "ux"])]


@pytest.fixture
def large(db):
    with closing(sqlite3.connect(db)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        connection.executescript(
            "".join(f"CREATE TABLE {word} (id, name, {word}_size);" for word in WORDS[:40])
            + f"CREATE TABLE readings (id INTEGER PRIMARY KEY, {', '.join(WORDS[40:])}, humidity);"
            + "CREATE TABLE vets (id INTEGER PRIMARY KEY, town);"
            + "INSERT INTO vets VALUES (1, 'Ulm');"
            + "CREATE TABLE links (a REFERENCES vets, b REFERENCES owners);"
        )
    return db


def context(db, *shared):
    schema = Schema(open_database(db), SchemaView("compact"))
    return Context(schema, matching_values=True, budget=Budget(300, len, shared))


@pytest.mark.parametrize(
    ("question", "needed"),
    [
        ("How heavy are the pets of each owner?", {"pets", "owners"}),
        ("Who has a dog?", {"pets", "owners"}),
        ("Which owners go to Ulm?", {"owners", "links", "vets"}),
        ("What is the highest humidity?", {"readings"}),
    ],
)
def test_a_question_gets_its_tables_by_names_values_and_keys(large, question, needed):
    shown = context(large).shown(question)
    assert needed <= shown.columns.keys() and not shown.columns.keys() & set(WORDS)
    assert len(shown.text) <= 300


@pytest.mark.parametrize(
    "question",
    [
        "List the pets in alphabetical order.",
        "Count the number of pets.",
        "What are the names of the pets?",
        "What kind and weight has each pet?",
    ],
)
def test_a_word_that_another_table_has_by_chance_does_not_bring_it_in(large, question):
    with closing(sqlite3.connect(large)) as connection:
        connection.executescript(
            "CREATE TABLE orders (id); CREATE TABLE parcels (pet, kind, weight);"
            "CREATE TABLE songs (title); INSERT INTO songs VALUES ('Numbers'), ('Name');"
        )
    shown = context(large).shown(question).columns
    assert "pets" in shown and not shown.keys() & {"orders", "parcels", "songs"}


def test_a_wide_table_keeps_its_key_and_the_columns_that_are_named(large):
    columns = context(large).shown("What is the highest humidity?").columns["readings"]
    assert {"id", "humidity"} < set(columns) and len(columns) < 50


def test_shared_tables_open_every_prompt(large):
    start = "owners(id, name)\npets(name, kind, weight, owner)\npets.owner = owners.id"
    for question in ("Any humidity?", "Who has a dog?", "?"):
        assert context(large, "pets", "owners").shown(question).text.startswith(start)


def test_a_run_stores_its_shared_tables_and_asks_as_it_trained(large, command, here):
    rows = [
        {"question": f"Which dogs weigh over {n}?", "query": "SELECT name FROM pets"} for n in "12"
    ]
    write_rows("pairs.jsonl", rows)
    model = tiny.save(here / "long", max_position_embeddings=1024)
    line = f"sql --db {large} --data pairs.jsonl --model {model} --sql.schema-tokens 200"
    command(f"train {line} --steps 0 --sft-epochs 1 --held-out 0 --out run --json").json()
    assert tomllib.loads(Path("run/config.toml").read_text())["sql"]["shared_tables"] == ["pets"]
    learnt = read_rows("run/demonstrations.jsonl")[0]["messages"][0]["content"]
    assert ramet.ask("run", rows[0]["question"], max_new_tokens=2).messages[0]["content"] == learnt
    assert len(tiny.tokenizer().encode(learnt.partition("\n\nWrite")[0])) <= 200

    write_rows(
        "pairs.jsonl", [*rows, {"question": "Any dogs?", "query": "SELECT humidity FROM readings"}]
    )
    finding = command(f"check {line} --json").json()["checks"]["schema"]
    assert "66.7% of 3 questions" in finding["text"] and "readings" in finding["examples"][0]


@pytest.fixture
def described(db):
    (folder := db.parent / "database_description").mkdir()
    (folder / "pets.csv").write_text(
        "original_column_name,column_description\n"
        "weight,how heavy it is in kilograms\n"
        "kind,the species\n"
        f"name,what it answers to{' and so on' * 30}\n"
    )
    return db


def test_comments_give_way_before_tables_and_follow_the_shared_schema(described):
    bare = Schema(open_database(described), SchemaView("compact", descriptions=False)).whole
    shown = context(described).shown
    heavy = "-- pets.weight: how heavy it is in kilograms"
    assert shown("Who is heavy?").text == f"{bare}\n\n{heavy}"
    assert shown("List the species.").text == f"{bare}\n\n-- pets.kind: the species"
    assert shown("List the owners.").text == bare
    assert shown("What answers?").text == bare  # Its comment is past the budget.


def test_comments_stay_where_they_fit_and_the_user_s_notes_always_do(described):
    view = SchemaView("compact", notes={"pets.kind": "dog or cat"})
    schema = Schema(open_database(described), view)
    assert Context(schema, budget=Budget(900, len)).shown("Who?").text == schema.whole
    text = Context(schema, budget=Budget(300, len)).shown("Is it a dog or a cat?").text
    assert text.count("dog or cat") == 1 and "kilograms" not in text


def test_among_many_tables_a_comment_finds_its_table_and_is_shown(large, described):
    shown = context(large).shown("How many kilograms?")
    assert set(shown.columns["pets"]) == {"name", "kind", "weight", "owner"}
    assert shown.text.endswith("in kilograms") and len(shown.text) <= 300
