"""A run's learner: the weights that train, with their optimiser, critic and reference."""

import gc
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

from ramet.config.sections import Critic as CriticOptions
from ramet.core.errors import is_out_of_memory
from ramet.learner.batch import Batch, Sample
from ramet.learner.learner import Learner
from ramet.learner.objective import Objective, Terms
from ramet.learner.optimizer import Optimizer
from ramet.learner.reference import Reference
from ramet.learner.state import load_state, save_state
from ramet.model.footprint import Sizes
from ramet.model.load import load_weights
from ramet.model.model import Model
from ramet.model.passes import logits_of
from ramet.model.proof import Expected
from ramet.model.source import Source
from ramet.model.value import Critic
from ramet.rollout.renderer import Renderer
from ramet.runtime.saved_model import write_model

log = logging.getLogger(__name__)

T = TypeVar("T")

_LEAST_PASS = 16
"""In tokens. If so few do not fit, the micro-batch is not what fills the memory."""


class Learners(Protocol):
    """One in this process, or a group on a cluster."""

    tokens_computed: int
    tokens_reused: int
    path: str
    """How the model is computed, in a sentence."""

    def logprobs(self, samples: list[Sample], *, reference: bool = False) -> Tensor: ...

    def values(self, samples: list[Sample]) -> Tensor: ...

    def forward_backward(
        self,
        batch: Batch,
        objective: Objective,
        old_logprobs: Tensor | None,
        current_logprobs: Tensor | None,
        seed: int,
    ) -> Terms:
        """Add the objective's gradient to the weights'."""

    def step(self, rate: float) -> dict[str, float] | None:
        """Each part's gradient norm; or none, if one was not finite and nothing has changed."""

    def begin_phase(self, lr: float) -> None:
        """Start the optimiser afresh at this peak rate. These weights become KL's reference."""

    def check_sees(self, folder: Path) -> None:
        """Refuses a folder that checkpoints could not be written to."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...

    def write_model(
        self, folder: Path, renderer: Renderer, step: int, proved: bool = False
    ) -> None:
        """With `proved`, the folder is loaded again, and must give this model's logits."""


@dataclass(frozen=True)
class LearnerSettings:
    """What a learner is told, beside its model."""

    lr: float
    betas: tuple[float, float]
    weight_decay: float
    max_grad_norm: float
    critic: CriticOptions | None
    has_reference: bool
    checkpointing: bool
    float32_source: Source | None
    """The checkpoint, if all of its weights train and they are stored in float32."""
    reuse_bytes: int
    """For the sampler's activations."""
    shares_device: bool
    """Whether a sampler in another process or engine needs the memory between steps."""


class LocalLearner(Learner):
    """`separate` is the model of a critic that is not a head on the policy."""

    OPTIMIZER, REFERENCE = Optimizer, Reference

    def __init__(
        self, model: Model, settings: LearnerSettings, sizes: Sizes, separate: Model | None = None
    ) -> None:
        parts: dict[str, tuple[nn.Module, float]] = {"policy": (model.module, settings.lr)}
        critic = None
        if own := settings.critic:
            if separate:
                parts["critic"] = separate.module, settings.lr if own.lr is None else own.lr
            critic = Critic(separate or model)
            parts["head"] = critic.head, own.head_lr
        super().__init__(
            model,
            critic,
            micro_batch_tokens=sizes.micro_batch_tokens,
            logits_at_once=sizes.logits,
            checkpointing=settings.checkpointing,
        )
        self.reference = self.REFERENCE(model.module) if settings.has_reference else None
        self.optimizer = self.OPTIMIZER(
            parts,
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.max_grad_norm,
        )
        self._keeps_float32 = model.dtype != torch.float32 and settings.float32_source
        if self._keeps_float32:
            self._unround(self._keeps_float32)
        if model.shares_prefixes and settings.reuse_bytes:
            model.activations.reserve(model.module, settings.reuse_bytes)
        self.path, self._shares_device = model.path, settings.shares_device
        self._added: list[Callable[[], Terms]] = []
        """The calls whose gradients have been added since the last step."""

    def logprobs(self, samples: list[Sample], *, reference: bool = False) -> Tensor:
        if not (reference and self.reference):
            return self._within_memory(partial(super().logprobs, samples))
        # A kept prefix has another pass's rounding. That must not show while KL is exactly 0, nor
        # where a resumed run, which has none, is to repeat the bits.
        exact = torch.are_deterministic_algorithms_enabled() or self.reference.is_current()
        prefix = None if exact else self.reference.prefix
        with self.reference.in_place():
            return self._within_memory(partial(self._logprobs, samples, prefix))

    def values(self, samples: list[Sample]) -> Tensor:
        return self._within_memory(partial(super().values, samples))

    def forward_backward(
        self,
        batch: Batch,
        objective: Objective,
        old_logprobs: Tensor | None,
        current_logprobs: Tensor | None,
        seed: int = 0,
    ) -> Terms:
        # Until the weights move, KL's gradient must be exactly 0, as Adam would scale any noise up.
        reuses = self.model.activations.capacity > 0
        if objective.kl and reuses and self.reference and self.reference.is_current():
            self.model.activations.forget()
        add = partial(
            super().forward_backward, batch, objective, old_logprobs, current_logprobs, seed
        )

        def afresh() -> Terms:
            # The pass that failed has added part of its gradient, which cannot be taken out.
            self.optimizer.zero_grad()
            for earlier in self._added:
                earlier()
            return add()

        terms = self._within_memory(add, afresh)
        self._added.append(add)
        return terms

    def step(self, rate: float) -> dict[str, float] | None:
        self.model.activations.forget()
        self._added.clear()
        norms = self.optimizer.step(rate)
        if self._shares_device:
            self.model.hardware.release_memory()
        return norms

    def begin_phase(self, lr: float) -> None:
        self.optimizer.restart(lr)
        self.reference = self.reference and self.REFERENCE(self.model.module)

    def check_sees(self, folder: Path) -> None:
        """This process has just made it."""

    def save(self, folder: Path) -> None:
        save_state(self.optimizer, folder)

    def load(self, folder: Path) -> None:
        load_state(self.optimizer, folder)

    def write_model(
        self, folder: Path, renderer: Renderer, step: int, proved: bool = False
    ) -> None:
        model, expected = self.model, None
        if proved:
            expected = Expected.of(partial(logits_of, model), renderer.tokenizer, model.dtype)
        with self.optimizer.masters_in_place() if self._keeps_float32 else nullcontext():
            write_model(folder, model.module, model.adapter, renderer, step, expected)

    def _within_memory(self, work: Callable[[], T], again: Callable[[], T] | None = None) -> T:
        """Do `work`. Each time that memory runs out, halve the micro-batch and do it `again`."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self._shrink()):
                    raise
            # Only here, with the traceback gone, can the failed pass's activations be freed.
            gc.collect()
            self.model.hardware.release_memory()
            work = again or work

    def _shrink(self) -> bool:
        if self.largest_pass <= _LEAST_PASS:
            return False
        self.micro_batch_tokens = self.largest_pass = self.largest_pass // 2
        self.logits_at_once //= 2
        log.warning("Memory ran out, so a micro-batch now has %d tokens.", self.micro_batch_tokens)
        return True

    def _unround(self, source: Source) -> None:
        stored = load_weights(source, torch.float32)[0]
        self.optimizer.start_from("policy", stored)
        for name, weight in self.model.module.named_parameters():
            if not weight.requires_grad:  # A vision tower is only carried along, to be saved.
                weight.data = stored.get_parameter(name).data
