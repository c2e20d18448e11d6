"""Faster linear layers on a CPU.

A decoding step multiplies a few rows by every weight, which `kernels/linear.c` does without
rearranging the weight. MKL keeps its AVX-512 kernels from AMD's processors, so there the other
float32 products go to oneDNN, at twice the speed.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ramet.model.kernels.build import kernels_for

FEW_ROWS = 160


def quicken_products(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through the faster of torch's two libraries."""
    if weight.is_cpu and states.dtype == weight.dtype == torch.float32 and states.numel():
        return with_gradient(_onednn if _onednn_pays() else F.linear, states, weight, bias)
    return F.linear(states, weight, bias)


def with_gradient(
    product: Callable[..., Tensor], states: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """`product` gives what `F.linear` would, by any means."""
    if torch.is_grad_enabled():
        return _Product.apply(product, states, weight, bias)
    return product(states, weight, bias)


def _forward(layer: nn.Linear, states: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    # Only the sampler runs under inference mode.
    kernels = torch.is_inference_mode_enabled() and kernels_for(states, weight)
    if kernels and weight.is_contiguous():
        outputs, inputs = weight.shape
        rows = states.numel() // inputs
        if 1 < rows <= FEW_ROWS and kernels.multiplies(inputs, outputs):
            out = states.new_empty((*states.shape[:-1], outputs))
            kernels("linear", out, states.contiguous(), weight, rows, inputs, outputs)
            return out if bias is None else out.add_(bias)
    return linear(states, weight, bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: Callable[..., Tensor], states: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        # A frozen weight, as under LoRA, needs no record of its input.
        ctx.save_for_backward(states if ctx.needs_input_grad[2] else None, weight)
        ctx.weight = weight
        return product(states, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), (_, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        return (
            None,
            linear(gradient, weight.T) if wanted[0] else None,
            weight_gradient(ctx.weight, rows, states.reshape(len(rows), -1)) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


def weight_gradient(weight: Tensor, gradient: Tensor, states: Tensor) -> Tensor | None:
    """What autograd is to add to the weight's gradient; or None, if that has been done here."""
    if weight.is_leaf and weight.grad is not None and not _onednn_pays():
        # Made apart and then added, it would cross the memory three more times.
        weight.grad.addmm_(gradient.T, states)
        return None
    return linear(gradient.T, states.T)


def _onednn(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


@cache
def _onednn_pays() -> bool:
    """The operator is not public, so it is tried before it is trusted."""
    with suppress(AttributeError, OSError, RuntimeError, TypeError):
        if (
            torch.backends.mkl.is_available()
            and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
        ):
            weight = torch.arange(384 * 576.0, dtype=torch.float32).view(384, 576).sin()
            probe = weight[None, :7], weight, weight[0, :384]
            return torch.allclose(_onednn(*probe), F.linear(*probe), atol=1e-3)
    return False
