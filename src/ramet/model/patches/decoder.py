"""All layers of a model of the Llama kind in one call of `kernels/decoder.c`, for the sampler."""

import ctypes
import struct
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ramet.model.attention import TreePlan
from ramet.model.device import kernels_for
from ramet.model.kernels.attention import plan_of
from ramet.model.kernels.interface import AttentionShape, Kernels
from ramet.model.patches.activations import Activations
from ramet.model.patches.mlp import swiglu_parts
from ramet.model.patches.norms import epsilon_of
from ramet.model.patches.probes import Mixer, agree, noise, with_parts
from ramet.model.patches.projection import Projection
from ramet.model.patches.rotary import layout_of

_PARTS = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")


class _Layer(NamedTuple):
    modules: list[nn.Module]
    projections: list[Projection]
    weights: list[Tensor | None]
    """In the order of the kernel's `Layer`."""
    window: int | None
    shared: tuple[Any, ...]
    """The scale of attention, the norms' epsilon, the factor on each branch, and the shapes."""


class Decoder:
    def __init__(self, base: Any, layers: list[_Layer], kernels: Kernels) -> None:
        self._base, self._kernels = base, kernels
        self._modules, self._projections, self._weights, self._windows, _ = zip(
            *layers, strict=True
        )
        (q, k, *_, down), dim = layers[0].projections, base.layers[0].self_attn.head_dim
        self._scale, eps, factor, *_ = layers[0].shared
        self._heads = len(q.weight) // dim
        self._key = k.weight.new_empty(0, len(k.weight) // dim, dim)
        self._numbers = *down.weight.shape, eps, factor

    @classmethod
    def of(cls, base: Any) -> "Decoder | None":
        """None for another kind of model or of adapter, or for sizes that the kernels refuse."""
        if base._modules.keys() != {"embed_tokens", "layers", "norm", "rotary_emb"}:
            return None
        turned = getattr(base.rotary_emb, "inv_freq", ())
        layers = [described for layer in base.layers if (described := _described(layer))]
        if len(layers) < len(base.layers) or len({layer.shared for layer in layers}) != 1:
            return None
        if 2 * len(turned) != base.layers[0].self_attn.head_dim:
            return None
        kernels, weights = kernels_for(*base.parameters()), base.parameters()
        if not (kernels and all(weight.is_contiguous() for weight in weights)):
            return None
        fit = all(kernels.multiplies(*p.weight.shape[::-1]) for p in layers[0].projections)
        return cls(base, layers, kernels) if fit else None

    def run(self, ids: Tensor, positions: Tensor, plan: TreePlan, kept: Activations) -> Tensor:
        """What the model's own base gives for [1, rows] of ids, as [rows, width].

        The plan's store is written in place, through its `room`, as the sampler's cache has.
        """
        store: Any = plan.store
        base, rows, (_, kv_heads, dim) = self._base, ids.shape[1], self._key.shape
        states = base.embed_tokens(ids) * getattr(base, "embedding_multiplier", 1)
        angles = [part.contiguous() for part in base.rotary_emb(states, positions)]
        assert all(a.shape[1:] == (rows, dim) for a in angles)
        assert all(tensor.dtype == self._key.dtype for tensor in (states, *angles))

        caches = [store.room(n, self._key, self._key) for n in range(len(self._weights))]
        shape = AttentionShape(kv_heads, self._heads // kv_heads, dim)
        sizes = rows, self._heads, min((keys for keys, _ in caches), key=len), self._scale
        plans = {
            window: plan_of(plan.lanes(self._kernels, shape, window), *sizes)
            for window in set(self._windows)
        }
        addresses: list[int] = []
        for n, weights in enumerate(self._weights):
            tensors = (*weights, *map(kept.room, self._modules[n]), *caches[n])
            addresses += [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
            addresses.append(ctypes.addressof(plans[self._windows[n]]))
            for projection in self._projections[n]:
                addresses += _adapter(projection)
        layers = torch.tensor(addresses, dtype=torch.int64)
        self._kernels("decode", states, layers, len(caches), *angles, plan.slots, *self._numbers)
        return base.norm(states)[0]


def _adapter(projection: Projection) -> tuple[int, ...]:
    """The kernel's `Adapter`, as 64-bit words."""
    *_, a, b, scale = projection
    if a is None or b is None:
        return 0, 0, 0, 0
    return a.data_ptr(), b.data_ptr(), len(a), *struct.unpack("q", struct.pack("d", scale))


def _described(layer: Any) -> _Layer | None:
    """None unless each part, and the way that they are joined, is seen to be the kernel's."""
    if layer._modules.keys() != set(_PARTS):
        return None
    layout, mlp = layout_of(layer.self_attn), swiglu_parts(layer.mlp)
    factor = float(getattr(layer, "residual_multiplier", 1))
    if not (layout and mlp and _is_pre_norm(layer, factor)):
        return None
    modules = [getattr(layer.self_attn, name) for name in layout.projections]
    modules += [getattr(layer.mlp, name) for name in mlp]
    projections = [own for module in modules if (own := Projection.of(module, learning=False))]
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    norms += [getattr(layer.self_attn, name) for name in layout.norms]
    eps, *others = set(map(epsilon_of, norms))
    if eps is None or others or len(projections) < len(modules):
        return None
    weights = [*(p.weight for p in projections), *(p.bias for p in projections)]
    weights += [norm.weight for norm in norms] + [None] * (4 - len(norms))
    shared = layout.scale, eps, factor, *(p.weight.shape for p in projections)
    return _Layer(modules, projections, weights, layout.window or None, shared)


def _is_pre_norm(layer: nn.Module, factor: float) -> bool:
    before, attend, between, mlp = map(Mixer, range(4))
    parts = before, lambda hidden_states, **_: (attend(hidden_states), None), between, mlp
    stand_in, states = with_parts(layer, **dict(zip(_PARTS, parts, strict=True))), noise(1, 3, 16)
    middle = states + attend(before(states)) * factor
    own = partial(type(layer).forward, stand_in, states, position_embeddings=None)
    return agree(own, lambda: middle + mlp(between(middle)) * factor)
