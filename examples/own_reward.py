"""Train on your own tasks with your own reward: here, answers of at most five words.

    python examples/own_reward.py

The same reward from the command line, on a file with `prompt` and `answer` columns:

    ramet train --model HuggingFaceTB/SmolLM2-135M-Instruct --data capitals.csv \
        --reward examples/own_reward.py:short_and_right
"""

import ramet
from ramet import Episode, Score, Task

CAPITALS = """France Paris, Spain Madrid, Italy Rome, Germany Berlin, Japan Tokyo, Egypt Cairo,
Peru Lima, Kenya Nairobi, Norway Oslo, Greece Athens, Cuba Havana, Poland Warsaw, China Beijing,
Russia Moscow, Ireland Dublin, Austria Vienna, Sweden Stockholm, Portugal Lisbon, Canada Ottawa,
Thailand Bangkok, Hungary Budapest, Finland Helsinki, Denmark Copenhagen, Iran Tehran"""


def short_and_right(task: Task, episode: Episode) -> Score:
    right = task.data["answer"].lower() in episode.reply.lower()
    words = len(episode.reply.split())
    # Brevity is paid by degrees, so that replies can be ranked before any is short.
    parts = {"right": float(right), "brevity": right * min(1.0, 5 / max(words, 1))}
    return Score(sum(parts.values()), success=right and words <= 5, parts=parts)


def main(**options: object) -> dict:
    pairs = (pair.split() for pair in CAPITALS.split(","))
    tasks = [{"prompt": f"Name the capital of {land}.", "answer": city} for land, city in pairs]
    settings = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "held_out": 8,
        "max_new_tokens": 16,
        "tasks_per_step": 4,
        "steps": 12,
        "lr": 3e-5,
    }
    return ramet.train(data=tasks, reward=short_and_right, **settings | options)


if __name__ == "__main__":
    main()
