"""Pairs made from a database: by rules, from a log of queries, and worded by a model."""

import re
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from itertools import islice
from pathlib import Path

import pytest
from aiohttp import web
from files import read_rows, write_rows
from hypothesis import given
from hypothesis import strategies as st
from serving import served

import ramet
from ramet.data.pairs.make import PairMaker
from ramet.data.pairs.query_log import _statements, read_log
from ramet.data.split import order
from ramet.data.sql.database import Limits
from ramet.data.sql.databases import open_database
from ramet.data.sql.english import plural, singular, words_of
from ramet.data.sql.schema import Schema
from ramet.data.sql.shop import shop_database

SMALL = "--sft-epochs 1 --steps 1 --group-size 2 --tasks-per-step 2 --max-new-tokens 4"
SMALL += " --sql.prompt {question}"


def made(db, count, logged=(), seed=0):
    return list(PairMaker(Schema(open_database(db)), Limits(), seed).pairs(count, logged))


@pytest.fixture(scope="module")
def pairs():
    return made(shop_database(), 400)


def test_every_query_returns_rows_and_all_kinds_are_made(pairs):
    with closing(sqlite3.connect(shop_database())) as db:
        assert all(db.execute(pair.query).fetchall() not in ([], [(0,)]) for pair in pairs)
    for part in ("WHERE", "JOIN", "GROUP BY", "HAVING", "LIMIT", "IN (SELECT", "AVG(", "DISTINCT"):
        assert any(part in pair.query for pair in pairs), part
    assert len({pair.question for pair in pairs}) == 400
    assert len({pair.question.split()[0] for pair in pairs}) > 8


def test_a_question_holds_its_querys_values_and_says_the_same_way(pairs):
    for pair in pairs:
        question, query = pair.question.lower(), pair.query
        for value in re.findall(r"'%?([^']*?)%?'", query):
            assert re.sub("-01-01$", "", value.lower()) in question or "-01-01" in query, pair
        if "NOT IN" in query:
            assert re.search(r"\b(?:no|not|without)\b", question), pair
        if re.search(r"COUNT\(\*\) DESC LIMIT", query):
            assert not re.search(r"fewest|least (?!\d)|lowest|smallest|minimum", question), pair
        if re.fullmatch(r"[^<(]* > \d+", query):
            assert not re.search(r"less|below|under|lower|cheaper|before", question), pair


def test_the_seed_decides_the_pairs_and_a_secret_is_never_used(db):
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("ALTER TABLE owners ADD COLUMN password_hash DEFAULT 'hunter2'")
    assert made(db, 60) == made(db, 60) != made(db, 60, seed=1)
    assert not any(re.search("password|hunter2", str(pair)) for pair in made(db, 200))


