"""What every engine offers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from ramet.core.sampling import Sampling
from ramet.core.tree import Finish

StopCheck: TypeAlias = Callable[[list[int]], bool]
"""Whether the sampled ids now hold a stop string. Only the renderer knows text, so it makes one."""


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)
    """The sampled ids, with the end token if one was drawn."""
    logprobs: list[float] = field(default_factory=list)
    """Under the distribution that was drawn from: after temperature, top-k and top-p."""
    entropies: list[float] = field(default_factory=list)
    candidates: list[list[int]] | None = None
    finish: Finish = "length"
    version: int = 0

    def add(self, token: int, params: Sampling, stopped: StopCheck | None) -> bool:
        """Says whether that token was the last."""
        self.ids.append(token)
        if token in params.end_ids:
            self.finish = "end"
        elif params.choices:
            self.finish = "stop" if tuple(self.ids) in params.choices else "length"
        elif stopped and stopped(self.ids):
            self.finish = "stop"
        return self.finish != "length" or len(self.ids) == params.max_new_tokens

    def allowed(self, params: Sampling) -> tuple[int, ...]:
        """The tokens that go on with one of the choices. Empty when there are no choices."""
        if not params.choices:
            return ()
        ids = tuple(self.ids)
        return tuple(sorted({c[len(ids)] for c in params.choices if c[: len(ids)] == ids}))


class Engine(Protocol):
    draws_distinct: bool
    """Whether it heeds `unlike`."""

    async def sample(
        self,
        prompt_ids: list[int],
        params: Sampling,
        stopped: StopCheck | None = None,
        unlike: Sequence[Completion] = (),
    ) -> Completion:
        """With `unlike`, draw from the rest: as if drawing again until none of those came up."""

    async def update(self, weights: Any, version: int) -> None:
        """Finish the requests in flight, then take new weights. `None`: they changed in place."""

    def episode(self) -> AbstractContextManager[None]:
        """Held while an episode may still call, so that the engine can wait for it or place it."""
