import pytest
from hypothesis import given
from hypothesis import strategies as st

from ramet import BrokenTask, InputError
from ramet.rewards import Gsm8kReward, judge

REWARD, TORCHRL = Gsm8kReward(), Gsm8kReward("torchrl")


@pytest.mark.parametrize(
    ("reply", "gold"),
    [
        ("<think>3 < 5 & <<2+3=5>></think><answer>5</answer>", 5),
        ("<answer> 5 </answer>", 5),
        ("<answer>5.0</answer>", 5),
        ("\n<think>x</think>\n<answer>5</answer>", 5),
        ("sum</think>5", 5),
        ("<answer>4</answer> no, <answer>5</answer>", 5),
        ("<answer>2 + 3 = 5</answer>", 5),
        ("She makes $70,000.", 70000),
        ("#### 1000", "1,000"),
        ("#### 1250.5", "1.250,5"),
        ("#### 0.125", "0,125"),
        ("\\boxed{10000}", "10{,}000"),
        ("\\boxed{\\$18.00}", "so 9 * 2 = 18\n#### 18"),
        ("\\boxed{\\frac{1}{2}}", 0.5),
        ("It drops to -3 degrees.", -3),
        ("That leaves 10-3", 3),
        ("The answer is 5, as 2 and 3 were added.", 5),
        ("So he has **5** apples after 2 days.", 5),
        ("#### 1. Add them\n2 and 3 make 5", 5),
        ("The area is 5 m^2.", 5),
    ],
)
def test_right(reply, gold):
    assert judge(REWARD, reply, answer=gold).success


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "<think>it is 5",
        "<think>#### 5</think>I cannot say.",
        "<answer>150</answer>",
        "<answer>-5</answer>",
        "<answer>0.5</answer>",
        "<answer>5</answer> no, <answer>4</answer>",
        "<answer>4 or 5</answer>",
        "<answer>1 2 3 4 5</answer>",
        "<answer>none</answer> 5",
        "\\boxed{5^2}",
        "\\boxed{5/0}",
    ],
)
def test_wrong(reply):
    assert not judge(REWARD, reply, answer=5).success


@pytest.mark.parametrize("reward", [REWARD, TORCHRL])
@pytest.mark.parametrize("reply", ["", "<think>", "<think>hm <answer>5</answer>"])
def test_nothing_is_paid_for_an_empty_reply_or_an_unclosed_thought(reward, reply):
    assert judge(reward, reply, answer=5).value == 0


def test_a_tools_output_is_not_the_answer():
    said = [("user", "?"), ("assistant", "calc"), ("tool", "#### 5"), ("assistant", "Done.")]
    history = [{"role": role, "content": text} for role, text in said]
    assert not judge(REWARD, history, answer=5).success
    assert not judge(REWARD, history[:3], answer=5).success


@pytest.mark.parametrize(
    ("reward", "reply", "value"),
    [
        (REWARD, "#### 5", 1.1),
        (REWARD, "5", 1),
        (REWARD, "#### 4", 0.1),
        (Gsm8kReward(correct=2, format=0, think_block=0.5), "<think>a</think>#### 5", 2.5),
        (TORCHRL, "<think>a</think><answer>5</answer>", 100),
        (TORCHRL, "<think>a</think><answer>150</answer>", 10),
        (TORCHRL, "<think>a</think><answer>5 or 6</answer>", 20),
        (TORCHRL, "<answer>5</answer><answer>4</answer>", 30),
        (TORCHRL, "<answer>4</answer><answer>5</answer>", 90),
        (TORCHRL, "#### 5", 0),
    ],
)
def test_the_value_is_the_weighted_parts(reward, reply, value):
    assert judge(reward, reply, answer=5).value == pytest.approx(value)


@given(
    st.decimals(-(10**9), 10**9, places=2),
    st.sampled_from(["{:,}", "{}", "{:.4f}"]),
    st.sampled_from(["#### N", "<answer>N</answer>", "\\boxed{N}", "So it is N.", "A: N eggs"]),
    st.text("0123456789 .,+=\nabc", max_size=40),
)
def test_any_number_is_read_back_after_any_working(number, style, ending, working):
    reply = f"{working}\n" + ending.replace("N", style.format(number))
    assert judge(REWARD, reply, answer=str(number)).success
    assert not judge(REWARD, reply, answer=str(number + 1)).success


@pytest.mark.parametrize("gold", ["five", "#DIV/0!", "12:30", "2024-01-05", "4 or 5", "70.000"])
def test_a_gold_that_is_not_one_clear_number_breaks_the_task(gold):
    with pytest.raises(BrokenTask, match=r"not a number|ambiguous"):
        judge(REWARD, "5", answer=gold)


def test_a_misspelt_weight_is_named():
    with pytest.raises(InputError, match="Did you mean 'format'"):
        Gsm8kReward(fromat=1)
