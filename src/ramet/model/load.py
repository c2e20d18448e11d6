"""Loading a model's parts from a folder or the Hugging Face Hub. No remote code, no pickle."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from ramet.core.errors import InputError
from ramet.model.hardware import keep_freed_memory, pick_device, pick_dtype
from ramet.model.model import Model


def load_tokenizer(name: str) -> Any:
    _load(AutoConfig.from_pretrained, name, trust_remote_code=False)
    return _load(AutoTokenizer.from_pretrained, name, trust_remote_code=False)


def context_limit(name: str) -> int | None:
    """How many positions the model was built for, if it says."""
    config = _load(AutoConfig.from_pretrained, name, trust_remote_code=False).get_text_config()
    return getattr(config, "max_position_embeddings", None)


def configured_end_ids(name: str) -> list[int]:
    """The end tokens of the generation config, or of the model's config where it has none."""
    try:
        ids = GenerationConfig.from_pretrained(name).eos_token_id
    except OSError:
        config = _load(AutoConfig.from_pretrained, name, trust_remote_code=False)
        ids = getattr(config.get_text_config(), "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(ids or [])


def load_model(
    name: str, device: str = "auto", dtype: str = "auto", max_context: int | None = None
) -> Model:
    target = pick_device(device)
    if target.type == "cpu":
        keep_freed_memory()
    transformers.logging.disable_progress_bar()
    module = _load(
        AutoModelForCausalLM.from_pretrained,
        name,
        dtype=pick_dtype(dtype, target),
        trust_remote_code=False,
        use_safetensors=True,
    )
    return Model(module.to(target), max_context)


def _load(loader: Callable[..., Any], name: str, **options: Any) -> Any:
    path = Path(name)
    if path.is_dir() and not (path / "config.json").is_file():
        hint = f" Did you mean {path / 'model'}?" if (path / "model").is_dir() else ""
        raise InputError(f"--model {name}: the folder has no config.json.{hint}")
    if not path.is_dir() and (path.exists() or name.startswith((".", "/")) or name.count("/") > 1):
        raise InputError(f"--model {name}: there is no such folder")
    try:
        return loader(name, **options)
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        where = "the folder" if path.is_dir() else "not a folder here, and the Hugging Face name"
        raise InputError(f"--model {name}: {where} could not be loaded ({cause})") from error
