"""Frozen weights in 4 bits, through bitsandbytes: loading them, and making them whole again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from ramet.core.errors import require
from ramet.model.allocator import large_blocks_apart, mapped_files, page_out, return_freed_memory

QUANTIZATION = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
"""The arguments of `BitsAndBytesConfig` that give the base of `--load-in-4bit`."""
BYTES_A_WEIGHT = 0.5 + 4 / 64
"""Each block of 64 has a float32 scale."""


def quantized(load: Callable[..., Any]) -> Any:
    """The 4-bit module as transformers makes it. `load` takes the options of `from_pretrained`.

    An adapter fits only the very 4-bit weights that it was trained on. So they are made from the
    numbers as they are stored, and on the CPU, whatever `--dtype` and `--device` are.
    """
    require("bitsandbytes", "bitsandbytes")
    settings, others = BitsAndBytesConfig(**QUANTIZATION), mapped_files()

    def after_each_weight(*_: object) -> None:
        # Packing one takes several times its size for a moment, and reads its part of the file.
        return_freed_memory()
        page_out(mapped_files() - others)

    with large_blocks_apart(), register_module_parameter_registration_hook(after_each_weight):
        return load(quantization_config=settings, dtype="auto", device_map={"": "cpu"})


def load_in_4bit(load: Callable[..., Any], dtype: torch.dtype) -> Any:
    """A 4-bit module that computes in `dtype`."""
    module = quantized(load)
    for layer in packed_layers(module).values():
        # bitsandbytes unpacks to the first for the forward pass, and to the second for the other.
        layer.compute_dtype = layer.weight.quant_state.dtype = dtype
    avoid_bfloat16_kernel(module)
    for weight in module.parameters():
        if weight.is_floating_point():
            # Even one that is a view would keep all of the checkpoint's file in memory.
            weight.data = weight.data.to(dtype, copy=True)
    module.config.dtype = dtype
    return_freed_memory()
    return module


def avoid_bfloat16_kernel(module: nn.Module) -> None:
    """With AVX-512 BF16, bitsandbytes would move to one that rounds and has no gradient."""
    for layer in packed_layers(module).values():
        layer.support_avx512bf16_for_cpu = False


def is_packed(layer: nn.Module) -> bool:
    kind = type(layer)
    return kind.__name__ == "Linear4bit" and kind.__module__.startswith("bitsandbytes.")


def packed_layers(module: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in module.named_modules() if is_packed(layer)}


def was_quantized_at_load(module: Any) -> bool:
    """Whether its checkpoint has other weights than those that it computes with."""
    return bool(packed_layers(module)) and not module.hf_quantizer.pre_quantized


def unpacked(layer: Any) -> Tensor:
    """The weight, as [outputs, inputs]."""
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def dequantize(module: Any) -> None:
    """Make a 4-bit module a plain one that computes the same. It must have no adapter yet.

    peft would round a merged weight to 4 bits again, which loses most of what was learnt.
    transformers' own `dequantize` leaves GPT-2's weights transposed.
    """
    for name, layer in packed_layers(module).items():
        weight, transposed = unpacked(layer), layer.source_cls is Conv1D
        outputs, inputs = weight.shape
        with torch.device("meta"):
            whole = Conv1D(outputs, inputs) if transposed else nn.Linear(inputs, outputs)
        whole.weight = nn.Parameter(weight.T.contiguous() if transposed else weight)
        whole.bias = layer.bias
        module.set_submodule(name, whole)
    module.hf_quantizer.remove_quantization_config(module)
    module.is_loaded_in_4bit = False
