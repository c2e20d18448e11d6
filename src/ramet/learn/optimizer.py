"""AdamW in float32, whatever format the model computes in."""

import math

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
        self._adamw = torch.optim.AdamW(
            self.masters, betas=betas, weight_decay=weight_decay, fused=True
        )

    def gradients(self) -> list[Tensor]:
        return [master.grad for master in self.masters if master.grad is not None]

    def collect(self) -> None:
        """Add a micro-batch's low-precision gradients to the masters'."""
        for weight, master in self._pairs:
            if weight.grad is not None and master.grad is not None:
                master.grad += weight.grad
                weight.grad = None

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
