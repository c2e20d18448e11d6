"""A linear layer and its LoRA adapter as one operation, with one step of the backward pass.

peft scales the adapter's output and adds it in two more passes over memory, each way.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ramet.model.patches.matmul import add_linear, linear, project, weight_gradient
from ramet.model.patches.probes import Mixer, agree, noise, with_parts


class Projection(NamedTuple):
    """`x @ weight.T + bias + scale * x @ lora_a.T @ lora_b.T`. All but `weight` may be absent."""

    weight: Tensor
    bias: Tensor | None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    scale: float = 0.0

    @classmethod
    def of(cls, layer: Any, *, learning: bool = True) -> "Projection | None":
        """None if the layer computes something else. Only a learner has LoRA's dropout."""
        if type(layer) is nn.Linear:
            return cls(layer.weight, layer.bias)
        base = getattr(layer, "base_layer", None)
        if type(base) is not nn.Linear or len(getattr(layer, "lora_A", ())) != 1:
            return None
        (name,) = layer.lora_A
        a, b, drops = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
        plain = b.bias is None and a.weight.dtype == b.weight.dtype == base.weight.dtype
        if not plain or (learning and type(drops) is not nn.Identity) or not _is_lora(layer, name):
            return None
        return cls(base.weight, base.bias, a.weight, b.weight, float(layer.scaling[name]))

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:4]

    def output(self, states: Tensor) -> Tensor:
        """With no graph."""
        out = project(states, self.weight, self.bias)
        if self.lora_a is not None and self.lora_b is not None:
            low = project(states, self.lora_a).view(-1, len(self.lora_a))
            add_linear(out.view(-1, len(self.weight)), low, self.lora_b, self.scale)
        return out

    def differentiable(self, output: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        """`output` gives what the method of that name would, by any means."""
        if torch.is_grad_enabled():
            return _Project.apply(self, output, states, *self.tensors)
        return output(states)

    def backward(
        self, states: Tensor, gradient: Tensor, total: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The gradient of `states`, added to any `total`, and what autograd is to add to `tensors`.

        Both arguments are [rows, width].
        """
        weight, bias, a, b, scale = self
        total = (
            linear(gradient, weight.T) if total is None else add_linear(total, gradient, weight.T)
        )
        changes: list[Tensor | None] = [None] * 4
        if weight.requires_grad:
            changes[0] = weight_gradient(weight, gradient, states)
        if bias is not None and bias.requires_grad:
            changes[1] = gradient.sum(0)
        if a is not None and b is not None:
            at_low = linear(gradient, b.T).mul_(scale)
            add_linear(total, at_low, a.T)
            changes[2] = weight_gradient(a, at_low, states)
            changes[3] = weight_gradient(b, gradient, linear(states, a).mul_(scale))
        return total, changes


def fuse_adapters(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is not nn.Linear and (own := Projection.of(layer)):
            layer.forward = partial(own.differentiable, own.output)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, own: Projection, output: Callable[[Tensor], Tensor], states: Tensor, *_: Any
    ) -> Tensor:
        # A layer that is wholly frozen needs no record of its input.
        ctx.save_for_backward(states if any(ctx.needs_input_grad[3:]) else states[..., :0].clone())
        ctx.projection = own
        return output(states)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (states,), rows = ctx.saved_tensors, gradient.reshape(-1, gradient.shape[-1])
        total, changes = ctx.projection.backward(states.reshape(len(rows), states.shape[-1]), rows)
        return None, None, total.view(*gradient.shape[:-1], -1), *changes


def _is_lora(layer: Any, name: str) -> bool:
    base, a, b = map(Mixer, range(3))
    states = a.weight = noise(1, 3, 16)
    parts = {"lora_A": {name: a}, "lora_B": {name: b}, "lora_dropout": {name: nn.Identity()}}
    own = partial(type(layer).forward, with_parts(layer, base_layer=base, **parts), states)
    return agree(own, lambda: base(states) + b(a(states)) * layer.scaling[name])
