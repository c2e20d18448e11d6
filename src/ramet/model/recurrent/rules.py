"""The gated delta rule and Mamba 2.

Both keep a matrix of [keys, values] for each head, so they share the step for a single token, and
the CPU's kernel for a stretch. Without that kernel, a stretch goes through the model's own scan.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ramet.model.device import kernels_for
from ramet.model.kernels.scan import scan

_CHUNK = 64

_Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]
"""Queries, keys, values, log-decays and any write strengths, in float32 and for each head."""


class DeltaRule:
    """Its inputs are queries, keys, values, log-decays and write strengths (beta)."""

    def __init__(self, own: Callable[..., Any], key: Tensor, value: Tensor, unit: bool) -> None:
        """`unit` says whether queries and keys are scaled to a length of 1."""
        self._own, self._unit = own, unit
        heads, width = value.shape[-2:]
        self.like = key.new_empty(0, heads, key.shape[-1], width, dtype=torch.float32)

    def scan(self, states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, g, beta = inputs
        if kernels := kernels_for(states, kernel="scan"):
            out, last = scan(kernels, states, *self._scaled(*inputs))
            return out.to(query.dtype), last
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": self._unit}
        options |= _chunks(query)
        return self._own(query, key, value, g=g, beta=beta, initial_state=states, **options)

    def step(self, advance: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return advance(*self._scaled(*inputs)).to(inputs[0].dtype)

    def _scaled(self, *inputs: Tensor) -> _Inputs:
        query, key, value, g, beta = (x.float() for x in inputs)
        scale = query.shape[-1] ** -0.5
        if self._unit:
            query, key = query * (_inverse_length(query) * scale), key * _inverse_length(key)
        else:
            query = query * scale
        return _for_each_head(query, value), _for_each_head(key, value), value, g, beta


class Mamba2:
    """Its inputs are x, the time steps, B and C. The skip connection (D) is left to the caller."""

    def __init__(self, own: Any, x: Tensor, a: Tensor, b: Tensor, chunk: int) -> None:
        self._own, self._rates, self._chunk = own, a, {"chunk_size": chunk}
        heads, width = x.shape[-2:]
        self.like = x.new_empty(0, heads, b.shape[-1], width, dtype=torch.float32)

    def scan(self, states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        if kernels := kernels_for(states, kernel="scan"):
            return scan(kernels, states, *self._scaled(*inputs))
        x, dt, b, c = inputs
        options = {"initial_states": states.mT, "return_final_states": True}
        out, final = self._own(x, dt, self._rates, b, c, **options, **self._chunk | _chunks(x))
        return out.float(), final.mT.float()

    def step(self, advance: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return advance(*self._scaled(*inputs))

    def _scaled(self, *inputs: Tensor) -> _Inputs:
        x, dt, b, c = (x.float() for x in inputs)
        return _for_each_head(c, x), _for_each_head(b, x), x * dt[..., None], dt * self._rates, None


def time_steps(dt: Tensor, bias: Tensor | None, softplus: bool, limit: Any) -> Tensor:
    """Mamba's, formed before the scan: padding must have a time step of exactly 0."""
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return (F.softplus(dt) if softplus else dt).clamp(*limit)


def step(
    table: Tensor,
    rows: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
) -> Tensor:
    """Each state decays, gains `key` times `value`, and is read by `query`. All are float32.

    With `beta`, the value is only that share of what the state lacks of it: the delta rule.
    """
    (_, heads, keys, width), decay = table.shape, log_decay.exp()
    if kernels := kernels_for(table, value, kernel="recur"):
        out = value.new_empty(len(rows), heads, width)
        inputs = [x.contiguous() for x in (query, key, value, decay)]
        strengths = None if beta is None else beta.contiguous()
        kernels("recur", out, table, rows, *inputs, strengths, len(rows), heads, keys, width)
        return out
    states = table.index_select(0, rows).mul_(decay[..., None, None])
    if beta is not None:
        value = (value - (key[..., None, :] @ states)[..., 0, :]) * beta[..., None]
    table.index_copy_(0, rows, states.addcmul_(key[..., None], value[..., None, :]))
    return (query[..., None, :] @ states)[..., 0, :]


def _inverse_length(x: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() + 1e-6).rsqrt()


def _for_each_head(shared: Tensor, value: Tensor) -> Tensor:
    group = value.shape[-2] // shared.shape[-2]
    return shared.repeat_interleave(group, -2) if group > 1 else shared


def _chunks(inputs: Tensor) -> dict[str, Any]:
    """A scan pads to whole chunks, and most stretches are short. A GPU's kernels set their own."""
    length = inputs.shape[1]
    return {"chunk_size": -(-length // -(-length // _CHUNK))} if inputs.is_cpu else {}
