"""The kernel that runs a recurrent layer along stretches of tokens, with its gradient."""

from typing import Any

import torch
from torch import Tensor

from ramet.model.kernels.interface import Kernels


def scan(
    kernels: Kernels,
    states: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The outputs and the last states. Inputs are float32, as [sequences, tokens, heads, ...]."""
    inputs = states, query, key, value, log_decay, beta
    return _Scan.apply(kernels, *(x if x is None else x.contiguous() for x in inputs))


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, *inputs: Any) -> tuple[Tensor, Tensor]:
        first, query, key, value, log_decay, beta = inputs
        out, lacks, last = torch.empty_like(value), torch.empty_like(value), first.clone()
        ctx.kernels, ctx.sizes, decay = kernels, (*key.shape, value.shape[-1]), log_decay.exp()
        kernels("scan", out, lacks, last, query, key, value, decay, beta, *ctx.sizes)
        ctx.save_for_backward(first, lacks, query, key, value, decay, beta)
        return out, last

    @staticmethod
    def backward(ctx: Any, at_out: Tensor, at_last: Tensor) -> tuple[Tensor | None, ...]:
        first, lacks, query, key, value, decay, beta = ctx.saved_tensors
        at_query, at_key, at_value, at_beta = map(torch.empty_like, (query, key, value, decay))
        at_first = at_last.clone(memory_format=torch.contiguous_format)
        results = at_query, at_key, at_value, at_beta, at_first
        known = at_out.contiguous(), first, lacks, query, key, decay, beta
        ctx.kernels("scan_back", *results, *known, *ctx.sizes)
        # The gradient of a log-decay is the product of the state before it with that state's
        # gradient. From token to token, that product gains the value's part and loses the query's.
        change = (
            torch.linalg.vecdot(value, at_value) - torch.linalg.vecdot(query, at_query)
        ).double()
        start = torch.linalg.vecdot(first.flatten(2), at_first.flatten(2))[:, None]
        at_decay = (start + change.cumsum(1) - change).float()
        return (
            None,
            at_first,
            at_query,
            at_key,
            at_value,
            at_decay,
            None if beta is None else at_beta,
        )
