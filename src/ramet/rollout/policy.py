"""Messages in, a recorded turn out."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ramet.core.errors import InputError
from ramet.core.message import Message
from ramet.core.sampling import Sampling
from ramet.core.tree import Finish, Turn, joined, replies, sequence
from ramet.engines.engine import Completion, Engine
from ramet.rollout.history import window
from ramet.rollout.renderer import Prompt, Renderer


class ContextFull(InputError):
    def __init__(self, length: int, limit: int) -> None:
        super().__init__(
            f"the prompt has {length:,} tokens, which leaves no room in a context of {limit:,}"
        )


@dataclass(frozen=True)
class Ask:
    """What one call wants, beyond the policy's own settings."""

    seed: int = 0
    choices: Sequence[str] = ()
    greedy: bool = False
    separator: str | None = None
    tokens: int | None = None
    """The reply pauses after the separator, or after this many tokens."""
    unlike: Sequence[Turn] = ()
    """Earlier answers to the same call, which are not to be drawn again."""


class Actor(Protocol):
    """A policy: a local model, or a hosted one."""

    @property
    def draws_distinct(self) -> bool: ...

    async def act(self, path: list[Turn], inputs: list[Message], ask: Ask) -> Turn:
        """Reply to `inputs`, which follow `path`; or go on with the reply that it paused in."""

    def episode(self) -> AbstractContextManager[None]:
        """Held around anything that may still call `act`."""


@dataclass(frozen=True)
class Policy:
    engine: Engine
    renderer: Renderer
    sampling: Sampling
    max_context: int
    history: int | None = None
    """How many earlier turns the model is shown. `None` is all of them."""

    draws_distinct = True

    def episode(self) -> AbstractContextManager[None]:
        return self.engine.episode()

    def prompt(self, path: list[Turn], inputs: list[Message]) -> Prompt:
        earlier = list(map(joined, replies(path)))
        return self.renderer.render(window(earlier, inputs, self.history), opens=not earlier)

    async def act(self, path: list[Turn], inputs: list[Message], ask: Ask) -> Turn:
        renderer, begun = self.renderer, paused(path)
        said = [token for turn in begun for token in turn.sampled_ids]
        prompt = Prompt(sequence(path), []) if begun else self.prompt(path, inputs)
        room = min(self.max_context - len(prompt.ids), self.sampling.max_new_tokens - len(said))
        if room < 1:
            raise ContextFull(len(prompt.ids), self.max_context)

        choices = (
            renderer.choices(ask.choices, opens=len(path) == len(begun)) if ask.choices else ()
        )
        params = replace(
            self.sampling,
            max_new_tokens=min(room, ask.tokens or room),
            temperature=0.0 if ask.greedy else self.sampling.temperature,
            stop=renderer.stop,
            # A separator that is also an end token ends only the step.
            end_ids=tuple(
                t
                for t in renderer.end_ids
                if not ask.separator or renderer.decode([t]) != ask.separator
            ),
            seed=ask.seed,
            choices=tuple(ids[len(said) :] for ids in choices if [*ids[: len(said)]] == said),
            distinct=bool(ask.unlike),
        )
        at_stop, at_step = (
            renderer.stop_check(),
            renderer.stop_check([*filter(None, [ask.separator])]),
        )

        def ends_reply(ids: list[int]) -> bool:
            return bool(at_stop and at_stop(said + ids if said else ids))

        unlike = [Completion(turn.sampled_ids, turn.logprobs) for turn in ask.unlike]
        stopped = (lambda ids: ends_reply(ids) or at_step(ids)) if at_step else ends_reply
        drawn = await self.engine.sample(prompt.ids, params, stopped, unlike)

        finish = drawn.finish
        if finish == "length" or (finish == "stop" and not (choices or ends_reply(drawn.ids))):
            finish = "pause" if len(drawn.ids) < room else "length"
        keep = shared(sequence(path), prompt.ids)
        turn = Turn(
            inputs=[] if begun else inputs,
            keep=keep,
            context_ids=prompt.ids[keep:],
            prefill_ids=prompt.prefill_ids,
            sampled_ids=drawn.ids,
            logprobs=drawn.logprobs,
            entropies=drawn.entropies,
            candidates=drawn.candidates,
            sampling=params,
            version=drawn.version,
        )
        return self._worded(begun, turn, finish)

    def split(self, path: list[Turn], at: int) -> tuple[Turn, Turn]:
        """The path's last turn as two: its first `at` sampled tokens, and the rest."""
        *before, turn = path

        def part(cut: slice) -> dict[str, Any]:
            lists = ("sampled_ids", "logprobs", "entropies", "candidates")
            return {name: own[cut] for name in lists if (own := getattr(turn, name))}

        prompt = ("inputs", "keep", "context_ids", "prefill_ids", "sampling", "version")
        head = Turn(**{name: getattr(turn, name) for name in prompt}, **part(slice(at)))
        head = self._worded(paused(before), head, "pause")
        rest = {"role": "assistant", "content": turn.text[len(head.text) :]}
        tail = replace(turn, inputs=[], context_ids=[], prefill_ids=[], **part(slice(at, None)))
        return head, replace(tail, keep=len(sequence([*before, head])), message=rest)

    def _worded(self, begun: list[Turn], turn: Turn, finish: Finish) -> Turn:
        """`turn`, with what it adds to the reply's text."""
        parts = [*begun, turn]
        ids = [token for part in parts for token in part.sampled_ids]
        whole = self.renderer.parse(parts[0].prefill_ids, ids, finish)["content"]
        # A pause may fall inside a character, which then belongs to the next part.
        text = whole.rstrip("\ufffd") if finish == "pause" else whole
        turn.message = {"role": "assistant", "content": text[sum(len(p.text) for p in begun) :]}
        turn.finish = finish
        return turn


def paused(path: list[Turn]) -> list[Turn]:
    """The parts of the reply that `path` ends in the middle of, if it does."""
    return replies(path)[-1] if path and path[-1].finish == "pause" else []


def shared(a: list[int], b: list[int]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
