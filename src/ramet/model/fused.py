"""The attention and MLP modules of the commonest families, in fewer passes over memory.

Projections are still called as modules, so adapters and sharding work as before. The model's own
forward pass runs wherever the kernels cannot, and the check at load compares the two.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ramet.model.attention import attend
from ramet.model.kernels.build import kernels_for
from ramet.model.kernels.rows import Rotate, SwiGLU

FAMILIES = ("Llama", "Qwen2", "Qwen3", "Granite")


def fuse_layers(module: nn.Module) -> None:
    for layer in module.modules():
        name, config = type(layer).__name__, getattr(layer, "config", None)
        # A model with code of its own may have other classes of these names.
        if not type(layer).__module__.startswith("transformers.models."):
            continue
        if name.removesuffix("Attention") in FAMILIES:
            layer.forward = partial(_attention, layer, layer.forward)
        elif name.removesuffix("MLP") in FAMILIES and getattr(config, "hidden_act", "") == "silu":
            layer.forward = partial(_mlp, layer)


def _mlp(layer: Any, states: Tensor) -> Tensor:
    gate, up = layer.gate_proj(states), layer.up_proj(states)
    kernels = kernels_for(gate, up)
    return layer.down_proj(SwiGLU.run(kernels, gate, up) if kernels else layer.act_fn(gate) * up)


def _attention(layer: Any, own: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
    if args or "tree_plan" not in inputs:
        return own(*args, **inputs)
    states, angles = inputs["hidden_states"], inputs["position_embeddings"]
    if angles[0].shape[-1] != layer.head_dim or not (kernels := kernels_for(states, *angles)):
        return own(**inputs)
    shape = states.shape[1], -1, layer.head_dim
    q, k, v = (part(states).view(shape) for part in (layer.q_proj, layer.k_proj, layer.v_proj))
    if "q_norm" in layer._modules:
        q, k = layer.q_norm(q), layer.k_norm(k)
    q, k = Rotate.run(kernels, q, *angles), Rotate.run(kernels, k, *angles)
    window = vars(layer).get("sliding_window")
    out = attend(inputs["tree_plan"], layer.layer_idx, q, k, v, layer.scaling, window)
    return layer.o_proj(out.view(1, len(out), -1)), None