def test_a_log_seeds_pairs_with_other_values_and_what_is_left_out_is_counted(db, caplog):
    log = [
        "select p.name from pets p join owners o on p.owner = o.id where o.name = 'Ann'",
        "SELECT upper(name) FROM pets",
        "SELECT * FROM gone",
        "DELETE FROM pets",
    ]
    first, *others = made(db, 12, log)[:6]
    assert first.query == log[0] and "Ann" in first.question
    assert any(pair.query.endswith("owners.name = 'Bo'") for pair in others)
    assert "2 logged queries are left out" in caplog.text and "no wording by rules" in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.sql",
            "-- mine\nSELECT ';' FROM a;\nSELECT 2\nFROM b UNION\nSELECT 3;;SELECT ';' FROM a",
        ),
        ("a.txt", "SELECT ';' FROM a\r\nSELECT 2\nFROM b UNION\nSELECT 3"),
        ("a.csv", "calls,query\n4,SELECT ';' FROM a\n1,\"SELECT 2 FROM b UNION SELECT 3\""),
        (
            "a.log",
            "2026-01-05 10:00:00 UTC [7] LOG:  statement: SELECT ';' FROM a\n"
            "2026-01-05 10:00:01 UTC [7] LOG:  duration: 2 ms  execute <unnamed>: SELECT 2\n"
            "\tFROM b UNION SELECT 3\n",
        ),
    ],
)
def test_a_log_is_read_in_its_usual_forms(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-16")
    found = [" ".join(query.split()) for query in read_log(tmp_path / name)]
    assert found == ["SELECT ';' FROM a", "SELECT 2 FROM b UNION SELECT 3"]


@given(st.lists(st.sampled_from(["SELECT", "WITH", "a", "(", ")", ";", "\n", "UNION", "'x;'"])))
def test_no_word_of_a_log_is_lost(words):
    assert " ".join(_statements(" ".join(words))).split() == " ".join(words).split()


def test_names_become_words():
    assert words_of("InvoiceLineID") == words_of("invoice_line_id") == ["invoice", "line", "id"]
    nouns = {"city": "cities", "address": "addresses", "movie": "movies", "person": "people"}
    nouns |= {"status": "statuses", "course": "courses", "day": "days", "match": "matches"}
    assert {singular(many): plural(one) for one, many in nouns.items()} == nouns


def test_a_model_words_the_questions_unless_it_loses_a_value(command, db):
    async def chat(request):
        draft = re.search("A draft: (.*)", (await request.json())["messages"][0]["content"])[1]
        said = "Who is there?" if "Rex" in draft else f'"Please: {draft}"'
        return web.json_response(
            {"choices": [{"message": {"content": said}, "finish_reason": "stop"}]}
        )

    (app := web.Application()).router.add_post("/{route:.*}", chat)
    with served(app) as url:
        line = f"pairs --db {db} --count 80 --engine openai --base-url {url} --model writer --json"
        summary = command(line).json()
    tasks = ramet.read_tasks("pairs.csv")
    assert len(tasks) == 80 > summary["worded_by_model"] > 40
    for task in tasks:
        is_reworded = task.prompt.startswith("Please: ")
        assert is_reworded != ("Rex" in task.prompt)
        assert task.data["made_by"] == ("ramet: writer" if is_reworded else "ramet")
    assert "already exists" in command(f"pairs --db {db}").refusal()
    assert "--db" in command("pairs --out new.csv").refusal()


def test_with_no_data_a_run_makes_pairs_and_says_what_they_measure(command, db, model_folder):
    outcome = command(
        f"train sql --db {db} --model {model_folder} --sql.make-pairs 30 {SMALL} --out run"
    )
    assert outcome.err.count("on made pairs") > 3 and "overstate" in outcome.err
    assert "on made pairs" in Path("run/model/README.md").read_text()
    assert len(ramet.read_tasks("run/made-pairs.csv")) == 30
    # The run reads its file from then on, whatever becomes of the database and of the folder.
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("INSERT INTO pets VALUES ('Kit', 'cat', 1, 2)")
    shutil.move("run", "moved")
    assert command("train moved --resume --steps 2 --json").json()["eval_after"]["made_pairs"] == 3


def test_made_pairs_mix_with_real_ones_and_are_never_held_out(command, db, model_folder):
    real = [
        {"question": f"Pets over {n}?", "query": f"SELECT name FROM pets WHERE weight > {n}"}
        for n in range(4)
    ]
    write_rows("real.jsonl", real)
    write_rows("more.jsonl", [*real, {"question": "Who?", "query": "SELECT name FROM owners"}])
    line = f"train sql --db {db} --model {model_folder} --data real.jsonl --more-data more.jsonl"
    outcome = command(f"{line} --sql.make-pairs 10 --held-out 2 {SMALL} --out run --json")
    assert "made_pairs" not in outcome.json()["eval_after"]
    learnt = {row["messages"][0]["content"] for row in read_rows("run/demonstrations.jsonl")}
    held_out = {tree.task.prompt for tree in ramet.read_trees("run/trees/eval-000000.jsonl")}
    assert len(learnt) == 2 + 1 + 10 and len(held_out) == 2 and not learnt & held_out
    assert "2 of 2 held-out questions differ from a training one only in a value" in outcome.err
    assert "too few to show a gain" in outcome.err


def test_check_tries_made_pairs_beside_real_ones(command, db, model_folder):
    write_rows("real.jsonl", [{"question": "Who?", "query": "SELECT name FROM owners"}])
    line = f"check sql --db {db} --model {model_folder} --data real.jsonl --held-out 0"
    assert command(f"{line} --sql.make-pairs 10 --json").json()["tasks"] == 1 + 10


@pytest.mark.parametrize(("real", "drawn", "each"), [(5, 250, 10), (50, 400, 4), (300, 500, 1)])
def test_a_few_real_pairs_are_not_lost_among_made_ones(real, drawn, each):
    tasks = [ramet.Task(f"made {n}", "?", {"made_by": "ramet"}) for n in range(200)]
    tasks += [ramet.Task(f"real {n}", "?") for n in range(real)]
    counts = Counter(task.id for task in islice(order(tasks, 0, run_length=8), drawn))
    assert counts == {task.id: 1 if task.is_made else each for task in tasks}


def test_cross_validation_holds_each_task_out_once(command, db, model_folder):
    rows = [{"question": word, "query": "SELECT name FROM pets"} for word in "abcdefg"]
    write_rows("real.jsonl", rows)
    line = f"train sql --db {db} --model {model_folder} --data real.jsonl {SMALL}"
    summary, held_out = command(f"{line} --folds 3 --out run --json").json(), []
    for fold in Path("run").glob("fold-*"):
        own = [tree.task.prompt for tree in ramet.read_trees(fold / "trees/eval-000000.jsonl")]
        learnt = [row["messages"][0]["content"] for row in read_rows(fold / "demonstrations.jsonl")]
        assert sorted(own + learnt) == list("abcdefg")
        held_out += own
    assert sorted(held_out) == list("abcdefg") and summary["eval_after"]["episodes"] == 7
    assert "only 7 groups" in command(f"{line} --folds 8").refusal()


def test_a_database_with_no_rows_is_refused_before_a_folder_is_made(command, here, db):
    with closing(sqlite3.connect(db)) as connection:
        connection.executescript("DELETE FROM pets; DELETE FROM owners")
    assert "no pair could be made" in command(f"train sql --db {db}").refusal()
    assert not (here / "runs").exists()
