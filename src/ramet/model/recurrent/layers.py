"""A hybrid's own layers on a trie.

Such a layer treats each token alone, but for its calls of a convolution and of a scan, which have
the same names in every model of transformers. Its code is run as it is, with those names bound to
functions that follow the trie.
"""

import inspect
import logging
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from transformers.activations import ACT2FN

from ramet.model.device import Device
from ramet.model.recurrent.plan import TokenMixer
from ramet.model.recurrent.rules import DeltaRule, Mamba2, time_steps

_CONVOLUTION = "causal_conv1d_forward"
_READS_A_STATE = "get_recurrent_state"
"""The method of transformers' cache that any recurrent layer calls."""


def follow_the_trie(module: nn.Module) -> tuple[list[nn.Module], list[str]]:
    """The layers that now take a `recurrent_plan`, and the names of any that cannot."""
    known, unknown = [], []
    logging.getLogger("transformers.integrations.hub_kernels").addFilter(_is_useful)
    for layer in module.modules():
        forward = inspect.unwrap(type(layer).forward)
        names = set(_names(forward))
        if _READS_A_STATE in names and not names & _SCANS.keys():
            unknown.append(type(layer).__name__)
        elif names & {_CONVOLUTION, *_SCANS}:
            on_trie = partial(_rebound(forward, layer), layer)
            layer.forward = partial(_forward, layer.forward, on_trie)
            known.append(layer)
    return known, unknown


def _is_useful(notice: logging.LogRecord) -> bool:
    """transformers advises packages that run only on a GPU. ramet calls only their scans."""
    text = notice.getMessage()
    helps = Device.named("auto").torch.type == "cuda" and "`causal_conv1d_" not in text
    return helps or "falling back to its reference" not in text


def _forward(
    own: Callable[..., Any], on_trie: Callable[..., Any], *args: Any, **inputs: Any
) -> Any:
    return (on_trie if "recurrent_plan" in inputs else own)(*args, **inputs)


def _helpers(function: Any) -> dict[str, Any]:
    """The functions of its own file that it calls, without their decorators."""
    plain = {name: _plain(function.__globals__.get(name)) for name in function.__code__.co_names}
    return {
        name: helper
        for name, helper in plain.items()
        if getattr(helper, "__globals__", None) is function.__globals__ and helper is not function
    }


def _plain(called: Any) -> Any:
    # Where the `kernels` package is installed, it wraps each function that it could replace.
    if isinstance(called, nn.Module):
        called = inspect.getclosurevars(type(called).forward).nonlocals.get("func")
    return inspect.unwrap(called) if inspect.isfunction(called) else None


def _names(function: Any) -> Iterator[str]:
    """Every global and attribute that it or one of its helpers uses."""
    if inspect.isfunction(function):
        yield from function.__code__.co_names
        for helper in _helpers(function).values():
            yield from helper.__code__.co_names


def _rebound(function: Any, layer: nn.Module) -> Callable[..., Any]:
    """A copy of the function. Other models in this process go on using the original."""
    scope = dict(function.__globals__)
    for name, helper in _helpers(function).items():
        if name == _CONVOLUTION:
            scope[name] = _convolution
        elif name in _SCANS:
            scope[name] = partial(_SCANS[name], layer, scope[name])
        elif _SCANS.keys() & helper.__code__.co_names:
            scope[name] = _rebound(helper, layer)
    parts = function.__name__, function.__defaults__, function.__closure__
    copy = FunctionType(function.__code__, scope, *parts)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _convolution(
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: None,
    layer_idx: int,
    activation: str | None = None,
    *,
    recurrent_plan: TokenMixer,
    **unused: Any,
) -> Tensor:
    """[1, channels, rows] in and out."""
    if conv1d.dilation != (1,):
        raise NotImplementedError("the convolution is dilated")
    out = recurrent_plan.convolve(conv1d, hidden_states[0].T)
    out = (out if conv1d.bias is None else out + conv1d.bias).to(hidden_states.dtype)
    return (ACT2FN[activation](out) if activation else out).T[None]


def _delta_rule(
    layer: nn.Module,
    own: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    recurrent_plan: TokenMixer,
    **unused: Any,
) -> tuple[Tensor, None]:
    rule = DeltaRule(own, key, value, use_qk_l2norm_in_kernel)
    return recurrent_plan.recur(layer, rule, [x[0] for x in (query, key, value, g, beta)])[
        None
    ], None


def _mamba2(
    layer: nn.Module,
    own: Callable[..., Any],
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    recurrent_plan: TokenMixer,
    **options: Any,
) -> Tensor:
    if options.get("z") is not None:
        raise NotImplementedError("the scan has a gate")
    dt = time_steps(dt, options["dt_bias"], options["dt_softplus"], options["dt_limit"])
    rule = Mamba2(own, x, a, b, options["chunk_size"])
    out = recurrent_plan.recur(layer, rule, [inputs[0] for inputs in (x, dt, b, c)])[None]
    return out.addcmul(options["D"][..., None], x)


_SCANS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
}
