"""Loading a model's parts from a folder or the Hub. No pickle, and no code unless asked."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ramet.core.errors import InputError, OutOfMemory, is_out_of_memory
from ramet.model.allocator import LARGE_MODELS, free_unused_models
from ramet.model.device import Device
from ramet.model.four_bit import dequantize, load_in_4bit, packed_layers
from ramet.model.lora import Lora, add_adapter, check_targets, load_adapter
from ramet.model.model import Model
from ramet.model.multimodal import auto_class, freeze_other_parts, processor_files
from ramet.model.source import Source
from ramet.model.vocabulary import Vocabulary

_LARGE = 10**7
NO_CODE: dict[str, Any] = {"use_safetensors": True, "use_kernels": False}
"""For `from_pretrained`, which would unpickle weights, and on a GPU run kernels from the Hub."""
LOADING = threading.Lock()
"""transformers patches its own classes while it loads. Two loads at once leave them patched."""


def load_tokenizer(source: Source) -> Any:
    _config(source)
    if source.other_tokenizer:
        source = Source(source.other_tokenizer, None, source.trust_remote_code, "--tokenizer")
    return load_part(AutoTokenizer.from_pretrained, source, source.tokenizer)


def vocabulary_of(source: Source) -> Vocabulary:
    return Vocabulary(partial(load_tokenizer, source))


def context_limit(source: Source) -> int | None:
    """How many positions the model was built for, if it says."""
    return getattr(_config(source).get_text_config(), "max_position_embeddings", None)


def ties_embeddings(source: Source) -> bool:
    return bool(getattr(_config(source), "tie_word_embeddings", False))


def is_stored_in_float32(source: Source) -> bool:
    return _config(source).dtype == torch.float32


def is_quantized(source: Source) -> bool:
    return bool(getattr(_config(source), "quantization_config", None))


def configured_end_ids(source: Source) -> list[int]:
    """The end tokens of the generation config, or of the model's config where it has none."""
    try:
        ids = GenerationConfig.from_pretrained(source.base).eos_token_id
    except OSError:
        ids = getattr(_config(source).get_text_config(), "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(ids or [])


def empty_module(source: Source) -> Any:
    """The model's layers, with no weights in them."""
    config = _config(source)
    with torch.device("meta"):
        return load_part(lambda _, **trust: auto_class(config).from_config(config, **trust), source)


def check_layers(source: Source, targets: Sequence[str]) -> None:
    check_targets(empty_module(source), targets)


def load_weights(
    source: Source, dtype: torch.dtype | str, lora: Lora | None = None, *, unpacked: bool = False
) -> tuple[Any, Any | None]:
    """The module, and peft's model around it if it has an adapter: its own, or else a new one.

    With `unpacked`, 4-bit weights become plain ones of the same values.
    """
    transformers.logging.disable_progress_bar()
    if Path(source.base).is_dir():
        # An adapter records this name, and may be loaded from another working folder.
        source = replace(source, base=str(Path(source.base).resolve()))
    loader = auto_class(_config(source)).from_pretrained
    load = partial(load_part, loader, source, **NO_CODE)
    if source.in_4bit and not is_quantized(source):
        assert isinstance(dtype, torch.dtype)
        module = load_in_4bit(load, dtype)
    else:
        module = load(dtype=dtype)
    if unpacked and packed_layers(module):
        dequantize(module)
    processor_files(module)  # A download that fails should do so now, and not at the save.
    if module.num_parameters() >= _LARGE:
        LARGE_MODELS.add(module)
    return module, with_adapter(module, source, lora)


def with_adapter(module: Any, source: Source, lora: Lora | None) -> Any | None:
    if source.adapter:
        adapter = load_adapter(module, source.adapter, lora.dropout if lora else 0.0)
    else:
        adapter = add_adapter(module, lora) if lora else None
    freeze_other_parts(module)
    return adapter


def load_model(
    source: Source,
    device: str = "auto",
    dtype: str = "auto",
    max_context: int | None = None,
    lora: Lora | None = None,
) -> Model:
    free_unused_models()
    target = Device.named(device)
    target.prepare()
    module, adapter = load_weights(source, target.dtype(dtype), lora)
    model = Model(module.to(target.torch), max_context, adapter)
    model.vocabulary = vocabulary_of(source)
    return model


def _config(source: Source) -> Any:
    path, label = Path(source.base), f"{source.flag} {source.base}"
    if path.is_dir() and not (path / "config.json").is_file():
        hint = f" Did you mean {path / 'model'}?" if (path / "model").is_dir() else ""
        raise InputError(f"{label}: the folder has no config.json.{hint}")
    local = path.exists() or source.base.startswith((".", "/")) or source.base.count("/") > 1
    if local and not path.is_dir():
        raise InputError(f"{label}: there is no such folder")
    return load_part(AutoConfig.from_pretrained, source)


def load_part(loader: Callable[..., Any], source: Source, name: str = "", **options: Any) -> Any:
    name = name or source.base
    try:
        with LOADING:
            return loader(name, trust_remote_code=source.trust_remote_code, **options)
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemory from error
        label = f"{source.flag} {source.base}"
        if "trust_remote_code" in str(error) and not source.trust_remote_code:
            raise InputError(
                f"{label} comes with code of its own; if you trust it, add --trust-remote-code"
            ) from error
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        where = (
            "the folder" if Path(name).is_dir() else "not a folder here, and the Hugging Face name"
        )
        raise InputError(f"{label}: {where} could not be loaded ({cause})") from error
