"""The work that both trainers are given: the same prompts, token counts and rewards."""

import zlib

from transformers import PreTrainedTokenizerBase

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS, SAMPLES, PROMPT_TOKENS, NEW_TOKENS = 8, 8, 140, 48
LEARNING_RATE = 1e-6

SCHEMA = """\
CREATE TABLE customers (id INTEGER, name TEXT, city TEXT, country TEXT, age INTEGER, email TEXT);
CREATE TABLE products (id INTEGER, name TEXT, category TEXT, price REAL, stock INTEGER);
CREATE TABLE orders (id INTEGER, customer_id INTEGER, product_id INTEGER, quantity INTEGER,
  status TEXT);
Write one SQLite query that answers the question."""
QUESTIONS = (
    "How many customers older than {n} live in the city of Paris?",
    "List the names of all the products that cost under {n} dollars.",
    "What is the average price of products with stock above {n} units?",
    "Which customers have placed an order for more than {n} items at once?",
    "Count the orders that were placed by the customer with id {n} so far.",
    "Show the city and the age of the customer whose id is {n}.",
    "Find the total quantity ordered of the product with the id {n}.",
    "Give the categories that hold more than {n} different products in total.",
)


def prompts(tokenizer: PreTrainedTokenizerBase) -> list[list[dict[str, str]]]:
    """One chat a task, each exactly `PROMPT_TOKENS` long once templated.

    Questions are padded at their end, so the padding is never part of the shared prefix.
    """
    chats = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": f"{SCHEMA}\n\n{question.format(n=20)}"}]
        while (length := _length(tokenizer, chat)) < PROMPT_TOKENS:
            chat[0]["content"] += " please"
        if length != PROMPT_TOKENS:
            raise SystemExit(f"a prompt has {length} tokens under this tokenizer, not 140")
        chats.append(chat)
    return chats


def reward(reply: str) -> float:
    """A hash of the reply, so that every group has spread and none can be skipped."""
    return zlib.crc32(reply.encode()) / 2**32


def _length(tokenizer: PreTrainedTokenizerBase, chat: list[dict[str, str]]) -> int:
    return len(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
