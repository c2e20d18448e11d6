"""MCTS and beam search on a scripted policy, against examples worked out by hand."""

import asyncio
import copy
from typing import ClassVar

import pytest
from searching import Letters, Spelling, by_word, searched

from ramet import Score, Step, Task, Tree, Turn, read_trees
from ramet.core.store import dump_tree
from ramet.runs.stats import summarize

TWO = {"children": 2, "playout_depth": 0}


def test_visits_and_values_equal_a_worked_example():
    # 1. The root gives a and b, both unknown, so 0 goes up.
    # 2. They tie, and a is first. It gives aa, worth 1, and ab: 1 goes up.
    # 3. a has 1 + 0.5 * sqrt(ln 3 / 2) = 1.37, and b 0.5 * sqrt(ln 3) = 0.52. ab is worth 0, and
    #    is exhausted, and so is a. The root is handed 0, not a's mean of 0.5.
    # 4. b is all that is left. Its best child is worth 0.6.
    words = {"aa": 1.0, "aba": 0.0, "abb": 0.0, "ba": 0.2, "bb": 0.6}
    tree = searched(words, mcts=TWO)
    seen = {
        word: (turn.search["visits"], turn.search["value"]) for word, turn in by_word(tree).items()
    }
    assert seen == {
        **{"a": (2, 0.5), "ab": (1, 0.0), "b": (1, 0.6)},
        **{word: (0, value) for word, value in words.items()},
    }
    assert (tree.search["visits"], tree.search["value"]) == (4, pytest.approx(1.6 / 4))
    assert (tree.search["stop"], tree.search["successes"], tree.tokens) == ("exhausted", 1, 8)


@pytest.mark.parametrize(("exploration", "third"), [(0.5, "aba"), (1.0, "ba")])
def test_the_bonus_for_few_visits_follows_its_formula(exploration, third):
    # After two expansions, a leads by 0.2 in value, and b by sqrt(ln 3) * (1 - sqrt(1/2)) = 0.307.
    tree = searched({"aa": 0.2}, mcts=TWO | {"iterations": 3, "exploration": exploration})
    assert third in by_word(tree) and len(tree.turns) == 6


def likes_b(task, episode):
    return episode.steps.count("b") / len(episode.steps)


def test_a_process_reward_steers_and_its_threshold_prunes():
    steered = searched({}, process_reward=likes_b, mcts=TWO | {"iterations": 3, "alpha": 1})
    assert set(by_word(steered)) == {"a", "b", "ba", "bb", "bba", "bbb"}
    pruned = searched({}, turns=2, process_reward=likes_b, process_threshold=0.5, mcts=TWO)
    assert set(by_word(pruned)) == {"a", "b", "ba", "bb"}


def test_playouts_are_greedy_start_at_their_depth_and_stop_at_their_limits():
    settings = {"children": 2, "iterations": 2, "playout_from": 2, "playout_depth": 3}
    tree = searched({"abaa": 1.0}, mcts=settings)
    assert set(by_word(tree, playouts=True)) == {"aaa", "aaaa", "aaaaa", "aba", "abaa"}
    assert [by_word(tree)[word].search["value"] for word in ("aa", "ab", "a")] == [0, 1, 1]
    summary = summarize([tree])
    assert [summary[n] for n in ("episodes", "failed", "solved", "tokens_sampled")] == [1, 0, 1, 9]
    assert searched({"abaa": 1.0}, mcts=settings | {"playout_tokens": 1}).tokens == 6


def all_words(length, value):
    return {f"{n:0{length}b}".translate({48: "a", 49: "b"}): value for n in range(2**length)}


@pytest.mark.parametrize(
    ("words", "options", "stop", "iterations"),
    [
        (all_words(4, 1.0), {"mcts": {"playout_from": 1, "playout_depth": 5}}, "too easy", 2),
        (all_words(4, 0.0), {"mcts": {"playout_from": 1, "playout_depth": 5}}, "too hard", 2),
        (all_words(2, 0.0), {}, "exhausted", 3),
        (all_words(2, 0.0), {"mcts": {"terminals": 2}}, "enough terminals", 2),
        ({"ab": 1.0}, {"mcts": {"successes": 1}}, "solved", 2),
        ({}, {"mcts": {"iterations": 7}}, "iteration limit", 7),
        ({}, {"token_budget": 5}, "token budget", 3),
    ],
)
def test_each_stop_reason(words, options, stop, iterations):
    tree = searched(words, **options | {"mcts": TWO | options.get("mcts", {})})
    assert (tree.search["stop"], tree.search["iterations"]) == (stop, iterations)
    assert tree.tokens <= options.get("token_budget", 99)


