"""A run's learner: the weights that train, with their optimiser, critic and reference."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from ramet.config.schema import Config
from ramet.learner.batch import Batch, Sample
from ramet.learner.learner import Learner
from ramet.learner.objective import Objective, Terms
from ramet.learner.optimizer import Optimizer
from ramet.learner.reference import Reference
from ramet.learner.state import load_state, save_state
from ramet.model.load import load_weights
from ramet.model.model import Model
from ramet.model.source import Source
from ramet.model.value import Critic
from ramet.rollout.renderer import Renderer
from ramet.runtime.policy_model import critic_source, keeps_float32, write_model
from ramet.runtime.prompts import model_source
from ramet.runtime.registry.algorithm import WITH_CRITIC


class Learners(Protocol):
    """One in this process, or a group on a cluster."""

    tokens_computed: int
    tokens_reused: int

    def logprobs(self, samples: list[Sample], *, reference: bool = False) -> Tensor: ...

    def values(self, samples: list[Sample]) -> Tensor: ...

    def differentiate(
        self, batch: Batch, objective: Objective, old: Tensor | None, now: Tensor | None, seed: int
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

    def write_model(self, folder: Path, renderer: Renderer, step: int) -> None: ...


class Learning(Learner):
    """`load` makes a separate critic's model."""

    OPTIMIZER, REFERENCE = Optimizer, Reference

    def __init__(self, config: Config, model: Model, load: Callable[[Source], Model]) -> None:
        own, under_head, critic = config.critic, model, None
        parts: dict[str, tuple[nn.Module, float]] = {"policy": (model.module, config.lr)}
        if separate := critic_source(config):
            under_head = load(separate)
            parts["critic"] = under_head.module, config.lr if own.lr is None else own.lr
        if config.credit in WITH_CRITIC:
            critic = Critic(under_head)
            parts["head"] = critic.head, own.head_lr
        super().__init__(
            model,
            critic,
            micro_batch_tokens=config.micro_batch_tokens or model.usual_micro_batch,
            checkpointing=config.activation_checkpointing,
        )
        self.reference = self.REFERENCE(model.module) if config.kl else None
        self.optimizer = self.OPTIMIZER(
            parts,
            betas=config.betas,
            weight_decay=config.weight_decay,
            max_grad_norm=config.max_grad_norm,
        )
        self._keeps_float32 = model.dtype != torch.float32 and keeps_float32(config)
        if self._keeps_float32:
            self._unround(model_source(config))
        # A reference or a critic is compared with the learner's own passes, rounding and all.
        alone = not (self.reference or critic or config.lora_dropout)
        once = config.mini_batches * config.update_epochs == 1 and not config.on_ray(training=True)
        if alone and once and config.reuse_mb and model.device.type == "cpu" and model.shares:
            model.activations.reserve(model.module, config.reuse_mb * 2**20)

    def logprobs(self, samples: list[Sample], *, reference: bool = False) -> Tensor:
        with self.reference.in_place() if reference and self.reference else nullcontext():
            return super().logprobs(samples)

    def step(self, rate: float) -> dict[str, float] | None:
        self.model.activations.forget()
        return self.optimizer.step(rate)

    def begin_phase(self, lr: float) -> None:
        self.optimizer.restart(lr)
        self.reference = self.reference and self.REFERENCE(self.model.module)

    def check_sees(self, folder: Path) -> None:
        """This process has just made it."""

    def save(self, folder: Path) -> None:
        save_state(self.optimizer, folder)

    def load(self, folder: Path) -> None:
        load_state(self.optimizer, folder)

    def write_model(self, folder: Path, renderer: Renderer, step: int) -> None:
        with self.optimizer.masters_in_place() if self._keeps_float32 else nullcontext():
            write_model(folder, self.model.module, self.model.adapter, renderer, step)

    def _unround(self, source: Source) -> None:
        self.optimizer.start_from("policy", load_weights(source, torch.float32)[0])
