import pytest

from ramet import Score, Task, Tree, Turn
from ramet.core.sampling import Sampling
from ramet.learn.batch import make_batch
from ramet.learn.credit import by_turn, group_advantages, grpo


def leaf(reward, tokens=2, **fields):
    status = "failed" if reward is None else "done"
    fields = {"context_ids": [1], "status": status} | fields
    score = None if reward is None else Score(reward)
    return Turn(sampled_ids=[2] * tokens, logprobs=[-1.0] * tokens, score=score, **fields)


def tree(*turns):
    return Tree(Task("t", "q"), list(turns))


@pytest.mark.parametrize("kind", ["standardized", "centered", "leave-one-out"])
@pytest.mark.parametrize("rewards", [[0.7] * 8, [0.1 + 0.2, 0.3], [0.0, 0.0], [1.0]])
def test_equal_rewards_give_zeros(kind, rewards):
    assert group_advantages(rewards, kind) == [0.0] * len(rewards)


def test_each_advantage_follows_its_formula():
    assert group_advantages([0, 1, 2], "centered") == [-1, 0, 1]
    assert group_advantages([0, 2, 4]) == pytest.approx([-1, 0, 1], abs=1e-4)
    assert group_advantages([0] + [0.95] * 7, "leave-one-out")[0] == pytest.approx(-0.95)


def test_failed_episodes_are_in_no_baseline_and_get_no_loss():
    assert grpo(tree(leaf(1), leaf(None), leaf(None))) == {0: 0.0}
    assert grpo(tree(leaf(1), leaf(None), leaf(0)), "centered") == {0: 0.5, 2: -0.5}


def test_a_shared_turn_gets_loss_once_with_the_mean_of_its_episodes():
    root = Turn(context_ids=[1], sampled_ids=[7], logprobs=[-1.0])
    forked = tree(root, leaf(4, parent=0, keep=2), leaf(2, parent=0, keep=2), leaf(0))
    batch = make_batch([forked], lambda t: grpo(t, "centered"))
    assert [(s.ids.tolist(), s.advantage) for s in batch.samples] == [
        ([1, 7], 1.0),
        ([1, 7, 1, 2, 2], 2.0),
        ([1, 2, 2], -2.0),
    ]
    assert (batch.tokens, batch.tokens_flat) == (7, 13)


def test_masked_truncated_tokens_leave_the_denominator():
    group = tree(leaf(1, 15), leaf(0, 10), leaf(0, 5, status="truncated"))
    assert make_batch([group], grpo).tokens == 30
    assert make_batch([group], lambda t: grpo(t, mask_truncated=True)).tokens == 25


def test_a_group_with_no_signal_is_not_run_but_stays_in_the_denominator():
    batch = make_batch([tree(leaf(1), leaf(0)), tree(leaf(1), leaf(1))], grpo)
    assert (len(batch.samples), batch.tokens) == (2, 8)


def test_greedy_tokens_get_no_loss():
    batch = make_batch([tree(leaf(1, 3, sampling=Sampling(temperature=0)), leaf(0))], grpo)
    assert ([len(s.logprobs) for s in batch.samples], batch.tokens) == ([2], 2)


def test_by_turn_compares_discounted_returns_of_turns_that_saw_the_same():
    tree = Tree(Task("t"))

    def episode(*steps, bonus=0.0):
        parent = None
        for seen, reward in steps:
            inputs = [{"role": "user", "content": seen}]
            parent = tree.add(Turn(parent=parent, inputs=inputs, reward=reward))
        tree.turns[parent].score = Score(sum(reward for _, reward in steps) + bonus)

    episode(("A", 0), ("B", 0), bonus=1)  # Returns 0.5 and 1.
    episode(("A", 0), ("C", -1), ("B", 0))  # Returns -0.5, -1 and 0.
    # C came up once, so it is set against the other turn at its depth.
    expected = {0: 0.5, 1: 0.5, 2: -0.5, 3: -1, 4: -0.5}
    assert by_turn(tree, "centered", discount=0.5) == pytest.approx(expected)
