"""Any MLP that is seen to compute SwiGLU, in fewer passes over memory.

Projections are still called as modules, so adapters and sharding work as before.
"""

from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ramet.model.device import kernels_for
from ramet.model.kernels.interface import Kernels
from ramet.model.kernels.rows import SwiGLU
from ramet.model.patches.activations import Activations, Recalled
from ramet.model.patches.probes import Mixer, agree, is_projection, noise, with_parts


def fuse_mlps(module: nn.Module, kept: Activations) -> None:
    for layer in module.modules():
        if names := swiglu_parts(layer):
            layer.forward = partial(_mlp, layer, names, kept)


def swiglu_parts(layer: nn.Module) -> tuple[str, ...] | None:
    """The names of `gate`, `up` and `down`, if the layer is `down(silu(gate(x)) * up(x))`."""
    names = [name for name, child in layer.named_children() if is_projection(child)]
    if len(names) != 3 or layer._parameters:
        return None
    parts = {name: Mixer(seed) for seed, name in enumerate(names)}
    states = noise(1, 4, 16)
    own = partial(type(layer).forward, with_parts(layer, **parts), states)

    def formula(gate: str, up: str, down: str) -> Tensor:
        return parts[down](F.silu(parts[gate](states)) * parts[up](states))

    return next((o for o in permutations(names) if agree(own, partial(formula, *o))), None)


def _mlp(layer: Any, names: tuple[str, ...], kept: Activations, states: Tensor) -> Tensor:
    parts = tuple(getattr(layer, name) for name in names)
    recalled = kept.recalled
    if recalled and set(parts) <= recalled.tables.keys() and (kernels := kernels_for(states)):
        weights = (weight for part in parts for weight in recalled.projections[part].tensors)
        return _KeptMLP.apply(kernels, recalled, parts, states, *weights)
    gate, up = parts[0](states), parts[1](states)
    kernels = kernels_for(gate, up, kernel="swiglu")
    return parts[2](SwiGLU.run(kernels, gate, up) if kernels else F.silu(gate) * up)


class _KeptMLP(torch.autograd.Function):
    """The wide activations that the sampler kept are read only in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: Kernels,
        recalled: Recalled,
        parts: tuple[nn.Module, ...],
        states: Tensor,
        *weights: Tensor | None,
    ) -> Tensor:
        ctx.kernels, ctx.recalled, ctx.parts = kernels, recalled, parts
        gate, up, down = map(recalled.projections.__getitem__, parts)
        missing = recalled.missing(states)
        wide = gate.output(missing), up.output(missing)
        ctx.save_for_backward(states, *wide)
        return recalled.output(parts[2], down.output(SwiGLU.run(kernels, *wide))).view_as(states)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, *missing = ctx.saved_tensors
        gate, up, down = map(ctx.recalled.projections.get, ctx.parts)
        wide = [own.requires_grad_() for own in map(ctx.recalled.output, ctx.parts, missing)]
        with torch.enable_grad():
            gated = SwiGLU.run(ctx.kernels, *wide)
        at_gated, of_down = down.backward(gated.detach(), gradient.flatten(0, -2))
        at_gate, at_up = torch.autograd.grad(gated, wide, at_gated)
        before, of_gate = gate.backward(states.flatten(0, -2), at_gate)
        before, of_up = up.backward(states.flatten(0, -2), at_up, before)
        return None, None, None, before.view_as(states), *of_gate, *of_up, *of_down
