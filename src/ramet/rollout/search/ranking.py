"""Picking from a tree's episodes, by a reward or by a vote. It needs no model that samples."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, partial

from ramet.core.errors import describe
from ramet.core.task import Task
from ramet.core.tree import Reward, Tree
from ramet.rollout.search.search import judged


@dataclass(frozen=True)
class Ranking:
    keep: int = 1
    reward: Reward | None = None
    """Without it or a vote, episodes are ranked by their own verdicts."""
    answer_of: Callable[[Task, str], Hashable] | None = None
    """For a vote: what a reply answers, or `None` to abstain."""
    drop_easy: float | None = None
    timeout: float | None = None

    async def __call__(self, tree: Tree) -> Tree:
        """Notes the best leaves, best first, as `tree.search["kept"]`."""
        leaves = [leaf for leaf in tree.leaves() if tree.turns[leaf].score]
        right = sum(tree.episode(leaf).success for leaf in leaves)
        if self.reward:
            await asyncio.gather(*(self._judge(tree, leaf, self.reward) for leaf in leaves))
            leaves = [leaf for leaf in leaves if "rank" in tree.turns[leaf].search]
            leaves.sort(key=lambda leaf: -tree.turns[leaf].search["rank"])
        if self.answer_of:
            # Off the loop, as finding an answer may mean running a query.
            replies = {leaf: tree.episode(leaf).reply for leaf in leaves}
            answer_of = cache(partial(self.answer_of, tree.task))
            answers = await asyncio.to_thread(
                lambda: {leaf: answer_of(reply) for leaf, reply in replies.items()}
            )
            votes = Counter(answer for answer in answers.values() if answer is not None)
            order = {answer: place for place, (answer, _) in enumerate(votes.most_common())}
            leaves.sort(key=lambda leaf: order.get(answers[leaf], len(order)))
        elif not self.reward:
            leaves = by_verdict(tree, leaves)

        tree.search["kept"] = leaves[: self.keep]
        tree.search["chosen_success"] = bool(leaves) and tree.episode(leaves[0]).success
        if self.drop_easy and leaves and right >= self.drop_easy * len(leaves):
            tree.search |= {"kept": [], "stop": "too easy"}
        return tree

    async def _judge(self, tree: Tree, leaf: int, reward: Reward) -> None:
        notes = tree.turns[leaf].search
        try:
            if "rank" not in notes:
                score = await judged(reward, tree.task, tree.episode(leaf), self.timeout)
                notes["rank"] = score.value
        except Exception as error:
            tree.search["error"] = f"the ranking reward failed: {describe(error)}"


def by_verdict(tree: Tree, leaves: list[int]) -> list[int]:
    """Successes first, then by reward, then the shortest."""

    def rank(leaf: int) -> tuple[bool, float, int]:
        score, path = tree.turns[leaf].score, tree.path(leaf)
        assert score
        return not score.success, -score.value, sum(tree.turns[index].tokens for index in path)

    return sorted(leaves, key=rank)


def best(tree: Tree, keep: int = 1, *, right_only: bool = True) -> list[int]:
    """The leaves to learn from. Being the best of a tree does not make one right."""
    leaves = tree.search.get("kept")
    if leaves is None:
        leaves = by_verdict(tree, [leaf for leaf in tree.leaves() if tree.turns[leaf].score])[:keep]
    return [leaf for leaf in leaves if not right_only or tree.episode(leaf).success]
