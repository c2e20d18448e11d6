import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ramet import Episode, InputError, Score, Task, Tree, Turn, read_trees
from ramet.core.message import as_messages, clip, split_reasoning
from ramet.core.sampling import Sampling
from ramet.core.score import as_score, total
from ramet.core.store import dump_tree, load_tree

IDS = st.lists(st.integers(0, 3), max_size=4)


@st.composite
def trees(draw):
    """A tree, and each turn's sequence as it was put together while the tree grew."""
    tree, sequences = Tree(Task("t", draw(st.text()), {"answer": [1, None]})), []
    for index in range(draw(st.integers(1, 8))):
        parent = draw(st.none() | st.integers(0, index - 1)) if index else None
        before = [] if parent is None else sequences[parent]
        keep, context, sampled = draw(st.integers(0, len(before))), draw(IDS), draw(IDS)
        turn = Turn(
            parent=parent,
            keep=keep,
            context_ids=context,
            sampled_ids=sampled,
            logprobs=[-0.25] * len(sampled),
            inputs=as_messages(draw(st.sampled_from(["a", "b"]))),
            message={"role": "assistant", "content": draw(st.text())},
            sampling=Sampling(top_k=draw(st.none() | st.just(3)), stop=(";",), end_ids=(2,)),
            score=draw(st.none() | st.just(Score(0.5, False, {"part": 0.5}, "why"))),
        )
        tree.add(turn)
        sequences.append(before[:keep] + context + sampled)
    return tree, sequences


@given(trees())
def test_a_sequence_is_the_kept_part_of_the_parents_then_context_then_sample(pair):
    tree, sequences = pair
    assert [tree.sequence(i) for i in range(len(tree.turns))] == sequences


@given(trees())
def test_episodes_run_from_a_root_to_a_leaf_and_cover_every_turn(pair):
    tree = pair[0]
    episodes = tree.episodes()
    assert all(episode.turns[0].parent is None for episode in episodes)
    assert {id(t) for e in episodes for t in e.turns} == set(map(id, tree.turns))
    inner = {id(t) for e in episodes for t in e.turns[:-1]}
    assert not inner & {id(e.turns[-1]) for e in episodes}


@given(trees(), trees())
def test_grafting_keeps_every_sequence(first, second):
    first[0].graft(second[0])
    assert [first[0].sequence(i) for i in range(len(first[0].turns))] == first[1] + second[1]


@given(trees())
def test_a_tree_survives_storage(pair):
    line = dump_tree(pair[0])
    assert line.isascii() and "\n" not in line
    assert load_tree(json.loads(line)) == pair[0]


def test_a_half_written_last_line_is_left_out_but_a_damaged_one_is_named(tmp_path):
    line, file = dump_tree(Tree(Task("t", "q"), [Turn()])), tmp_path / "trees.jsonl"
    file.write_text(f"{line}\n{line[:30]}")
    assert len(list(read_trees(file))) == 1
    file.write_text(f"{line[:30]}\n{line}\n")
    with pytest.raises(InputError, match="line 1"):
        list(read_trees(file))


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"format": 99}\n')
    with pytest.raises(InputError, match="upgrade"):
        list(read_trees(tmp_path))


def test_an_episode_from_messages_gives_them_back():
    roles = ["system", "user", "assistant", "tool", "assistant", "tool"]
    messages = [{"role": role, "content": str(i)} for i, role in enumerate(roles)]
    episode = Episode.of(messages)
    assert (episode.messages, episode.reply) == (messages, "4")


@pytest.mark.parametrize("value", [math.nan, math.inf, None, "1", Score(math.nan)])
def test_a_reward_must_be_a_finite_number(value):
    with pytest.raises(ValueError, match="finite"):
        as_score(value)


def test_a_verdict_outranks_the_size_of_the_reward():
    assert total([Score(0.5), Score(0.5)]).success
    assert not total([Score(0.5)]).success
    assert not total([Score(5.0, False), Score(0.0)]).success


@pytest.mark.parametrize(
    ("text", "parts"),
    [("<think>a</think> b", ("a", "b")), ("a</think>b", ("a", "b")), ("<think>a", ("a", ""))],
)
def test_reasoning_is_told_from_the_answer(text, parts):
    assert split_reasoning(text) == parts


def test_clipping_counts_characters_not_bytes():
    assert clip("日本語です", 3) == "日本語\n[cut: 2 more characters]"
    assert clip("日本語", 3) == "日本語"
