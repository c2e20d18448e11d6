"""An embedding whose gradient is added to the rows that were read.

Autograd would make an array as large as the whole table in every pass, and then add all of it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def quicken_embeddings(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.Embedding and not (layer.max_norm or layer.scale_grad_by_freq):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Embedding, ids: Tensor) -> Tensor:
    if torch.is_grad_enabled() and hasattr(layer.weight, "main_grad"):
        return _Lookup.apply(ids, layer.weight, layer.padding_idx)
    return F.embedding(ids, layer.weight, layer.padding_idx)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Any, padding: int | None) -> Tensor:
        ctx.ids, ctx.total, ctx.padding = ids.flatten(), weight.main_grad, padding
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        trained = slice(None) if ctx.padding is None else ctx.ids != ctx.padding
        ctx.total.index_add_(0, ctx.ids[trained], gradient.flatten(0, -2)[trained].float())
        return None, None, None
