import runpy
from pathlib import Path

import pytest
import tiny

import ramet

EXAMPLES = Path(__file__).parents[1] / "examples"


def main_of(name):
    return runpy.run_path(str(EXAMPLES / name))["main"]


def test_own_reward(here, model_folder):
    summary = main_of("own_reward.py")(model=model_folder, steps=2)
    assert (summary["steps"], summary["eval_after"]["failed"]) == (2, 0)
    assert summary["eval_after"]["parts"].keys() == {"right", "brevity"}


def test_own_env(here, model_folder):
    summary = main_of("own_env.py")(model=model_folder, steps=2)
    episodes = [episode for tree in ramet.read_trees(summary["out"]) for episode in tree.episodes()]
    assert max(len(episode.turns) for episode in episodes) == 3
    for episode in episodes:
        assert episode.score.value == pytest.approx(sum(turn.reward for turn in episode.turns))


def test_own_agent(here):
    size = {"steps": 1, "limit": 2, "tasks_per_step": 2, "group_size": 2}
    summary = main_of("own_agent.py")(
        model=tiny.save(here / "long", max_position_embeddings=2048), **size
    )
    assert (summary["steps"], summary["eval_after"]["failed"]) == (1, 0)


def test_in_trl(here, model_folder):
    pytest.importorskip("trl")
    logged = main_of("in_trl.py")(model_folder, steps=1)[0]
    assert 0 <= logged["rewards/Gsm8kReward/mean"] <= 1.1
    assert logged["rewards/length/mean"] < 0
