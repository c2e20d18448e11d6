"""AdamW in float32, whatever format the model computes in."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ramet.learner.migration import migrated
from ramet.model.device import Device

_MOMENTS = ("exp_avg", "exp_avg_sq", "step")


class Optimizer:
    """Trains `parts`: for each name, a module and its learning rate. Each is clipped by itself.

    A bfloat16 weight has three significant digits, and a typical update would round away. So each
    has a float32 master, which also sums the micro-batches' gradients. A layer may add to that sum
    itself, through its weight's `main_grad`.
    """

    def __init__(
        self,
        parts: Mapping[str, tuple[nn.Module, float]],
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        max_grad_norm: float = 1.0,
    ) -> None:
        self.max_grad_norm = max_grad_norm
        self._masters: dict[str, Tensor] = {}
        self._pairs: list[tuple[Tensor, Tensor]] = []
        groups = []
        for part, (module, lr) in parts.items():
            trained = [(n, w) for n, w in module.named_parameters() if w.requires_grad]
            masters = {f"{part}.{name}": self._master(weight) for name, weight in trained}
            groups.append({"params": list(masters.values()), "name": part, "peak": lr})
            self._masters |= masters
        self._adamw = torch.optim.AdamW(groups, betas=betas, weight_decay=weight_decay, fused=True)

    def gradients(self) -> list[Tensor]:
        return [master.grad for master in self._masters.values() if master.grad is not None]

    @torch.no_grad()
    def start_from(self, part: str, module: nn.Module) -> None:
        """Give a part's masters the digits that loading `module` in bfloat16 rounded away."""
        for name, weight in module.named_parameters():
            if weight.requires_grad:
                self._masters[f"{part}.{name}"].copy_(weight)

    def restart(self, policy_lr: float) -> None:
        """Forget the moments, which are on the scale of another loss, and take a new peak rate."""
        self._adamw.param_groups[0]["peak"] = policy_lr
        self._adamw.state.clear()

    @contextmanager
    def masters_in_place(self) -> Iterator[None]:
        """Within the block, the modules hold their float32 masters."""
        rounded = [weight.data for weight, _ in self._pairs]
        try:
            for weight, master in self._pairs:
                weight.data = master.data
            yield
        finally:
            for (weight, _), data in zip(self._pairs, rounded, strict=True):
                weight.data = data

    @torch.no_grad()
    def step(self, share: float = 1.0) -> dict[str, float] | None:
        """Step at `share` of the learning rates, and return the gradients' norms before clipping.

        If any is not finite, nothing changes and there are none.
        """
        norms = {}
        for group in self._adamw.param_groups:
            group["lr"] = share * group["peak"]
            norm = self._norm(group["params"])
            norms[group["name"]] = float(norm)
            if norms[group["name"]] > self.max_grad_norm:  # Otherwise a pass over memory is saved.
                nn.utils.clip_grads_with_norm_(group["params"], self.max_grad_norm, norm)
        if finite := all(map(math.isfinite, norms.values())):
            self._adamw.step()
            self._publish()
        self.zero_grad()
        return norms if finite else None

    def zero_grad(self) -> None:
        self._adamw.zero_grad(set_to_none=False)
        for weight, _ in self._pairs:  # A backward pass that failed may have left one.
            weight.grad = None

    def state(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """The master weights and AdamW's own tensors: each kind, by the weights' names."""
        yield "weights", {name: master.detach() for name, master in self._masters.items()}
        stepped = {
            n: self._adamw.state[m] for n, m in self._masters.items() if m in self._adamw.state
        }
        for kind in _MOMENTS:
            yield kind, {name: state[kind] for name, state in stepped.items()}

    @torch.no_grad()
    def restore(self, read: Callable[[str], Iterator[tuple[str, Tensor]]]) -> None:
        """`read` gives back one kind of what `state` gave."""
        missing = set(self._masters)
        for name, tensor in migrated(read("weights"), self._masters, "weights"):
            if name not in missing or tensor.shape != self._masters[name].shape:
                raise ValueError(f"the model has no weight {name} of shape {list(tensor.shape)}")
            self._masters[name].copy_(tensor)
            missing.remove(name)
        if missing:
            raise ValueError(f"it lacks the model's weight {min(missing)}")
        self._publish()
        for kind in _MOMENTS:
            for name, tensor in migrated(read(kind), self._masters, kind):
                master = self._masters[name]
                self._adamw.state[master][kind] = tensor.to(master.device, copy=True)

    def _norm(self, masters: list[Any]) -> Tensor:
        return nn.utils.get_total_norm([master.grad for master in masters])

    def _master(self, weight: Tensor) -> Tensor:
        # transformers leaves a weight mapped from its file, which is slow to write to at first:
        # the system stops every thread to copy each page.
        if not weight.untyped_storage().resizable():
            weight.data = weight.data.clone()
        master = weight if weight.dtype == torch.float32 else weight.detach().float()
        # An expert that no token reached must step as one with a zero gradient does.
        master.grad = torch.zeros_like(master)
        weight.main_grad = master.grad  # type: ignore[attr-defined]
        if master is not weight:
            self._pairs.append((weight, master))
            weight.register_post_accumulate_grad_hook(partial(_collect, master))
        return master

    def _publish(self) -> None:
        for weight, master in self._pairs:
            weight.copy_(master)


def _collect(master: Tensor, weight: Tensor) -> None:
    """Move a low-precision gradient to the master's the moment it exists, so none is ever held."""
    assert master.grad is not None
    if weight.grad is not None:
        Device.of(master.device).accumulate(master.grad, weight.grad)
        weight.grad = None
