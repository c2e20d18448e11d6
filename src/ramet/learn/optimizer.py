"""AdamW in float32, whatever format the model computes in."""

import math
from functools import partial

import torch
from torch import Tensor, nn


class Optimizer:
    """A bfloat16 weight has three significant digits, and a typical update would round away.

    So each has a float32 master, which also sums the micro-batches' gradients.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        max_grad_norm: float = 1.0,
    ) -> None:
        self.max_grad_norm = max_grad_norm
        trained = [weight for weight in module.parameters() if weight.requires_grad]
        self.masters = [w if w.dtype == torch.float32 else w.detach().float() for w in trained]
        self._pairs = [(w, m) for w, m in zip(trained, self.masters, strict=True) if w is not m]
        for master in self.masters:
            # An expert that no token reached must step as one with a zero gradient does.
            master.grad = torch.zeros_like(master)
        for weight, master in self._pairs:
            weight.register_post_accumulate_grad_hook(partial(_collect, master))
        self._adamw = torch.optim.AdamW(
            self.masters, betas=betas, weight_decay=weight_decay, fused=True
        )

    def gradients(self) -> list[Tensor]:
        return [master.grad for master in self.masters if master.grad is not None]

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Returns the gradient's norm before clipping. A non-finite one changes nothing."""
        norm = float(nn.utils.clip_grad_norm_(self.masters, self.max_grad_norm))
        if math.isfinite(norm):
            self._adamw.param_groups[0]["lr"] = lr
            self._adamw.step()
            for weight, master in self._pairs:
                weight.copy_(master)
        self._adamw.zero_grad(set_to_none=False)
        return norm


def _collect(master: Tensor, weight: Tensor) -> None:
    """Move a low-precision gradient to the master's the moment it exists, so none is ever held."""
    assert master.grad is not None and weight.grad is not None
    # Adding across formats goes through a float32 copy, which stays in the cache if it is small.
    pieces = 1 + master.numel() // 2**18
    totals, parts = (torch.atleast_1d(grad).chunk(pieces) for grad in (master.grad, weight.grad))
    for total, part in zip(totals, parts, strict=True):
        total += part
    weight.grad = None
