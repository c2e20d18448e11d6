from concurrent.futures import ThreadPoolExecutor

import pytest

from ramet import BrokenTask
from ramet.rewards import MathReward, judge

REWARD = MathReward()


@pytest.mark.parametrize(
    ("reply", "gold", "right"),
    [
        (r"\boxed{0.5}", r"\frac{1}{2}", True),
        (r"\boxed{\dfrac{\sqrt2}{2}}", r"\frac{1}{\sqrt{2}}", True),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", True),
        (r"\boxed{10000}", "10{,}000", True),
        (r"\boxed{\left(3, \frac{\pi}{2}\right)}", r"(3,\pi/2)", True),
        (r"<answer>$2\sqrt{3}$</answer>", r"\sqrt{12}", True),
        (r"So the answer is $\frac{10}{2}$.", 5, True),
        ("#### 5", r"It follows that $\boxed{5}$.", True),
        (r"\boxed{4} no, \boxed{5}", 5, True),
        (r"\boxed{Evelyn}", r"\text{Evelyn}", True),
        (r"\boxed{5} no, \boxed{4}", 5, False),
        (r"\boxed{(1, 2)}", "(2, 1)", False),
        (r"\boxed{[1, 2)}", "[1, 2]", False),
        (r"\boxed{4, 5}", 5, False),
        (r"\boxed{0.33}", r"\frac{1}{3}", False),
        (r"\boxed{on}", r"\text{no}", False),
        (r"<think>\boxed{5}</think>I give up.", 5, False),
        (r"5 is close, so \boxed{", 5, False),
        ("", 5, False),
    ],
)
def test_answers_are_compared_as_mathematics(reply, gold, right):
    assert judge(REWARD, reply, answer=gold).success is right


def test_an_answer_that_never_ends_is_wrong_and_flagged_and_the_next_is_judged():
    reward = MathReward(timeout=0.5)
    score = judge(reward, r"\boxed{9^{9^{9^9}}}", answer=5)
    assert (score.success, score.value, score.parts["timed_out"]) == (False, 0, 1)
    assert judge(reward, r"\boxed{2+3}", answer=5).success


def test_a_gold_that_never_ends_breaks_the_task():
    with pytest.raises(BrokenTask, match="cannot be checked"):
        judge(MathReward(timeout=0.5), r"\boxed{5}", answer="9^{9^{9^9}}")


def test_it_works_off_the_main_thread():
    def right(n):
        return judge(REWARD, rf"\boxed{{\frac{{{n}}}{{7}}}}", answer=5).success

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(right, range(33, 38))) == [False, False, True, False, False]
