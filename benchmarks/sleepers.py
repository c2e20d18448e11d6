"""512 episodes at once, of which one in ten sleeps at every step; and the cost of a long episode.

The exit status is 1 if the others wait for the sleepers, or if a late turn computes earlier ones.
"""

import argparse
import itertools
import sys
import tempfile
import time

import ramet
from ramet.engines.local.runner import TrieRunner

EPISODES, TURNS = 512, 3


def finishing_times(model: str, sleep: float) -> tuple[float, float]:
    """When the last episode that never sleeps ends, and when the last of all does."""
    starts, ends = [], {False: [0.0], True: [0.0]}

    class Dozy(ramet.Env):
        def reset(self, task: ramet.Task, seed: int) -> str:
            starts.append(time.perf_counter())
            self.sleeps = task.data["number"] % 10 == 0
            return "Say a colour."

        def step(self, message: ramet.Message) -> ramet.Step:
            time.sleep(sleep * self.sleeps)
            return ramet.Step("Another.")

        def close(self) -> None:
            ends[self.sleeps].append(time.perf_counter() - min(starts))

    evaluate(model, Dozy, [{"number": number} for number in range(EPISODES)], TURNS)
    return max(ends[False]), max(ends[True])


def turn_costs(model: str) -> tuple[list[int], int]:
    """The tokens that the engine computes in each of 20 turns, and the last one's context."""
    totals, runners = [0], []
    admit = TrieRunner.admit
    TrieRunner.admit = lambda self, stream: runners.append((self, stream)) or admit(self, stream)

    class Talk(ramet.Env):
        def reset(self, task: ramet.Task, seed: int) -> str:
            return "Say a colour."

        def step(self, message: ramet.Message) -> ramet.Step:
            totals.append(runners[-1][0].tokens_computed)
            return ramet.Step("Another.")

    evaluate(model, Talk, [{"number": 0}], 20)
    return [b - a for a, b in itertools.pairwise(totals)], len(runners[-1][1].tokens)


def evaluate(model: str, env: type, tasks: list[dict], turns: int) -> None:
    with tempfile.TemporaryDirectory() as out:
        size = {"max_turns": turns, "max_new_tokens": 2, "evaluation": {"temperature": 0.5}}
        summary = ramet.evaluate(model=model, env=env, data=tasks, out=out, quiet=True, **size)
    assert (summary["failed"], summary["turns"]) == (0, turns)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model

    alone, _ = finishing_times(model, 0)
    # So long that an episode which waited even once would take twice the time.
    others, sleepers = finishing_times(model, alone)
    print(f"With nobody asleep, {EPISODES} episodes of {TURNS} turns take {alone:.1f} s.")
    print(f"With a tenth asleep that long a step: the rest {others:.1f} s, all {sleepers:.1f} s.")
    costs, context = turn_costs(model)
    print(f"Turn 2 computes {costs[1]} tokens, and turn 20 computes {costs[19]} of its {context}.")
    return 0 if others < 1.5 * alone and costs[19] <= costs[1] + 2 else 1


if __name__ == "__main__":
    sys.exit(main())
