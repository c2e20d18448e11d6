"""Faster linear layers on a CPU.

A decoding step multiplies a few rows by every weight, which `kernels/linear.c` does without
rearranging the weight. MKL keeps its best kernels from AMD's processors. There the other matmuls
go to `kernels/product.c`: those in float32 under AVX2, and those in bfloat16 under AVX-512 BF16.
The rest in float32 go to oneDNN. Under AMX, `tile_linear.c` and `tile_product.c` take bfloat16.
"""

import ctypes
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ramet.model.device import kernels_for
from ramet.model.kernels.interface import Kernels

FEW_ROWS = 160
_MOST_THREADS = 8
"""`product.c` deals out only rows, and has too few of them for more. `tile_product.c` has not
been timed on more."""
_NARROWEST = 64
"""In bfloat16, the kernels are slower than torch on a matrix that is narrower, such as LoRA's."""


def quicken_matmuls(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the fastest means on this processor."""
    is_float = states.dtype == weight.dtype == torch.float32
    if states.is_cpu and states.numel() and (is_float or _own_kernels(states, weight)):
        return (_Matmul.apply if torch.is_grad_enabled() else _linear)(states, weight, bias)
    return F.linear(states, weight, bias)


def add_linear(total: Tensor, states: Tensor, weight: Tensor, scale: float = 1.0) -> Tensor:
    """`total += scale * states @ weight.T`, for matrices and with no graph."""
    if not total.is_cpu:
        return torch.addmm(total, states, weight.T, alpha=scale, out=total)
    states = states if scale == 1 else states * scale
    if total.is_contiguous() and (kernels := _own_kernels(states, weight)):
        if total.numel():
            _multiply(kernels, total, states, weight, add=True)
        return total
    if total.dtype == torch.float32 and _onednn_pays():
        return total.add_(linear(states, weight))
    return torch.addmm(total, states, weight.T, out=total)


def _forward(layer: nn.Linear, states: Tensor) -> Tensor:
    return project(states, layer.weight, layer.bias)


def project(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, which for the few rows of a decoding step has a kernel of its own."""
    # Only the sampler runs under inference mode.
    kernels = states.is_cpu and torch.is_inference_mode_enabled() and kernels_for(states, weight)
    if kernels and weight.is_contiguous():
        outputs, inputs = weight.shape
        rows = states.numel() // inputs
        if 1 < rows <= FEW_ROWS and kernels.multiplies(inputs, outputs):
            out = states.new_empty((*states.shape[:-1], outputs))
            kernels("linear", out, states.contiguous(), weight, rows, inputs, outputs)
            return out if bias is None else out.add_(bias)
    return linear(states, weight, bias)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Any) -> Tensor:
        # A frozen weight, as under LoRA, needs no record of its input.
        ctx.save_for_backward(states if ctx.needs_input_grad[1] else None, weight)
        ctx.weight = weight
        return _linear(states, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        return (
            linear(gradient, weight.T) if wanted[0] else None,
            weight_gradient(ctx.weight, rows, states.reshape(len(rows), -1)) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


def weight_gradient(weight: Tensor, gradient: Tensor, states: Tensor) -> Tensor | None:
    """What autograd is to add to the weight's gradient; or None, if that has been done here."""
    total = weight.grad if weight.is_leaf else None
    if _own_kernels(gradient.T, states.T):  # It can add to a float32 master's gradient.
        total = getattr(weight, "main_grad", total)
    if total is None:
        return linear(gradient.T, states.T)
    # Made apart and then added, it would cross the memory three more times.
    add_linear(total, gradient.T, states.T)
    return None


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (kernels := _own_kernels(states, weight)):
        return (_onednn if _onednn_pays() else F.linear)(states, weight, bias)
    out = states.new_empty((*states.shape[:-1], len(weight)))
    rows = states.reshape(-1, states.shape[-1])
    _multiply(kernels, out.view(len(rows), len(weight)), rows, weight, add=False)
    return out if bias is None else out.add_(bias)


def _own_kernels(states: Tensor, weight: Tensor) -> Kernels | None:
    wide = weight.dtype == torch.float32 or _least_size(states, weight) >= _NARROWEST
    suited = wide and states.is_cpu and torch.get_num_threads() <= _MOST_THREADS
    needed = "product" if _on_amd() else "has_tiles"
    return kernels_for(states, weight, kernel=needed) if suited else None


def _least_size(states: Tensor, weight: Tensor) -> int:
    return min(states.shape[:-1].numel(), *weight.shape)


def _multiply(kernels: Kernels, out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """`out` gets `a @ b.T`. It may be float32 where they are not."""
    if a.shape[1] != b.shape[1] or out.shape != (len(a), len(b)):
        raise ValueError(f"{list(a.shape)} does not fit a weight of {list(b.shape)}")
    factors = [x if 1 in x.stride() else x.contiguous() for x in (a, b)]
    left, right = ((ctypes.c_void_p(x.data_ptr()), *x.stride()) for x in factors)
    is_float = out.dtype == torch.float32
    kernels("product", out, is_float, *left, *right, *out.shape, a.shape[1], add)


def _onednn(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


@cache
def _on_amd() -> bool:
    with suppress(OSError):
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


@cache
def _onednn_pays() -> bool:
    """The operator is not public, so it is tried before it is trusted."""
    with suppress(AttributeError, RuntimeError, TypeError):
        if torch.backends.mkl.is_available() and _on_amd():
            weight = torch.arange(384 * 576.0, dtype=torch.float32).view(384, 576).sin()
            probe = weight[None, :7], weight, weight[0, :384]
            return torch.allclose(_onednn(*probe), F.linear(*probe), atol=1e-3)
    return False
