"""Each tracker's own reader reads back what was logged."""

import json
from pathlib import Path

import pytest
from files import read_rows


def wandb_history(file):
    from wandb.proto.wandb_internal_pb2 import Record

    # Its log is LevelDB's: blocks of 32 KiB, each with parts of records behind 7-byte headers.
    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 2**15) and left < 7:
            at += left
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            items, record = Record.FromString(record).history.item, b""
            yield {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}


def test_both_get_the_metrics_and_a_table_of_episodes(command, flags, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    outcome = command(f"train {flags} --steps 2 --trackers tensorboard wandb --out run --json")
    assert outcome.json() and "warning" not in outcome.err
    rewards = [row["reward"] for row in read_rows("run/metrics.jsonl")]

    (file,) = Path("run/wandb").glob("offline-*/*.wandb")
    rows = [row for row in wandb_history(file) if "train/reward" in row]
    assert [(row["step"], row["train/reward"]) for row in rows] == list(enumerate(rewards, 1))
    table = json.loads(next(file.parent.glob("files/media/table/train/*.json")).read_text())
    assert len(table["data"]) == 4 and table["data"][0][-1].startswith("user: hello")

    command("train run --resume --steps 3 --trackers tensorboard --json").json()
    events = EventAccumulator("run/tensorboard").Reload()
    scalars = events.Scalars("train/reward")
    assert [each.step for each in scalars] == [1, 2, 3]
    assert [each.value for each in scalars[:2]] == pytest.approx(rewards)
    assert [each.step for each in events.Scalars("eval/success")] == [0, 2, 3]
    assert b"user: hello" in events.Tensors("train/episodes_table")[0].tensor_proto.string_val[11]


def test_one_that_fails_is_named_and_the_run_goes_on(command, flags, monkeypatch):
    monkeypatch.setattr("ramet.runs.trackers._TensorBoard.log", lambda *args: 1 / 0)
    outcome = command(f"train {flags} --steps 2 --trackers tensorboard --json")
    assert outcome.json()["steps"] == 2 and outcome.err.count("tensorboard has failed") == 1
    monkeypatch.setattr("ramet.runs.trackers.find_spec", lambda name: None)
    assert "pip install wandb" in command(f"train {flags} --trackers wandb").refusal()
