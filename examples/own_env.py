"""Train in your own environment, over several turns: guess a digit from "higher" and "lower".

    python examples/own_env.py

From the command line, it is `--env examples/own_env.py:GuessTheDigit`.
"""

import random
import re

import ramet
from ramet import Message, Score, Step, Task


class GuessTheDigit(ramet.Env):
    def reset(self, task: Task, seed: int) -> str:
        # A group shares its seed, so its episodes play the same game and can be compared.
        self.secret = random.Random(seed).randint(1, 5)
        return "I am thinking of a number from 1 to 5. Guess it."

    def step(self, message: Message) -> Step:
        guess = re.search(r"\b[1-5]\b", message["content"])
        if not guess:
            return Step("Guess a number from 1 to 5.", reward=-0.2)
        if int(guess[0]) == self.secret:
            return Step(reward=Score(1.0, success=True), done=True)
        return Step("Higher." if int(guess[0]) < self.secret else "Lower.", reward=-0.05)


def main(**options: object) -> dict:
    settings = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "held_out": 50,
        "prefill": "My guess is",
        "max_turns": 3,
        "max_new_tokens": 2,
        "steps": 20,
        "lr": 2e-5,
    }
    # The environment writes the prompt, so a task needs only an id, which its seed comes from.
    games = [{"id": f"game-{number}"} for number in range(500)]
    return ramet.train(data=games, env=GuessTheDigit, **settings | options)


if __name__ == "__main__":
    main()
