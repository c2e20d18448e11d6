"""The loss of each token, as pure functions. A policy loss also says which tokens it clipped."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """The sampled tokens of one update, in a row. Users' own loss functions get this too."""

    logprobs: Tensor
    """Under the present weights. The gradient flows through these."""
    old: Tensor
    """Under the weights that the step began with."""
    advantages: Tensor
    sequence: Tensor
    """Each token's episode, numbered from 0."""
    low: float = 0.8
    high: float = 1.2
    """The bounds of the importance ratio."""

    def sequence_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its episode."""
        return torch.zeros_like(values).index_add(0, self.sequence, values)[self.sequence]

    @property
    def lengths(self) -> Tensor:
        return self.sequence_sum(torch.ones_like(self.old))


Loss: TypeAlias = Callable[[Tokens], Tensor | tuple[Tensor, Tensor]]


def clipped(tokens: Tokens) -> tuple[Tensor, Tensor]:
    """PPO's surrogate, with a ratio for each token."""
    return _surrogate(tokens, tokens.logprobs - tokens.old)


def gspo(tokens: Tokens) -> tuple[Tensor, Tensor]:
    """An episode's ratio is the geometric mean of its tokens'.

    This is the paper's GSPO-token form. It has GSPO's gradient where an episode has one advantage,
    and lets its turns have their own.
    """
    mean = tokens.sequence_sum(tokens.logprobs - tokens.old) / tokens.lengths
    return _surrogate(tokens, mean.detach() + _slope(tokens))


def rloo(tokens: Tokens) -> tuple[Tensor, Tensor]:
    """An episode is one action: its ratio is the product of its tokens'. Average by sequence."""
    # The bound keeps a long episode's ratio finite, far beyond any clip.
    total = tokens.sequence_sum(tokens.logprobs - tokens.old).clamp(max=20)
    return _surrogate(tokens, total.detach() + tokens.lengths * _slope(tokens))


def cispo(tokens: Tokens) -> tuple[Tensor, Tensor]:
    """The ratio is capped and held constant, so that no token loses its gradient."""
    ratio = (tokens.logprobs - tokens.old).detach().exp()
    return -ratio.clamp(max=tokens.high) * tokens.advantages * tokens.logprobs, ratio > tokens.high


def likelihood(tokens: Tokens) -> Tensor:
    """Supervised training: the cross-entropy, with the advantage as a weight."""
    return -tokens.advantages * tokens.logprobs


LOSSES: dict[str, Loss] = {
    "clipped": clipped,
    "gspo": gspo,
    "rloo": rloo,
    "cispo": cispo,
    "likelihood": likelihood,
}


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) that is unbiased and never negative."""
    difference = reference - logprobs
    return difference.expm1() - difference


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    """The worse of two half squared errors: as it is, and with the move from `old` clipped."""
    held = old + (values - old).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns).square(), (held - returns).square())


def _surrogate(tokens: Tokens, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    ratio = log_ratio.exp()
    free = -ratio * tokens.advantages
    held = -ratio.clamp(tokens.low, tokens.high) * tokens.advantages
    return torch.maximum(free, held), held > free


def _slope(tokens: Tokens) -> Tensor:
    """Zero, with the gradient of each token's own log-probability."""
    return tokens.logprobs - tokens.logprobs.detach()
