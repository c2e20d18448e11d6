"""The warnings of a run whose reward is exploited, or whose replies collapse."""

import random

import pytest

from ramet import Score, Task, Tree, Turn
from ramet.runs.health import RewardHacking, Signal

RISING = [0.1, 0.12, 0.3, 0.4, 0.5, 0.6, 0.8, 0.81, 0.8]


def warns(rewards, *evaluations):
    rows = [{"sft_step": 1}, *({"step": n, "reward": r} for n, r in enumerate(rewards, 1))]
    names = ("set", "step", "success")
    watch, found = RewardHacking(), [dict(zip(names, row, strict=True)) for row in evaluations]
    for _ in range(2):
        watch.note(rows, found)


@pytest.mark.parametrize(
    ("rewards", "evaluations", "count"),
    [
        (RISING, [("eval", 0, 0.2), ("eval", 9, 0.2)], 1),
        (RISING, [("eval", 0, 0.2), ("eval", 9, 0.5)], 0),
        (RISING, [("eval", 0, 1.0), ("eval", 9, 1.0)], 0),
        (RISING, [("eval", 0, 0.0), ("eval_sft", 0, 0.6), ("eval", 9, 0.5)], 1),
        (RISING, [("eval", 0, 0.9), ("validation", 1, 0.1), ("validation", 9, 0.3)], 0),
        (RISING[::-1], [("eval", 0, 0.2), ("eval", 9, 0.1)], 0),
    ],
)
def test_reward_that_rises_without_held_out_success_is_named_once(
    caplog, rewards, evaluations, count
):
    warns(rewards, *evaluations)
    assert len(caplog.messages) == count


@pytest.mark.parametrize("steps", [6, 12, 60])
def test_noise_is_seldom_taken_for_a_rise(caplog, steps):
    rng = random.Random(0)
    for _ in range(200):
        warns([rng.gauss(0.5, 0.1) for _ in range(steps)], ("eval", 0, 0.2), ("eval", steps, 0.2))
    assert len(caplog.messages) <= 6


@pytest.mark.parametrize(
    ("prompt", "reply", "count"), [("Q {}", "42", 1), ("Q {}", "A {}", 0), ("Pick an arm", "42", 0)]
)
def test_one_reply_to_different_prompts_is_named_once(caplog, prompt, reply, count):
    def tree(n):
        task, message = Task(n, prompt.format(n)), {"role": "assistant", "content": reply.format(n)}
        return Tree(task, [Turn(inputs=task.messages, message=message, score=Score(0, False))] * 4)

    signal = Signal()
    for step in range(5):
        signal.note([tree(4 * step + n) for n in range(4)], has_signal=True)
    assert sum("collapsed to one" in m and "'42'" in m for m in caplog.messages) == count


@pytest.mark.parametrize(("success", "steps", "count"), [(False, 1, 1), (True, 4, 0), (True, 5, 1)])
def test_a_lucky_first_step_is_not_taken_for_tasks_that_are_too_easy(caplog, success, steps, count):
    task, message = Task(0, "Q"), {"role": "assistant", "content": "A"}
    turn, signal = Turn(inputs=task.messages, message=message, score=Score(1, success)), Signal()
    for _ in range(steps):
        signal.note([Tree(task, [turn] * 4)], has_signal=False)
    assert sum("no signal" in message for message in caplog.messages) == count
