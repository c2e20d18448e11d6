"""A conversation that was written and not sampled, as a tree that can be trained on."""

from ramet.core.errors import InputError
from ramet.core.message import Message
from ramet.core.score import Score
from ramet.core.task import Task
from ramet.core.tree import Episode, Tree, sequence
from ramet.rollout.history import window
from ramet.rollout.policy import shared
from ramet.rollout.renderer import Renderer


def written_tree(
    task: Task, messages: list[Message], renderer: Renderer, turns_shown: int | None
) -> Tree:
    """Each reply in the context that the run would have sampled it in. Only replies get loss."""
    tree = Tree(task)
    for turn in Episode.of(messages).turns:
        assert turn.message
        try:
            history = window(tree.turns, turn.inputs, turns_shown)
            prompt = renderer.render(history, opens=not tree.turns)
            prompt, ids, finish = renderer.written(prompt, turn.message, opens=not tree.turns)
        except (InputError, IndexError) as error:
            raise InputError(
                f"{task.origin}: the conversation cannot be rendered: {error}"
            ) from error
        turn.keep = shared(sequence(tree.turns), prompt.ids)
        turn.context_ids, turn.prefill_ids = prompt.ids[turn.keep :], prompt.prefill_ids
        turn.sampled_ids, turn.logprobs, turn.finish = ids, [0.0] * len(ids), finish
        tree.add(turn)
    tree.turns[-1].score = Score(1.0, True)
    return tree


def longest_sequence(tree: Tree) -> int:
    """The most tokens that one of its calls holds, prompt and reply together."""
    return max(turn.keep + len(turn.context_ids) + len(turn.sampled_ids) for turn in tree.turns)
