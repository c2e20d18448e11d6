"""Tasks compared by their wording alone, which needs no gold and no model."""

import heapq
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from ramet.core.task import Task


def words(task: Task) -> list[str]:
    """Those at the end of its prompt, where the question is. All numbers are one word."""
    return re.findall(r"\w+", re.sub(r"\d+", "0", task.prompt[-2000:].casefold()))


def overlap(first: frozenset[str], second: frozenset[str]) -> float:
    """The Jaccard index: the share of all their words that both have."""
    shared = len(first & second)
    return shared and shared / (len(first) + len(second) - shared)


def most_varied_first(tasks: list[Task]) -> Iterator[Task]:
    """Each next task covers the most words and word pairs that those before it have not.

    A phrase counts once for each task that has it, so common kinds of question come first.
    """
    phrases = [{*own, *pairwise(own)} for own in map(words, tasks)]
    uncovered = Counter(phrase for own in phrases for phrase in own)

    def gain(index: int) -> int:
        return sum(uncovered[phrase] for phrase in phrases[index])

    queue = sorted((-gain(index), index) for index in range(len(tasks)))
    while queue:
        stale, index = heapq.heappop(queue)
        # Gains only fall, so a task whose gain has not is still the best.
        if gain(index) < -stale:
            heapq.heappush(queue, (-gain(index), index))
            continue
        for phrase in phrases[index]:
            uncovered[phrase] = 0
        yield tasks[index]
