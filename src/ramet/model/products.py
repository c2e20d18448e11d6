"""Faster float32 linear layers for sampling on a CPU.

A decoding step multiplies a few rows by every weight, which `kernels/linear.c` does without
rearranging the weight. MKL keeps its best kernels from AMD's processors, so there the other
products go to oneDNN. Neither gains on the large products of the learner, which are left alone.
"""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ramet.model.kernels.build import kernels_for

_FEW_ROWS = 160


def quicken_products(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, states: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    # Only the sampler runs under inference mode.
    if not (torch.is_inference_mode_enabled() and states.numel()):
        return F.linear(states, weight, bias)
    (outputs, inputs), kernels = weight.shape, kernels_for(states, weight)
    rows = states.numel() // inputs
    fits = kernels and inputs % kernels.lanes == outputs % kernels.lanes == 0
    if kernels and fits and 1 < rows <= _FEW_ROWS and weight.is_contiguous():
        out = states.new_empty((*states.shape[:-1], outputs))
        kernels("linear", out, states.contiguous(), weight, rows, inputs, outputs)
        return out if bias is None else out.add_(bias)
    return (_onednn if _onednn_pays() else F.linear)(states, weight, bias)


def _onednn(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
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
