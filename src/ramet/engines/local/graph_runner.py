"""Decoding on a GPU: a plan that is updated in place, and a pass that replays as a CUDA graph."""

import logging
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ramet.core.errors import describe
from ramet.core.timing import timed
from ramet.engines.local.runner import Stream, TrieRunner
from ramet.engines.local.seats import Seats
from ramet.model.checks import difference, on_fresh_tokens
from ramet.model.model import Model
from ramet.model.trie import Ids

log = logging.getLogger(__name__)


class GraphRunner(TrieRunner):
    """Prompts are read as in `TrieRunner`. From then on, a stream has a seat."""

    def __init__(
        self, model: Model, capacity: int, batch_tokens: int, max_batch: int, *more: int
    ) -> None:
        """`more` is for the runner that reads the prompts."""
        super().__init__(model, capacity, batch_tokens, *more)
        self.seats = Seats(model.hardware, max_batch, model.config.num_hidden_layers)
        self.records: bool | None = None
        """Whether the model's pass can be recorded, once that has been tried."""
        self._passes: dict[int, Callable[[], Tensor]] = {}

    @classmethod
    def checked(
        cls, model: Model, capacity: int, batch_tokens: int, max_batch: int, *more: int
    ) -> "GraphRunner | None":
        """One that has been seen to give the logits of the tree pass; or none, and a notice."""
        trial = cls(model, 64, 64, 8)
        try:
            problem = on_fresh_tokens(trial._difference, model.dtype)
        except Exception as error:
            problem = describe(error).partition("\n")[0]
        if problem:
            log.warning("Sampling is slower, as the decoding kernel failed: %s", problem)
            return None
        runner = cls(model, capacity, batch_tokens, max_batch, *more)
        runner.records = trial.records
        return runner

    def release(self, stream: Stream) -> None:
        if stream in self.seats.of:
            self.seats.leave(stream)
        super().release(stream)

    def plan(self) -> int:
        """Add each seated stream's newest token to the plan, and give the size of the batch."""
        cache, room = self.cache, self.seats.room
        parents = self.seats.tips()
        tokens = [stream.tokens[-1] for stream in self.seats.of]
        slots = cache.extend_each(parents, tokens)
        self._reserved -= len(slots)
        self.tokens_computed += len(slots)
        # Streams that hold the same tokens share a slot, which only the first of them writes.
        written, firsts = np.full(len(slots), -1), np.unique(slots, return_index=True)[1]
        firsts = firsts[~cache.computed[slots[firsts]]]
        written[firsts], cache.computed[slots] = slots[firsts], True
        self._overwrite(slots[firsts])
        size = self.seats.advance(tokens, slots, written, cache.addresses())
        if self.seats.room != room:
            self._passes.clear()
        return size

    def _tips(self, streams: list[Stream]) -> tuple[Tensor, dict[Stream, int]]:
        seated = self.seats.of
        if len(seated) == len(streams):
            return self._decode(), dict(seated)
        parts = [self._decode()] if seated else []
        hidden, read = super()._tips([stream for stream in streams if stream not in seated])
        offset = sum(map(len, parts))
        rows = seated | {stream: offset + row for stream, row in read.items()}
        self._seat(read, streams)
        return torch.cat([*parts, hidden]), rows

    def _seat(self, ready: Iterable[Stream], streams: list[Stream]) -> None:
        """`ready` are those of `streams` whose prompts have just been read to the end."""
        for stream in ready:
            self.seats.take(stream)

    def _overwrite(self, slots: Ids) -> None:
        """These are about to be computed. They may have belonged to other tokens."""

    def _decode(self) -> Tensor:
        size = self.plan()
        with timed("sampling: layers, on new tokens"):
            return self._pass(size)()

    def _pass(self, size: int) -> Callable[[], Tensor]:
        if size not in self._passes:
            self._passes[size] = self._recorded(self._run(size))
        return self._passes[size]

    def _run(self, size: int) -> Callable[..., Tensor]:
        ids, plan = self.seats.plan(size)
        return partial(self.model.run, ids, plan.positions, plan)

    def _unrecorded(self) -> TrieRunner:
        """The runner whose logits this one must give."""
        return TrieRunner(self.model, self.capacity, self.batch_tokens)

    def _recorded(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Running a step twice does no harm, as it writes the same keys to the same slots."""
        if self.records is None:
            try:
                self.model.hardware.check_recordable(run)
                self.records = True
            except RuntimeError as error:
                if "synchroniz" not in str(error):
                    raise
                self.records = False
                log.warning("Sampling is slower: this model's layers cannot run as a CUDA graph.")
        return self.model.hardware.recorded(run) if self.records else run

    @torch.inference_mode()
    def _difference(self, rng: np.random.Generator) -> str | None:
        rows = rng.integers(self.model.vocab_size, size=(3, 12))
        rows[:, :5] = rows[0, :5]
        results = []
        for runner in (self, self._unrecorded()):
            streams, found = [Stream(row[:8].tolist(), 12) for row in rows], []
            for stream in streams:
                runner.admit(stream)
            for tokens in rows[:, 8:].T.tolist():
                logits, places = runner.step(streams)
                found += [logits[places[stream]] for stream in streams]
                for stream, token in zip(streams, tokens, strict=True):
                    stream.tokens.append(token)
            for stream in streams:
                runner.release(stream)
            runner.clear()
            results.append(torch.stack(found[len(streams) :]))
        return difference(results[0], results[1], self.model.dtype)
