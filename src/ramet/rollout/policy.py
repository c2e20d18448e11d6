"""Messages in, a recorded turn out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ramet.core.errors import InputError
from ramet.core.message import Message
from ramet.core.sampling import Sampling
from ramet.core.tree import Tree, Turn
from ramet.engines.engine import Engine
from ramet.rollout.history import window
from ramet.rollout.renderer import Prompt, Renderer


class ContextFull(InputError):
    def __init__(self, length: int, limit: int) -> None:
        super().__init__(
            f"the prompt has {length:,} tokens, which leaves no room in a context of {limit:,}"
        )


@dataclass(frozen=True)
class Policy:
    engine: Engine
    renderer: Renderer
    sampling: Sampling
    max_context: int
    history: int | None = None
    """How many earlier turns the model is shown. `None` is all of them."""

    def prompt(self, tree: Tree, parent: int | None, inputs: list[Message]) -> Prompt:
        earlier = [] if parent is None else [tree.turns[i] for i in tree.path(parent)]
        return self.renderer.render(window(earlier, inputs, self.history), opens=not earlier)

    async def act(
        self,
        tree: Tree,
        parent: int | None,
        inputs: list[Message],
        seed: int,
        choices: Sequence[str] = (),
    ) -> Turn:
        """Reply to `inputs`, which follow turn `parent`. The caller adds the turn to the tree."""
        prompt = self.prompt(tree, parent, inputs)
        room = self.max_context - len(prompt.ids)
        if room < 1:
            raise ContextFull(len(prompt.ids), self.max_context)

        params = replace(
            self.sampling,
            max_new_tokens=min(self.sampling.max_new_tokens, room),
            stop=self.renderer.stop,
            end_ids=self.renderer.end_ids,
            seed=seed,
            choices=self.renderer.choices(choices, opens=parent is None) if choices else (),
        )
        completion = await self.engine.sample(prompt.ids, params, self.renderer.stop_check())
        keep = 0 if parent is None else _shared(tree.sequence(parent), prompt.ids)
        return Turn(
            parent=parent,
            inputs=inputs,
            message=self.renderer.parse(prompt.prefill_ids, completion.ids, completion.finish),
            keep=keep,
            context_ids=prompt.ids[keep:],
            prefill_ids=prompt.prefill_ids,
            sampled_ids=completion.ids,
            logprobs=completion.logprobs,
            entropies=completion.entropies,
            candidates=completion.candidates,
            sampling=params,
            version=completion.version,
            finish=completion.finish,
        )


def _shared(a: list[int], b: list[int]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
