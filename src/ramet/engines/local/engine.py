"""The in-process engine: requests join and leave the batch between any two tokens."""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch

from ramet.core.errors import OutOfMemory, is_out_of_memory
from ramet.core.grammar import GrammarError
from ramet.core.sampling import Sampling
from ramet.core.timing import timed
from ramet.engines.engine import Completion, StopCheck
from ramet.engines.local.draw import Draw, draw, draw_among, draw_masked
from ramet.engines.local.hybrid_runner import HybridRunner
from ramet.engines.local.runner import PlainRunner, Runner, Stream, TrieRunner
from ramet.model.model import Model
from ramet.model.vocabulary import Mask, Matcher

_Weights: TypeAlias = Mapping[str, Any] | Callable[[Any], None]
"""A state dict, or a function that writes them into the module."""

_SETTLE = 16
"""Turns of the event loop in which episodes that are ready to call get to do so."""
_BURST = 0.02
"""Seconds for which steps may follow each other, while no request comes or goes."""


@dataclass(eq=False)
class _Request:
    stream: Stream
    params: Sampling
    stopped: StopCheck | None
    rng: np.random.Generator
    completion: Completion
    future: asyncio.Future[Completion]
    unlike: Sequence[Completion] = ()
    matcher: Matcher | None = None
    mask: Mask = b""
    """Under a grammar, the tokens that may come next."""
    error: Exception | None = None

    @cached_property
    def drawing(self) -> Sampling:
        """Only the settings that decide how one token is drawn."""
        return Sampling(1, self.params.temperature, self.params.top_k, self.params.top_p)

    def reweights(self) -> dict[int, float]:
        """For a token that leads toward earlier samples, the share of its probability left over."""
        ids, at = self.completion.ids, len(self.completion.ids)
        below: defaultdict[int, list[Completion]] = defaultdict(list)
        for other in self.unlike:
            if len(other.ids) > at and other.ids[:at] == ids:
                below[other.ids[at]].append(other)
        reweights = {}
        for token, others in below.items():
            choices = sum(choice[: at + 1] == (*ids, token) for choice in self.params.choices)
            spent = 0 < choices <= len(others) or any(len(o.ids) == at + 1 for o in others)
            taken = sum(math.exp(sum(other.logprobs[at + 1 :])) for other in others)
            # Rounding must not close a way that still leads somewhere new.
            reweights[token] = 0.0 if spent else max(1 - taken, 1e-7)
        return reweights

    def follow_grammar(self) -> bool:
        """Find the next token's mask, and say whether there is one. A fault ends this request."""
        try:
            if self.matcher:
                if self.completion.ids:
                    self.matcher.advance(self.completion.ids[-1])
                self.mask = self.matcher.allowed()
        except GrammarError as error:
            self.error = error
        return not self.error

    def take(self, drawn: Draw) -> bool:
        """Add a token, and say whether it was the last. A fault ends this request alone."""
        if not math.isfinite(drawn.entropy):
            self.error = FloatingPointError("the model's logits are not finite")
            return True
        out = self.completion
        self.stream.tokens.append(drawn.token)
        out.logprobs.append(drawn.logprob)
        out.entropies.append(drawn.entropy)
        if out.candidates is not None and drawn.candidates is not None:
            out.candidates.append(drawn.candidates)
        try:
            return out.add(drawn.token, self.params, self.stopped)
        except Exception as error:
            self.error = error
            return True


