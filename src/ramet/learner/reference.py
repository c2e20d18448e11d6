"""The policy that KL is measured against, and the controller of KL's weight."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ramet.core.signals import uninterrupted
from ramet.model.passes import Prefix


class Reference:
    """The starting values of the weights that train: under LoRA, only the adapter's."""

    prefix: Prefix | None = None
    """Its keys and values for what all prompts begin with, such as a schema."""

    def __init__(self, module: nn.Module) -> None:
        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        self._others = [weight.detach().clone() for weight in self._weights]
        self.prefix = Prefix()

    def is_current(self) -> bool:
        """Whether no weight has moved from it yet."""
        return all(map(torch.equal, self._weights, self._others))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within the block, the model is the reference."""
        trained = [weight.data for weight in self._weights]
        try:
            for weight, start in zip(self._weights, self._others, strict=True):
                weight.data = start
            yield
        finally:
            with uninterrupted():
                for weight, own in zip(self._weights, trained, strict=True):
                    weight.data = own


def adapted(coefficient: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """Ziegler et al.'s controller: up when KL is above its target, by a fifth at most a horizon."""
    if not math.isfinite(kl):
        return coefficient
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coefficient * (1 + error * min(episodes / horizon, 1.0))
