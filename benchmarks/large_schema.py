"""How often a question is shown its gold's tables and columns, in a database of 300 tables.

    python benchmarks/large_schema.py DATA/spider/dev.json --among DATA/spider-train/database

Each database is hidden among the tables of others, whose names do not clash with its own. It is
tried with no pairs, and then on half of its questions with the other half as training pairs.
With `--epochs`, a model also learns from that half, on the database alone and on the hidden one.
With `--model`, one that was trained on other databases is asked all the questions in both ways.
"""

import argparse
import json
import random
import shutil
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import ramet
from ramet.data.sql.usage import columns_used
from ramet.data.tasks import read_tasks
from ramet.runs.display import with_interval
from ramet.runtime.job.job import Job
from ramet.runtime.job.pairs import with_shared_tables
from ramet.runtime.policy_model import make_rendering

_LARGEST_BYTES = 2**22
_TABLES = "SELECT name, sql FROM {}.sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"


def join(database: Path, others: list[Path], out: Path, tables: int | None = None) -> None:
    """Copy the database, and add the others' tables: all, or until it has that many."""
    shutil.copyfile(database, out)
    with closing(_connect(out)) as own:
        hidden = {name.lower() for name, _ in own.execute(_TABLES.format("main"))}
        taken = set(hidden)
        for other in others:
            with closing(
                _connect(shutil.copyfile(other, copy := out.with_name("other")))
            ) as theirs:
                names = [name.lower() for name, _ in theirs.execute(_TABLES.format("main"))]
                if not hidden.isdisjoint(names):
                    continue
                for name in taken.intersection(names):
                    theirs.execute(f'ALTER TABLE "{name}" RENAME TO "{other.stem}__{name}"')
            own.execute("ATTACH ? AS other", [str(copy)])
            for name, statement in own.execute(_TABLES.format("other")).fetchall():
                own.execute(statement)
                own.execute(f'INSERT OR IGNORE INTO main."{name}" SELECT * FROM other."{name}"')
                taken.add(name.lower())
            own.execute("DETACH other")
            if tables and len(taken) >= tables:
                return
    if tables:
        raise SystemExit(f"there are too few other tables for {database}")


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None)
    connection.execute("PRAGMA synchronous = OFF")
    return connection


def shown(job: Job, rows: list[dict]) -> list[tuple[bool, int]]:
    """For each question, whether it is shown all that its gold uses, and its prompt's tokens."""
    databases, renderer = job.episode_spec().make_env, make_rendering(job.config).renderer
    context, found = databases.context(database := databases.catalog.db), []
    for task in read_tasks(rows):
        columns = context.shown(task.prompt).columns
        used = columns_used(task.data["query"], database).items()
        is_whole = all(table in columns and own <= set(columns[table]) for table, own in used)
        found.append((is_whole, len(renderer.render(databases().reset(task, 0)).ids)))
    return found


def success(db: Path, training: list[dict], unseen: list[dict], epochs: int, out: Path) -> dict:
    """After the supervised phase, whose length is in epochs so that both sides take equal steps."""
    length = {"sft_epochs": epochs, "steps": 0, "minutes": None}
    ramet.train("sql", db=db, data=training, held_out=0, out=out, **length)
    return ramet.evaluate(out, data=unseen, out=f"{out}-unseen", quiet=True)


def line(found: list[tuple[bool, int]]) -> str:
    shares, tokens = zip(*found, strict=True)
    lengths = f"{sum(tokens) // len(tokens)} tokens, at most {max(tokens)}"
    return f"{sum(shares) / len(shares):6.1%} of {len(shares):3}, {lengths}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("questions", type=Path, help="in Spider's layout, with its folder `database` beside it")
    add("--among", type=Path, required=True, help="a folder of other databases")
    add("--databases", nargs="+", help="by default, all that have questions")
    add("--tables", type=int, default=300)
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument("--epochs", type=int, help="to train for, and then compare success")
    ways.add_argument("--model", help="such as a run of the spider recipe's model/")
    given = parser.parse_args()
    rows = json.loads(given.questions.read_text("utf-8"))
    others = [
        p for p in sorted(given.among.glob("*/*.sqlite")) if p.stat().st_size < _LARGEST_BYTES
    ]
    alone, with_pairs, solved, asked = [], [], Counter(), Counter()
    compares = given.epochs or given.model
    for name in given.databases or sorted({row["db_id"] for row in rows}):
        if not (file := given.questions.parent / "database" / name / f"{name}.sqlite").exists():
            continue
        rng, own = random.Random(name), [row for row in rows if row["db_id"] == name]
        rng.shuffle(own)
        with tempfile.TemporaryDirectory() as folder:
            join(file, rng.sample(others, len(others)), db := Path(folder, "db"), given.tables)
            job, half = Job.load("sql", {"db": db}), len(own) // 2
            sharing = with_shared_tables(job, job.episode_spec(), read_tasks(own[:half]))
            first, second = shown(job, own), shown(sharing, own[half:])
            for kind, path in {"alone": file, "hidden": db}.items() if compares else ():
                if given.model:
                    options = {"model": given.model, "out": Path(folder, kind), "quiet": True}
                    found = ramet.evaluate("sql", db=path, data=own, **options)
                else:
                    found = success(path, own[:half], own[half:], given.epochs, Path(folder, kind))
                print(f"{name:<30} {kind}: success {with_interval(found)}", flush=True)
                solved[kind] += round(found["success"] * found["episodes"])
                asked[kind] += found["episodes"]
        alone, with_pairs = alone + first, with_pairs + second
        print(f"{name:<30} no pairs {line(first)}; with pairs {line(second)}", flush=True)
    print(f"{'all':<30} no pairs {line(alone)}; with pairs {line(with_pairs)}")
    for kind, count in solved.items():
        print(f"{'all':<30} {kind}: {count} of {asked[kind]}, {count / asked[kind]:.1%}")


if __name__ == "__main__":
    main()
