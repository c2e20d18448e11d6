"""An optimiser's tensors in a checkpoint's folder: a safetensors file for each kind, or rank."""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ramet.core.errors import InputError
from ramet.learner.optimizer import Optimizer


def save_state(optimizer: Optimizer, folder: Path) -> None:
    for kind, tensors in optimizer.state():
        whole = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(whole, folder / f"{kind}.safetensors")


def load_state(optimizer: Optimizer, folder: Path) -> None:
    try:
        optimizer.restore(partial(read_tensors, folder))
    except ValueError as error:
        raise InputError(f"{folder} does not fit this run: {error}") from error


def read_tensors(folder: Path, kind: str) -> Iterator[tuple[str, Tensor]]:
    if is_sharded(folder):
        yield from _from_shards(folder, kind)
        return
    with safe_open(folder / f"{kind}.safetensors", "pt") as file:
        names = file.keys()
        for name in names:
            yield name, file.get_tensor(name)


def is_sharded(folder: Path) -> bool:
    return any(folder.glob("shard-*.safetensors"))


def _from_shards(folder: Path, kind: str) -> Iterator[tuple[str, Tensor]]:
    from torch.distributed import checkpoint

    reader = checkpoint.HuggingFaceStorageReader(str(folder))
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
    tensors = {
        n: torch.empty(about.size) for n, about in stored.items() if n.startswith(f"{kind}/")
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        checkpoint.load(tensors, storage_reader=reader, no_dist=True)
    while tensors:
        name, tensor = tensors.popitem()
        yield name.removeprefix(f"{kind}/"), tensor[0] if kind == "step" else tensor
