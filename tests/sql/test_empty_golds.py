"""Tasks whose gold returns no rows are evaluated, and are trained on only when asked."""

import pytest

from ramet import InputError
from ramet.runtime.job.job import Job
from ramet.runtime.job.splits import sampling_set, training_splits


def rows(prefix, *kinds):
    return [
        {"id": f"{prefix}{n}", "question": f"{prefix}{n}?", "query": query}
        for n, kind in enumerate(kinds)
        for query in [f"SELECT name FROM pets WHERE kind = '{kind}'"]
    ]


def job_of(db, data, **options):
    held_out = rows("held", "fish", "cat")
    given = {"env": "sql", "reward": "sql", "db": db, "data": data, "eval_data": held_out}
    return Job.load(None, given | options)


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({}, "q1 q3"),
        ({"limit": 2, "penalty": {"format": 0.1}}, "q1 q3"),
        ({"sql": {"keep_empty_golds": True}}, "q0 q1 q2 q3"),
    ],
)
def test_training_leaves_them_out_with_a_count(db, caplog, options, trained):
    job = job_of(db, rows("q", "fish", "dog", "Dog", "cat"), **options)
    splits = training_splits(job, job.episode_spec())
    assert [task.id for task in splits.training] == trained.split()
    assert [task.id for task in splits.held_out] == ["held0", "held1"]
    assert ("2 tasks whose gold returns no rows" in caplog.text) is ("sql" not in options)


def test_sampling_keeps_them(db):
    job = job_of(db, rows("q", "fish", "dog"), split="training")
    assert [task.id for task in sampling_set(job, job.episode_spec())[0]] == ["q0", "q1"]


def test_nothing_but_empty_golds_is_refused(db):
    job = job_of(db, rows("q", "fish"))
    with pytest.raises(InputError, match=r"no rows.*--sql\.keep-empty-golds"):
        training_splits(job, job.episode_spec())
