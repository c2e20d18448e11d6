"""Restricted names and the vote, through the commands, on a tiny model that knows one query."""

import json
import sqlite3
from contextlib import closing

import pytest
import tiny
import torch
from files import write_rows

import ramet


@pytest.fixture
def run(here, db, model_folder):
    """It always asks for the table `pets`, which has since been renamed."""
    write_rows("pairs.jsonl", [{"question": "what", "query": "SELECT 1 FROM pets"}])
    options = {"db": db, "data": "pairs.jsonl", "held_out": 0, "max_new_tokens": 40}
    options |= {"steps": 0, "sft_epochs": 90, "sft_lr": 0.01, "quiet": True}
    options |= {"sql": {"prompt": "{question}"}}
    ramet.train("sql", model=model_folder, out="run", **options)
    assert ramet.ask("run", "what").reply == "SELECT 1 FROM pets;"
    with closing(sqlite3.connect(db)) as connection:
        connection.execute("ALTER TABLE pets RENAME TO cats")
    write_rows("pairs.jsonl", [{"question": "what", "rows": ["Rex"]}])


def test_a_name_that_is_not_there_is_sampled_again_but_not_in_training(run, command):
    assert "pets" in ramet.ask("run", "what", sql={"restrict_names": False}).reply
    (turn,) = ramet.ask("run", "what", evaluation={"temperature": 0.3}).turns
    assert "pets" in turn.search["drafts"][0] and "pets" not in turn.text

    # What is recorded is what was drawn from: the model's own numbers, over the candidates.
    module = tiny.AutoModelForCausalLM.from_pretrained("run/model")
    logits = module(torch.tensor([turn.context_ids + turn.sampled_ids])).logits[0] / 0.3
    rows = logits[len(turn.context_ids) - 1 : -1]
    for row, token, allowed, logprob in zip(
        rows, turn.sampled_ids, turn.candidates, turn.logprobs, strict=True
    ):
        expected = row[token] - (row[allowed] if allowed else row).logsumexp(0)
        assert logprob == pytest.approx(expected.item(), abs=1e-3)

    command("train run --no-sft --steps 1 --temperature 0.3 --out more --json").json()
    turns = [turn for tree in ramet.read_trees("more") for turn in tree.turns]
    assert any("pets" in turn.text for turn in turns) and not any(turn.search for turn in turns)


def test_ask_and_eval_vote_among_samples(run, command, monkeypatch):
    ballots = []
    monkeypatch.setattr(
        "ramet.runtime.registry.sql.ballot", lambda result, query: ballots.append(query) or query
    )
    vote = "--search majority --group-size 6 --temperature 0.3 --json"
    reply = json.loads(command(f"ask run what {vote}").out)["reply"]
    assert reply.removesuffix(";") in ballots
    summary = command(f"eval run --data pairs.jsonl {vote}").json()
    assert summary["episodes"] == 6 and summary["chosen_interval"]
