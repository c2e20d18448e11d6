"""Faster float32 linear layers for sampling on AMD processors.

torch hands float32 products to MKL, which keeps its best kernels for Intel's. oneDNN, which torch
also ships, is faster there on the few rows of a decoding step. It is no faster on the large
products of a backward pass, so those are left alone.
"""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def speed_up_products(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.Linear and _suits(layer.weight):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _suits(weight: Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32 and _helps()


@cache
def _helps() -> bool:
    # The operator is not public, so another release of torch may lack it or change it.
    with suppress(OSError, AttributeError, RuntimeError, TypeError):
        if (
            torch.backends.mkl.is_available()
            and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
        ):
            probe = torch.arange(6.0).view(2, 3)
            return torch.equal(_onednn(probe, probe, None), probe @ probe.T)
    return False


def _forward(layer: nn.Linear, states: Tensor) -> Tensor:
    plain = torch.is_grad_enabled() or not states.numel()
    return (F.linear if plain else _onednn)(states, layer.weight, layer.bias)


def _onednn(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