def test_a_search_that_ends_no_episode_has_not_solved_its_task():
    trees = [searched({}, mcts=TWO | {"iterations": 1}), searched({"a": 1.0}, turns=2, mcts=TWO)]
    assert summarize(trees)["solved"] == 0.5


def test_the_best_of_wrong_siblings_is_not_right():
    tree = searched({"a": 0.1, "b": 0.2}, mcts=TWO)
    assert tree.search["successes"] == 0 and not tree.search["chosen_success"]


class Parallel(Letters):
    """Its calls end in the reverse of their order."""

    draws_distinct = False

    def __init__(self, letters):
        self.letters = list(letters)

    async def act(self, path, inputs, ask):
        letter = self.letters.pop(0)
        await asyncio.sleep(0.01 * len(self.letters))
        if letter == "!":
            raise ConnectionError("down")
        return Turn(message={"role": "assistant", "content": letter}, hosted_tokens=2)


def test_one_failed_request_of_three_leaves_the_others_on_their_own_nodes():
    tree = searched({"a": 1.0, "c": 0.5}, Parallel("a!c"), mcts={"children": 3})
    assert [(t.text, t.score and t.score.value) for t in tree.turns] == [
        ("a", 1),
        ("", None),
        ("c", 0.5),
    ]
    assert "sampling failed: ConnectionError" in tree.turns[1].error


def test_equal_steps_merge_and_their_tokens_still_count():
    tree = searched({"a": 1.0, "b": 0.0}, Parallel("aba"), mcts={"children": 3})
    assert (list(by_word(tree)), tree.tokens) == (["a", "b"], 6)


class Bag(Spelling):
    def state_key(self):
        return "".join(sorted(self.word))


def test_equal_states_merge():
    tree = searched({}, env=Bag, turns=3, mcts=TWO)
    assert sorted("".join(sorted(word)) for word in by_word(tree) if len(word) == 2) == [
        "aa",
        "ab",
        "bb",
    ]
    assert tree.search["tokens_merged"] == 1


class Counted(Spelling):
    log: ClassVar[list] = []

    def reset(self, task, seed):
        self.log.append("reset")
        return super().reset(task, seed)

    def close(self):
        self.log.append("close")


class Forking(Counted):
    def fork(self):
        self.log.append("fork")
        return copy.copy(self)


def test_forking_and_replaying_give_one_tree_and_close_all_that_they_open():
    trees = []
    for env in (Forking, Counted):
        Counted.log.clear()
        trees.append(
            searched({"aba": 1.0}, env=env, turns=5, mcts={"children": 2, "iterations": 6})
        )
        opened = Counted.log.count("reset") + Counted.log.count("fork")
        assert Counted.log.count("close") == opened > 6
        assert (Counted.log.count("reset") == 1) == (env is Forking)
    assert trees[0] == trees[1]


def test_an_environment_that_does_not_repeat_is_told_to_fork():
    class Restless(Spelling):
        calls = 0

        def step(self, message):
            Restless.calls += 1
            return Step(str(Restless.calls))

    tree = searched({}, env=Restless, mcts=TWO)
    assert all("needs fork()" in episode.error for episode in tree.episodes()) and tree.episodes()


def test_a_ranking_reward_steers_in_place_of_the_verdicts():
    def backwards(task, episode):
        return Score(float(episode.reply == "b"))

    tree = searched({"a": 1.0, "b": 0.0}, rank_by=backwards, mcts=TWO)
    assert [turn.search["value"] for turn in tree.turns] == [0, 1]
    assert (tree.search["kept"], tree.search["chosen_success"]) == ([1], False)


def test_a_beam_goes_on_with_its_best_steps_only():
    options = {"search": "beam", "process_reward": likes_b, "beam": {"width": 2, "children": 3}}
    tree = searched({"bbb": 1.0}, turns=3, **options)
    parents = {word[:-1] for word in by_word(tree)}
    assert parents == {"", "b", "a", "bb", "ba"} and tree.search["chosen_success"]


def test_a_search_a_thousand_deep_and_a_tree_of_ten_thousand_nodes_save_and_load(tmp_path):
    settings = {"children": 1, "playout_from": 1, "playout_depth": 999, "iterations": 1}
    deep = searched({"a" * 1000: 1.0}, turns=1000, mcts=settings)
    wide = Tree(Task("wide", "q"), search={"stop": "exhausted"})
    for index in range(10_000):
        wide.add(Turn(parent=(index - 1) // 3 if index else None, search={"visits": index}))
    (tmp_path / "trees.jsonl").write_text(f"{dump_tree(deep)}\n{dump_tree(wide)}\n")
    assert list(read_trees(tmp_path / "trees.jsonl")) == [deep, wide]
    assert len(deep.episodes()[0].turns) == 1000 and deep.episodes()[0].success
