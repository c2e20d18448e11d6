import pytest
from hypothesis import given
from hypothesis import strategies as st

from ramet.data.sql.text import find_query, orders_rows, similarity

WRAPPERS = [
    "{}",
    "{};",
    "{}; That is all.",
    "```sql\n{}\n```",
    "Try this:\n```SQL\n{};\n```\nIt counts them.",
    "```sqlite\n{}\n```",
    "```\n{}\n```",
    "```sql {}```",
    "```sql\n{}",
    "<answer>{}</answer>",
    "<sql>{}</sql>",
    "<think>SELECT 0;</think>\n{}",
    "```sql\nSELECT 0\n```\nNo, better:\n```sql\n{}\n```",
    "```sql\nSELECT 0\n```\nFinal SQL query: {}",
    "Final SQL query:\n```sql\n{}\n```",
    "The query is:\n{}\n\nThis lists them.",
    "Use `{}` here.",
]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "query",
    [
        "SELECT name FROM sqlite_master WHERE sql LIKE '%mysql%'",
        "SELECT 'a;b', \"c\"\nFROM t",
        "WITH a AS (SELECT 1)\nSELECT * FROM a",
    ],
)
def test_the_query_is_found_unharmed(wrapper, query):
    assert find_query(wrapper.format(query)) == query


@given(st.sampled_from(WRAPPERS), st.text("ab ;-/*\n(é\"'", max_size=12))
def test_a_string_in_the_query_may_hold_anything(wrapper, text):
    query = "SELECT '{}' FROM t".format(text.replace("'", "''"))
    assert find_query(wrapper.format(query)) == query


@given(st.lists(st.sampled_from(["SELECT", " ", "```", "sql", ";", "'", "<answer>", "\n", "--"])))
def test_whatever_is_found_is_part_of_the_reply(pieces):
    reply = "".join(pieces)
    assert (find_query(reply) or "") in reply


@pytest.mark.parametrize("reply", ["", "I cannot select one.", "<think>SELECT 1", "```\nhi\n```"])
def test_no_query_is_none(reply):
    assert find_query(reply) is None


@pytest.mark.parametrize(
    ("query", "ordered"),
    [
        ("SELECT a FROM t ORDER\n BY a", True),
        ("SELECT a FROM (SELECT a FROM t ORDER BY a LIMIT 3)", False),
        ("SELECT rank() OVER (ORDER BY a) FROM t", False),
        ("SELECT 'order by' FROM t -- order by", False),
    ],
)
def test_only_the_outermost_order_by_orders_rows(query, ordered):
    assert orders_rows(query) is ordered


def test_similarity_is_the_f1_of_words_and_pairs():
    assert similarity("select  A", "SELECT a") == 1
    assert similarity("SELECT a", "SELECT b") == 2 * 1 / 8
