"""The proof of a save: the folder, loaded as its user would load it, is the trained model."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from ramet.core.errors import SaveDiffers, describe, is_out_of_memory
from ramet.model import four_bit
from ramet.model.allocator import LARGE_MODELS, free_unused_models, return_freed_memory
from ramet.model.checks import difference
from ramet.model.load import LOADING, NO_CODE
from ramet.model.lora import WEIGHTS, embedding_rows
from ramet.model.multimodal import auto_class

_TEXTS = (
    "The answer is four, because two and two make four.",
    "Here is a list of the names in the table, in order.",
    "Thank you for your question. I will reply with one word.",
)


@dataclass(frozen=True)
class Expected:
    """The trained model's logits on a few texts."""

    ids: list[np.ndarray]
    logits: list[Tensor]
    dtype: torch.dtype
    """The narrowest that they have met, which sets how close others must be."""

    @classmethod
    @torch.no_grad()
    def of(
        cls, logits: Callable[[np.ndarray], Tensor], tokenizer: Any, dtype: torch.dtype
    ) -> "Expected":
        ids = [np.array(tokenizer.encode(text)[:16]) for text in _TEXTS]
        return cls(ids, [logits(own).float().cpu() for own in ids], dtype)


def plain_logits(module: Any, ids: np.ndarray) -> Tensor:
    """The module's own float32 logits, on the CPU."""
    # transformers puts a checkpoint that is stored quantised on a GPU, if there is one.
    tokens = torch.from_numpy(ids)[None].to(module.device)
    return module(input_ids=tokens, use_cache=False).logits[0].float().cpu()


@torch.no_grad()
def prove(
    folder: Path,
    module: Any,
    expected: Expected,
    tokenizer: Any,
    end_ids: Collection[int],
    trust: bool,
) -> None:
    """Raises `SaveDiffers`, with the cause. `module` has the weights that were to be saved."""
    return_freed_memory()  # The passes are over, and a second model is about to be read.
    try:
        problem = _other_tokens(folder, tokenizer, trust)
        problem = problem or _other_stop(folder, tokenizer, end_ids)
        problem = problem or _other_model(_as_its_user(folder, module, trust), module, expected)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        problem = f"it does not load ({describe(error).splitlines()[0]})"
    free_unused_models()
    if problem:
        raise SaveDiffers(problem)


def _as_its_user(folder: Path, module: Any, trust: bool) -> Any:
    """In the format that it is stored in, and so as no more than a map of its files."""
    is_adapter = (folder / WEIGHTS).is_file()
    # Only eager attention has every model's full definition.
    options = NO_CODE | {"trust_remote_code": trust, "attn_implementation": "eager"}
    name = module.name_or_path if is_adapter else folder
    load = partial(auto_class(module.config).from_pretrained, name, **options)
    with LOADING:
        loaded = four_bit.quantized(load) if four_bit.was_quantized_at_load(module) else load()
    four_bit.avoid_bfloat16_kernel(loaded)
    if module in LARGE_MODELS:
        LARGE_MODELS.add(loaded)
    if is_adapter:
        from peft import PeftModel

        if rows := embedding_rows(loaded, folder):
            loaded.resize_token_embeddings(rows, mean_resizing=False)
        PeftModel.from_pretrained(loaded, folder, torch_device="cpu")
    return loaded.eval()


def _other_model(loaded: Any, module: Any, expected: Expected) -> str | None:
    theirs = dict(loaded.named_parameters(remove_duplicate=False))
    for name, ours in module.named_parameters(remove_duplicate=False):
        if name not in theirs or theirs[name].shape != ours.shape:
            return f"it lacks the weight {name}"
        dtype = min(theirs[name].dtype, ours.dtype, key=lambda dtype: dtype.itemsize)
        dtype = ours.dtype if dtype.itemsize == ours.itemsize else dtype
        pair = theirs[name].data.to("cpu", dtype), ours.data.to("cpu", dtype)
        if not torch.equal(*pair):
            return f"its weight {name} is not the trained one"
    exact = loaded.dtype == expected.dtype == torch.float32
    # In bfloat16, rounding can tip one text's attention. A fault shows on all of them.
    for ids, logits in zip(expected.ids, expected.logits, strict=True):
        own = plain_logits(loaded, ids)
        if not (problem := difference(own, logits, torch.float32 if exact else torch.bfloat16)):
            return None
    return f"{problem}, though it has the weights that were saved"


def _other_stop(folder: Path, tokenizer: Any, end_ids: Collection[int]) -> str | None:
    stored = GenerationConfig.from_pretrained(folder).eos_token_id
    differing = set(end_ids) ^ set(np.ravel(stored).tolist()) if end_ids else ()
    return next((f"it differs on ending at {tokenizer.decode([n])!r}" for n in differing), None)


def _other_tokens(folder: Path, tokenizer: Any, trust: bool) -> str | None:
    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    if loaded.chat_template != tokenizer.chat_template:
        return "its chat template is not the one that it was trained with"
    text = "\n".join([*_TEXTS, *tokenizer.get_added_vocab()])
    return None if loaded.encode(text) == tokenizer.encode(text) else "it tokenizes text otherwise"
