import re
from pathlib import Path

import pytest

import ramet


@pytest.mark.parametrize("lora", ["", "--lora-rank 2"])
def test_the_card_says_how_it_was_trained_and_its_code_gives_the_runs_reply(
    command, flags, here, capsys, monkeypatch, lora
):
    more = "--system 'you are ``` helpful' --prefill 'the answer' --stop two --lr 0.01"
    command(f"train {flags} {more} {lora} --steps 2 --out run --json").json()
    command("export run --out shared --json").json()
    expected = ramet.ask("run", next(ramet.read_trees("run/trees/step-000001.jsonl")).task.prompt)
    for folder in ("run/model", "shared"):
        card = (here / folder / "README.md").read_text()
        assert "2 steps" in card and "reward = mine.py:letters" in card and "On 4 held-out" in card
        assert str(here.parent) not in card
        monkeypatch.chdir(here / folder)
        capsys.readouterr()
        exec(re.search(r"(?s)````python\n(.*)````", card)[1], {})
        assert capsys.readouterr().out == expected.reply + "\n"
    assert Path("ramet.json").is_file()
