"""The loss of each token. The learner sums these and divides by the batch's token count."""

import torch
from torch import Tensor


def clipped_surrogate(logprobs: Tensor, old: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's objective, as GRPO uses it.

    Departures from the GRPO paper: no KL term, and a mean over the batch's tokens (as in DAPO)
    rather than over each reply. `old` comes from the sampler, so the ratio also corrects for any
    difference between the sampler's arithmetic and the learner's.
    """
    ratio = (logprobs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
