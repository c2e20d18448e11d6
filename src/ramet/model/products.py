"""Faster linear layers on a CPU.

A decoding step multiplies a few rows by every weight, which `kernels/linear.c` does without
rearranging the weight. MKL keeps its AVX-512 kernels from AMD's processors, so there the other
float32 products go to oneDNN, at twice the speed.
"""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ramet.model.kernels.build import kernels_for

_FEW_ROWS = 160


def quicken_products(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through the faster of torch's two libraries."""
    plain = weight.is_cpu and states.dtype == weight.dtype == torch.float32
    if plain and states.numel() and _onednn_pays():
        return (_Product.apply if torch.is_grad_enabled() else _onednn)(states, weight, bias)
    return F.linear(states, weight, bias)


def _forward(layer: nn.Linear, states: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    # Only the sampler runs under inference mode.
    kernels = torch.is_inference_mode_enabled() and kernels_for(states, weight)
    if kernels and kernels.has_linear and weight.is_contiguous():
        (outputs, inputs), size = weight.shape, 4 // weight.itemsize
        rows, words = states.numel() // inputs, inputs // size
        if (
            1 < rows <= _FEW_ROWS
            and inputs % (size * kernels.lanes) == outputs % kernels.lanes == 0
        ):
            out = states.new_empty((*states.shape[:-1], outputs))
            kernels("linear", out, states.contiguous(), weight, rows, words, outputs)
            return out if bias is None else out.add_(bias)
    return linear(states, weight, bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A frozen weight, as under LoRA, needs no record of its input.
        ctx.save_for_backward(states if ctx.needs_input_grad[1] else None, weight)
        return _onednn(states, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        return (
            _onednn(gradient, weight.T) if wanted[0] else None,
            _onednn(rows.T, states.reshape(len(rows), -1).T) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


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
