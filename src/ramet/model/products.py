"""Faster float32 linear layers for sampling on a CPU.

A decoding step multiplies a few rows by every weight. MKL spends much of that rearranging the
weight, so on Intel's processors that is done once. MKL keeps its best kernels from AMD's, where
oneDNN is faster. Neither gains on the large products of the learner, which are left alone.

The operators are not public, so each is tried before it is trusted.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MOST_PACKED_BYTES = 1.5e9
"""Packing makes a second copy, which a larger model may have no room for."""
_FEW_ROWS, _PACKED_FOR, _CALLS_BEFORE_PACKING = 160, 64, 4
"""It pays only on so few rows, and only once a layer has been called with them a few times."""


class Products:
    """Used under inference mode, and so only by the sampler."""

    def __init__(self, module: nn.Module) -> None:
        self._packed: dict[nn.Linear, Tensor] = {}
        self._calls: Counter[nn.Linear] = Counter()
        layers = [m for m in module.modules() if type(m) is nn.Linear and _suits(m.weight)]
        product: Callable[[nn.Linear, Tensor], Tensor]
        if layers and _onednn_works():
            product = _onednn
        elif 0 < sum(m.weight.nbytes for m in layers) <= _MOST_PACKED_BYTES and _packing_works():
            product = self._packed_if_it_pays
        else:
            return
        for layer in layers:
            layer.forward = partial(_forward, product, layer)  # type: ignore[method-assign]

    def forget(self) -> None:
        """The weights have changed, or the learner needs the memory."""
        self._packed.clear()
        self._calls.clear()

    def _packed_if_it_pays(self, layer: nn.Linear, states: Tensor) -> Tensor:
        # Each packed weight reserves megabytes, and one as thin as an adapter's gains nothing.
        if states.numel() < _FEW_ROWS * layer.in_features and min(layer.weight.shape) >= 128:
            self._calls[layer] += 1
        if self._calls[layer] <= _CALLS_BEFORE_PACKING:
            return F.linear(states, layer.weight, layer.bias)
        return _from_packed(self._packed, layer, states)


def _suits(weight: Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32


def _forward(
    product: Callable[[nn.Linear, Tensor], Tensor], layer: nn.Linear, states: Tensor
) -> Tensor:
    if torch.is_inference_mode_enabled() and states.numel():
        return product(layer, states)
    return F.linear(states, layer.weight, layer.bias)


def _onednn(layer: nn.Linear, states: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(states, layer.weight, layer.bias, "none", [], "")


def _from_packed(packed: dict[nn.Linear, Tensor], layer: nn.Linear, states: Tensor) -> Tensor:
    weight = layer.weight
    if layer not in packed:
        packed[layer] = torch.ops.mkl._mkl_reorder_linear_weight(weight, _PACKED_FOR)
    rows = states.numel() // weight.shape[1]
    return torch.ops.mkl._mkl_linear(states, packed[layer], weight, layer.bias, rows)


@cache
def _onednn_works() -> bool:
    return _made_by("AuthenticAMD") and _agrees(_onednn)


@cache
def _packing_works() -> bool:
    return _made_by("GenuineIntel") and _agrees(partial(_from_packed, {}))


def _made_by(vendor: str) -> bool:
    with suppress(OSError):
        return torch.backends.mkl.is_available() and vendor in Path("/proc/cpuinfo").read_text()
    return False


@torch.no_grad()
def _agrees(product: Callable[[nn.Linear, Tensor], Tensor]) -> bool:
    """For any number of rows, and not only the one that a weight was packed for."""
    with suppress(AttributeError, RuntimeError, TypeError), torch.random.fork_rng(devices=[]):
        layer = nn.Linear(576, 384, dtype=torch.float32)
        probes = (torch.randn(1, rows, 576, dtype=torch.float32) for rows in (1, 7, 64, 600))
        return all(torch.allclose(product(layer, x), layer(x), atol=1e-4) for x in probes)
    return False
