"""Models, tokenizers and peft configs that are passed as objects, the way that TRL takes them.

ramet patches the layers of what it trains, and a run must be able to load its model again. So an
object is saved to the cache, under a hash of its contents, and the run names that folder.
"""

import hashlib
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ramet.core.cache import cache_folder
from ramet.core.errors import InputError

_LORA = {"r": "lora_rank", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout"}
_OF_NO_EFFECT = {"task_type", "inference_mode", "base_model_name_or_path", "revision"}


def as_folders(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, with those objects replaced by the plain options that mean the same."""
    options = dict(options)
    if "processing_class" in options:
        options["tokenizer"] = options.pop("processing_class")
    if (settings := options.pop("peft_config", None)) is not None:
        options = _lora_options(settings) | options
    tokenizer = options.get("tokenizer")
    if is_object(options.get("model")):
        options |= _saved_model("model", options["model"], tokenizer)
    elif is_object(tokenizer):
        options["tokenizer"] = _cached(_checked("tokenizer", tokenizer).save_pretrained)
    if is_object(options.get("teacher")):
        saved = _saved_model("teacher", options["teacher"], tokenizer)
        options["teacher"] = saved.get("adapter", saved["model"])
    return options


def is_object(value: Any) -> bool:
    return not isinstance(value, str | Path | None)


def copy_weights_back(model: Any, folder: Path) -> None:
    """Give a user's object the trained weights in `folder`, unless it has no layers for them."""
    from safetensors.torch import load_file

    from ramet.model.load import NO_CODE

    if not (adapter := folder / "adapter_model.safetensors").exists():
        model.load_state_dict(type(model).from_pretrained(folder, **NO_CODE).state_dict())
    elif hasattr(model, "peft_config"):
        import peft

        peft.set_peft_model_state_dict(model, load_file(adapter), model.active_adapter)


def _lora_options(settings: Any) -> dict[str, Any]:
    import peft

    if type(settings) is not peft.LoraConfig:
        raise InputError(f"peft_config must be a LoraConfig, not a {type(settings).__name__}")
    usual, known = vars(peft.LoraConfig()), {*_LORA, *_OF_NO_EFFECT, "target_modules"}
    others = [name for name, value in vars(settings).items() if value != usual.get(name)]
    others = [name for name in others if name not in known]
    targets = settings.target_modules
    if isinstance(targets, str) and targets != "all-linear":
        others.append("target_modules as a pattern")
    if others:
        raise InputError(
            f"peft_config has {', '.join(others)}, for which ramet has no option. Pass "
            "model=peft.get_peft_model(model, peft_config) instead"
        )
    options = {option: getattr(settings, name) for name, option in _LORA.items()}
    return options | {"lora_targets": () if isinstance(targets, str | None) else sorted(targets)}


def _saved_model(name: str, model: Any, tokenizer: Any) -> dict[str, Any]:
    from ramet.model.load import load_tokenizer
    from ramet.model.source import Source

    has_adapter = hasattr(_checked(name, model), "get_base_model")
    base = model.get_base_model() if has_adapter else model
    if not is_object(tokenizer):
        if not (place := str(tokenizer or base.name_or_path)):
            raise InputError(f"this {name} was not loaded by name, so pass its tokenizer too")
        tokenizer = load_tokenizer(Source(place, flag=f"the tokenizer of the {name}"))

    def save_base(folder: Path) -> None:
        pairs = base.state_dict().items()
        # peft wraps each layer that it adapts, and keeps the original inside.
        weights = {
            key.replace(".base_layer.", ".").replace(".original_module.", "."): weight
            for key, weight in pairs
            if ".lora_" not in key and ".modules_to_save." not in key
        }
        base.save_pretrained(folder, state_dict=weights)
        _checked("tokenizer", tokenizer).save_pretrained(folder)

    def save_adapter(folder: Path) -> None:
        import peft
        from safetensors.torch import save_file

        settings = peft.LoraConfig(**model.active_peft_config.to_dict())
        settings.base_model_name_or_path = options["model"]
        if isinstance(settings.target_modules, set):  # A set's order would change the hash.
            settings.target_modules = sorted(settings.target_modules)
        settings.save_pretrained(str(folder))
        weights = peft.get_peft_model_state_dict(model, None, model.active_adapter, False, False)
        save_file(weights, folder / "adapter_model.safetensors")

    options = {"model": _cached(save_base), "tokenizer": None}
    if has_adapter:
        options |= {"adapter": _cached(save_adapter)}
    return options


def _checked(name: str, thing: Any) -> Any:
    if not hasattr(thing, "save_pretrained"):
        kind = type(thing).__name__
        raise InputError(f"{name} must be a name, a folder or transformers' object, not a {kind}")
    return thing


def _cached(write: Callable[[Path], object]) -> str:
    (home := cache_folder() / "objects").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        write(draft)
        digest = hashlib.sha256()
        for path in sorted(path for path in draft.rglob("*") if path.is_file()):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        if not (folder := home / digest.hexdigest()[:16]).exists():
            draft.rename(folder)
    return str(folder)
