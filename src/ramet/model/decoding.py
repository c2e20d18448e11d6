"""A decoder layer of the Llama kind in one call of `kernels/layer.c`, for the sampler."""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn

from ramet.model.activations import Activations
from ramet.model.attention import TreePlan
from ramet.model.kernels.build import kernels_for
from ramet.model.products import FEW_ROWS

_PRODUCTS = 7
_POINTERS = 3 * _PRODUCTS + 9


class _Layer(ctypes.Structure):
    _fields_ = (
        ("pointers", ctypes.c_void_p * _POINTERS),
        *((name, ctypes.c_long) for name in ("width", "mlp_width")),
        *((name, ctypes.c_float) for name in ("eps", "residual_factor")),
    )


def decode(
    layer: Any, states: Tensor, angles: tuple[Tensor, Tensor], plan: TreePlan, kept: Activations
) -> Tensor | None:
    """The layer's output, unless it has an adapter or a shape that the kernel does not take."""
    (_, rows, width), room = states.shape, getattr(plan.store, "room", None)
    # A module's usual way to its parts would take as long as all the rest of this function.
    own = layer._modules
    attention, mlp = own["self_attn"], own["mlp"]._modules
    parts, dim = attention._modules, attention.head_dim
    products = [parts[name] for name in ("q_proj", "k_proj", "v_proj", "o_proj")]
    products += [mlp[name] for name in ("gate_proj", "up_proj", "down_proj")]
    if not room or rows > FEW_ROWS or any(type(p) is not nn.Linear for p in products):
        return None
    norms = [own["input_layernorm"], own["post_attention_layernorm"]]
    norms += [parts.get("q_norm"), parts.get("k_norm")]
    weights = [p._parameters[name] for p in products for name in ("weight", "bias")]
    weights += [None if norm is None else norm._parameters["weight"] for norm in norms]
    given = [states, *angles, *(weight for weight in weights if weight is not None)]
    kernels = kernels_for(*given)
    if not (
        kernels
        and all(kernels.multiplies(p.in_features, p.out_features) for p in products)
        and all(tensor.is_contiguous() for tensor in given)
        and angles[0].shape == (1, rows, dim)
    ):
        return None

    outs = [
        states.new_empty(rows, p.out_features) if (out := kept.room(p)) is None else out
        for p in products
    ]
    heads, kv_heads = products[0].out_features // dim, products[1].out_features // dim
    like = states.new_empty(0, kv_heads, dim)
    keys, values = room(attention.layer_idx, like, like)
    lanes = plan.lanes(kernels, heads // kv_heads, vars(attention).get("sliding_window") or None)
    tensors = [t for n, out in enumerate(outs) for t in (*weights[2 * n : 2 * n + 2], out)]
    tensors += [*weights[2 * _PRODUCTS :], *angles, keys, values, plan.slots]
    described = _Layer(
        tuple(None if tensor is None else tensor.data_ptr() for tensor in tensors),
        width,
        products[-1].in_features,
        norms[0].variance_epsilon,
        vars(layer).get("residual_multiplier", 1.0),
    )
    out = torch.empty_like(states)
    kernels("layer", out, states, described, lanes.plan(rows, heads, keys, attention.scaling))
    return out