class LocalEngine:
    """A row's last bits depend on the rows beside it. So when `deterministic`, a batch waits for
    every open episode and takes its requests in a fixed order, whatever their timing.

    The model runs on `executor`, which leaves the event loop free for environments.
    """

    draws_distinct = True
    constrains = True
    """It heeds `Sampling.constraint`. Other engines are given choices of one token in its place."""

    def __init__(
        self,
        model: Model,
        *,
        cache_bytes: int = 2**31,
        batch_tokens: int = 1024,
        max_batch: int = 256,
        deterministic: bool = False,
        executor: Executor | None = None,
    ) -> None:
        self.model, self.max_batch, self.deterministic = model, max_batch, deterministic
        self.runner = _runner(model, cache_bytes, batch_tokens, max_batch)
        self.version = 0
        self._executor = executor or ThreadPoolExecutor(1, "ramet-engine")
        self._waiting: deque[_Request] = deque()
        self._running: list[_Request] = []
        self._episodes = 0
        self._changed = asyncio.Event()
        self._updating = asyncio.Lock()
        self._worker: asyncio.Task[None] | None = None

    async def sample(
        self,
        prompt_ids: list[int],
        params: Sampling,
        stopped: StopCheck | None = None,
        unlike: Sequence[Completion] = (),
    ) -> Completion:
        if not prompt_ids or params.max_new_tokens < 1:
            raise ValueError("a request needs at least one prompt token and one new token")
        if not 0 <= min(prompt_ids) <= max(prompt_ids) < self.model.vocab_size:
            raise ValueError(f"the prompt has a token outside the model's {self.model.vocab_size}")
        limit = len(prompt_ids) + params.max_new_tokens - 1
        if limit > self.runner.capacity:
            raise ValueError(f"{limit} tokens do not fit a KV cache of {self.runner.capacity}")
        constraint = params.constraint
        matcher = self.model.vocabulary.matcher(constraint, prompt_ids) if constraint else None
        async with self._updating:
            request = _Request(
                Stream(list(prompt_ids), limit),
                params,
                stopped,
                np.random.default_rng(params.seed),
                Completion(candidates=[] if params.restricted else None, version=self.version),
                asyncio.get_running_loop().create_future(),
                unlike,
                matcher,
            )
            self._waiting.append(request)
        self._changed.set()
        if self._worker is None or self._worker.done():
            self._changed = asyncio.Event()
            self._worker = asyncio.create_task(self._work())
        return await request.future

    async def update(self, weights: _Weights | None, version: int) -> None:
        async with self._updating:
            self._changed.set()
            if self._worker and not self._worker.done():
                await asyncio.shield(self._worker)
            if weights is not None:
                self._take(weights)
            self.runner.clear()
            self.version = version

    @contextmanager
    def episode(self) -> Iterator[None]:
        self._episodes += 1
        try:
            yield
        finally:
            self._episodes -= 1
            self._changed.set()

    def _take(self, weights: _Weights) -> None:
        if callable(weights):
            weights(self.model.module)
        else:
            self.model.module.load_state_dict(weights)

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting or self._running:
            await self._gather()
            self._admit()
            if not (batch := list(self._running)):
                continue
            try:
                finished = await loop.run_in_executor(self._executor, self._step, batch)
            except Exception as error:
                for request in batch:
                    self._end(request, OutOfMemory() if is_out_of_memory(error) else error)
                self.runner.clear()
            else:
                for request in finished:
                    self._end(request, request.error)

    async def _gather(self) -> None:
        while True:
            self._changed.clear()
            for _ in range(_SETTLE):
                await asyncio.sleep(0)
            if not self.deterministic or self._updating.locked():
                return
            if self._changed.is_set():
                continue
            if len(self._waiting) + len(self._running) >= self._episodes:
                order = sorted(self._waiting, key=lambda r: (r.stream.tokens, r.params.seed))
                self._waiting = deque(order)
                return
            await self._changed.wait()

    def _admit(self) -> None:
        for request in [request for request in self._running if request.future.cancelled()]:
            self._end(request)
        while self._waiting and len(self._running) < self.max_batch:
            request = self._waiting[0]
            if not request.future.cancelled():
                if not self.runner.admit(request.stream):
                    break
                self._running.append(request)
            self._waiting.popleft()

    @torch.inference_mode()
    def _step(self, batch: list[_Request]) -> list[_Request]:
        # On a GPU, a turn of the event loop would take a tenth of each step.
        streams, waiting = [request.stream for request in batch], len(self._waiting)
        until = time.perf_counter() + _BURST
        while True:
            with timed("sampling: the cache's trie"):
                logits, rows = self.runner.step(streams)
            with timed("sampling: drawing tokens"):
                finished = self._draw(batch, logits, rows)
            if finished or len(self._waiting) != waiting or time.perf_counter() > until:
                return finished

    def _draw(
        self, batch: list[_Request], logits: torch.Tensor, rows: Mapping[Stream, int]
    ) -> list[_Request]:
        alike: defaultdict[tuple[Sampling, tuple[int, ...], bool], list[_Request]]
        alike, finished = defaultdict(list), []
        # A GPU is still running the step's layers while the masks are found here.
        for request in (request for request in batch if request.stream in rows):
            if request.follow_grammar():
                allowed = request.completion.allowed(request.params)
                alike[request.drawing, allowed, bool(request.mask)].append(request)
            else:
                finished.append(request)
        for (params, allowed, masked), requests in alike.items():
            indices = [rows[request.stream] for request in requests]
            uniforms = [request.rng.random() for request in requests]
            reweights = {n: r.reweights() for n, r in enumerate(requests) if r.unlike}
            if allowed:
                drawn = draw_among(logits, indices, uniforms, params, list(allowed), reweights)
            elif masked:
                masks = [request.mask for request in requests]
                drawn = draw_masked(logits, indices, uniforms, params, masks, reweights)
            else:
                drawn = draw(logits, indices, uniforms, params, reweights)
            finished += [r for r, token in zip(requests, drawn, strict=True) if r.take(token)]
        return finished

    def _end(self, request: _Request, error: Exception | None = None) -> None:
        self._running.remove(request)
        self.runner.release(request.stream)
        if request.future.cancelled():
            return
        if error:
            request.future.set_exception(error)
        else:
            request.future.set_result(request.completion)


def _runner(model: Model, cache_bytes: int, batch_tokens: int, max_batch: int) -> Runner:
    if not model.shares_prefixes:
        return PlainRunner(model)
    # The runners that record a graph import Triton, which not every system has.
    records = model.attends_in_kernels and not model.hardware.is_host
    if model.state_bytes:
        # One state is as large as the keys of hundreds of tokens, and each sequence needs one.
        states = max(min(cache_bytes * 3 // 4 // model.state_bytes, 4 * max_batch), 1)
        slots = max(cache_bytes - states * model.state_bytes, 0) // max(model.kv_bytes, 1)
        sizes = min(slots, 2**20), batch_tokens
        if records:
            from ramet.engines.local.hybrid_graph_runner import HybridGraphRunner

            if runner := HybridGraphRunner.checked(model, *sizes, max_batch, states):
                return runner
        return HybridRunner(model, *sizes, states)
    capacity = min(cache_bytes // model.kv_bytes, 2**20)
    if records:
        from ramet.engines.local.graph_runner import GraphRunner

        if runner := GraphRunner.checked(model, capacity, batch_tokens, max_batch):
            return runner
    return TrieRunner(model, capacity, batch_tokens)
