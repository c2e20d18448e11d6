import pytest
from hypothesis import given
from hypothesis import strategies as st

from ramet import BrokenTask, Task
from ramet.rewards import IfEvalReward, instructions, judge
from ramet.rewards.prose import count_capital_words, count_sentences

ENGLISH = "the weather is very nice today and we are going to the park"
# instruction: (arguments, a reply that follows it, one that just fails to)
CASES = {
    "keywords:existence": ({"keywords": ["c++", "Go"]}, "C++ or go", "cc or go"),
    "keywords:frequency": (
        {"keyword": "a.", "frequency": 2, "relation": "at least"}, "A. a.", "a. ab"),
    "keywords:forbidden_words": ({"forbidden_words": ["cat"]}, "catalogue", "a Cat."),
    "keywords:letter_frequency": (
        {"letter": "#", "let_frequency": 2, "let_relation": "at least"}, "#a #b", "#aa bb"),
    "language:response_language": (
        {"language": "de"}, "Das Wetter ist heute sehr schön und warm", ENGLISH),
    "length_constraints:number_sentences": (
        {"num_sentences": 3, "relation": "less than"}, "Dr. Lee paid 3.50. Good!", "Go. No. Why?"),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb", "a *** *** b"),
    "length_constraints:number_words": (
        {"num_words": 3, "relation": "less than"}, "one two", "it's two"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"}, 'a\n\n"So, b', "So\n\nb"),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[a] [b]", "[a] [b\n]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "a\np. s. b", "a\nPS b"),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "* a\n - b", "* a\n**b**"),
    "detectable_format:constrained_response": ({}, "Well. My answer is no.", "my answer is no."),
    "detectable_format:number_highlighted_sections": (
        {"num_highlights": 2}, "*a* and **b**", "*a* and * *"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Part", "num_sections": 2}, "Part 1 a Part 2", "Part 1 a Part B"),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', "{'a': 1}"),
    "detectable_format:title": ({}, "<<Hello>> there", "<< >> there"),
    "combination:two_responses": ({}, "a ****** b", "a ****** a"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi."}, "say hi. Hi", "Hi. Say hi."),
    "startend:end_checker": ({"end_phrase": "Any more?"}, '"Done. any more?"', "Any more? No"),
    "startend:quotation": ({}, ' "a" ', '"'),
    "change_case:capital_word_frequency": (
        {"capital_frequency": 2, "capital_relation": "at least"}, "NASA, ESA go", "NASA-ESA Go"),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH.title()),
    "change_case:english_lowercase": ({}, ENGLISH, "das wetter ist heute sehr schön und warm"),
    "punctuation:no_comma": ({}, "a; b", "a, b"),
}  # fmt: skip


def task(*names, **changed):
    kwargs = [CASES[name][0] | changed for name in names]
    return Task("t", "?", {"instruction_id_list": list(names), "kwargs": kwargs})


def test_there_is_a_case_for_each_of_the_25_types():
    assert CASES.keys() == instructions.RULES.keys()
    assert len(CASES) == 25


@pytest.mark.parametrize("name", CASES)
def test_each_type_tells_a_reply_that_follows_it_from_one_that_does_not(name):
    _, good, bad = CASES[name]
    assert judge(IfEvalReward(), good, task(name)).success
    score = judge(IfEvalReward(), bad, task(name))
    assert not score.success
    assert score.reason.startswith(name) and "followed" not in score.reason
    assert judge(IfEvalReward(), " ", task(name)).value == 0


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("<<T>> fine", 1.0),
        ("Sure, here:\n<<T>> fine", 0.3 * 0.5 + 0.2 + 0.1),
        ("fine", 0.3 * 0.5 + 0.1 * 0.5),
        ("no, never", 0),
        ("<think>well, then</think><answer><<T>> fine</answer> bye, now", 1.0),
        ("<think><<T>></think>fine", 0.3 * 0.5 + 0.1 * 0.5),
    ],
)
def test_the_reward_follows_its_formula_on_the_answer_block(reply, value):
    both = task("punctuation:no_comma", "detectable_format:title")
    assert judge(IfEvalReward(), reply, both).value == pytest.approx(value)


def test_the_format_bonus():
    reward, one = IfEvalReward(format=0.5), task("punctuation:no_comma")
    assert judge(reward, "<think>a</think><answer>b</answer>", one).value == pytest.approx(1.5)
    assert judge(reward, "b", one).value == pytest.approx(1)


def test_a_short_reply_gets_the_same_language_every_time():
    found = set()
    for _ in range(60):
        instructions._detect.cache_clear()
        found.add(judge(IfEvalReward(), "ok si da", task("language:response_language")).reason)
    assert len(found) == 1


def test_null_padding_and_whole_floats_in_kwargs_are_accepted():
    padded = task("length_constraints:number_words", num_words=3.0, letter=None, keywords=None)
    assert judge(IfEvalReward(), "one two", padded).success


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({}, "instruction_id_list"),
        ({"instruction_id_list": ["punctuation:no_commas"]}, "Did you mean 'punctuation:no_comma'"),
        ({"instruction_id_list": ["keywords:existence"], "kwargs": [{}]}, "'keywords'"),
        ({"instruction_id_list": ["keywords:existence"], "kwargs": []}, "list of 1"),
    ],
)
def test_a_malformed_task_is_broken_not_wrong(data, cause):
    with pytest.raises(BrokenTask, match=cause):
        judge(IfEvalReward(), "a", **data)


WORD = st.sampled_from(["cats", "run", "far", "3.5", "Mr. Fox", "U.S. law", "NASA", "well-known"])


@given(
    st.lists(st.tuples(st.lists(WORD, max_size=5), st.sampled_from(".?!"), st.sampled_from(" \n")))
)
def test_sentences_and_capital_words_are_counted_as_they_were_written(sentences):
    text = "".join(f"We {' '.join(words)} today{mark}{gap}" for words, mark, gap in sentences)
    assert count_sentences(text) == len(sentences)
    assert count_capital_words(text) == text.count("NASA") + text.count("U.S.")


@given(st.text('*<>[]"\n -.#`{}aP', max_size=60))
def test_no_text_makes_a_rule_raise_and_strict_implies_loose(text):
    quick = [name for name in CASES if "language" not in name and "english" not in name]
    for verdict in IfEvalReward().verdicts(task(*quick), text):
        assert verdict.loose or not verdict.strict
