"""The work that ramet and its peers are given: the same prompts, token counts and rewards."""

import argparse
import json
import resource
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6
OBSERVATION = "That is not it yet. Try again."

SCHEMA = """\
CREATE TABLE customers (id INTEGER, name TEXT, city TEXT, country TEXT, age INTEGER, email TEXT);
CREATE TABLE products (id INTEGER, name TEXT, category TEXT, price REAL, stock INTEGER);
CREATE TABLE orders (id INTEGER, customer_id INTEGER, product_id INTEGER, quantity INTEGER,
  status TEXT);
Write one SQLite query that answers the question."""
QUESTIONS = (
    "How many customers older than 20 live in the city of Paris?",
    "List the names of all the products that cost under 20 dollars.",
    "What is the average price of products with stock above 20 units?",
    "Which customers have placed an order for more than 20 items at once?",
    "Count the orders that were placed by the customer with id 20 so far.",
    "Show the city and the age of the customer whose id is 20.",
    "Find the total quantity ordered of the product with the id 20.",
    "Give the categories that hold more than 20 different products in total.",
)

GENERATION = ("generate", "continuous", "continuous-graphs")
"""TRL's ways to sample without vLLM: `generate`, or continuous batching, with graphs or not."""

Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Shape:
    tasks: int
    samples: int
    prompt_tokens: int
    shared_tokens: int
    """How many of them all tasks begin with."""
    new_tokens: int
    """In each turn."""
    turns: int
    target: float
    """How many times as fast as TRL a step of GRPO is meant to be, in bfloat16."""


SHAPES = {
    "short": Shape(8, 8, 140, 113, 48, 1, 8),
    "schema": Shape(2, 8, 1000, 955, 64, 1, 15),
    "turns": Shape(2, 8, 140, 113, 16, 8, 6),
    "no-sharing": Shape(8, 2, 30, 3, 256, 1, 3),
}
METHODS = {
    "grpo": {},
    "lora": {"lora_rank": 16},
    "kl": {"kl": 0.04},
    "ppo-lora": {"algorithm": "ppo", "lora_rank": 16},
}
"""ramet's options for each way to train. TRL has all but the last."""


class Workload:
    """A `model` other than the usual is one of `random_model.py`, and gets prompts of its words."""

    def __init__(
        self,
        name: str,
        spider: str | None = None,
        scale: int = 1,
        model: str = MODEL,
        tasks: int = 0,
    ) -> None:
        self.shape, self.model = replace(SHAPES[name], tasks=tasks or SHAPES[name].tasks), model
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        count = self.shape.tasks * scale
        questions = [f"{n // 8}. " * (n > 7) + QUESTIONS[n % 8] for n in range(count)]
        if model != MODEL:
            # The template puts two tokens before them.
            shared = " ".join(f"w{n}" for n in range(self.shape.shared_tokens - 2))
            chats = [_user(f"{shared} w{1000 + n}") for n in range(count)]
        elif name == "schema":
            chats = [_user(text) for text in _spider(Path(spider or ""), self.tokenizer, count)]
        elif name == "no-sharing":
            # With a system message of its own, the template adds none that all would share.
            chats = [[{"role": "system", "content": text[:50]}, *_user("Go")] for text in questions]
        else:
            chats = [
                _user(f"{SCHEMA}\n\n{text[:58]}" if scale > 1 else f"{SCHEMA}\n\n{text}")
                for text in questions
            ]
        self.chats = [self._padded(chat) for chat in chats]
        self.prompts = [self.ids(chat) for chat in self.chats for _ in range(self.shape.samples)]
        """A row for each episode."""
        between = f"<|im_end|>\n<|im_start|>user\n{OBSERVATION}<|im_end|>\n<|im_start|>assistant\n"
        self.between: list[int] = self.tokenizer.encode(between)

    def ids(self, chat: Chat) -> list[int]:
        return self.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=False
        )

    def played(self, generate) -> tuple[list[list[int]], list[int]]:
        """Each episode's ids after its prompt, and which were sampled. `generate` takes rows."""
        rows, mask = [list(prompt) for prompt in self.prompts], []
        for turn in range(self.shape.turns):
            rows = [row + self.between * (turn > 0) for row in rows]
            rows = [row + new for row, new in zip(rows, generate(rows), strict=True)]
            mask += [0] * len(self.between) * (turn > 0) + [1] * self.shape.new_tokens
        assert {len(row) for row in rows} == {self.shape.prompt_tokens + len(mask)}
        return [row[self.shape.prompt_tokens :] for row in rows], mask

    def _padded(self, chat: Chat) -> Chat:
        """At its end, so that the padding is never part of a shared prefix."""
        while (length := len(self.ids(chat))) < self.shape.prompt_tokens:
            chat[-1]["content"] += " please"
        assert length == self.shape.prompt_tokens, f"a prompt has {length} tokens"
        return chat


def reward(reply: object) -> float:
    """A hash of the reply, so that every group has spread and none can be skipped."""
    return zlib.crc32(str(reply).encode()) / 2**32


def arguments(about: str, line: list[str] | None = None) -> tuple[argparse.Namespace, Workload]:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("workload", choices=SHAPES)
    parser.add_argument("--method", choices=METHODS, default="grpo")
    parser.add_argument("--model", default=MODEL, help="or a folder from random_model.py")
    parser.add_argument("--steps", type=int, default=3, help="the first is a warm-up")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--spider", help="a folder with Spider's dev.json and tables.json")
    parser.add_argument("--micro-batch", type=int, default=8, help="a peer's, in episodes")
    parser.add_argument("--attention", default="sdpa", help="a peer's")
    parser.add_argument("--generation", choices=GENERATION, default="generate", help="TRL's")
    parser.add_argument("--scale", type=int, default=1, help="times as many tasks")
    parser.add_argument(
        "--tasks", type=int, default=0, help="in place of the workload's own number"
    )
    parser.add_argument("--reuse-mb", type=int, help="ramet's")
    parser.add_argument("--no-profile", action="store_true", help="ramet's waits for a GPU")
    args = parser.parse_args(line)
    return args, Workload(args.workload, args.spider, args.scale, args.model, args.tasks)


def report(**found: object) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"peak_bytes": peak} | found), flush=True)


def _user(text: str) -> Chat:
    return [{"role": "user", "content": text}]


def _spider(folder: Path, tokenizer: PreTrainedTokenizerBase, count: int) -> list[str]:
    """Two questions on each database, whose schema is cut to leave them room."""
    asked: dict[str, list[str]] = {}
    for row in json.loads((folder / "dev.json").read_text()):
        asked.setdefault(row["db_id"], []).append(row["question"])
    texts = []
    for db in json.loads((folder / "tables.json").read_text()):
        lines = []
        for number, table in enumerate(db["table_names_original"]):
            columns = zip(
                db["column_names_original"], db["column_types"], db["column_names"], strict=True
            )
            own = [
                f'  "{c}" {kind.upper()} NULL, -- {table}: {about}'
                for (t, c), kind, (_, about) in columns
                if t == number
            ]
            lines += [f"CREATE TABLE {table} (", *own, ");"]
        if db["db_id"] in asked and len(ids := tokenizer.encode("\n".join(lines))) >= 930:
            texts += [
                f"{tokenizer.decode(ids[:930])}\n\n{text}" for text in asked[db["db_id"]][:4:2]
            ]
    return texts[:count]
