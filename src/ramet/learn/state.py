"""An optimiser's tensors in a checkpoint's folder: one safetensors file for each kind."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ramet.core.errors import InputError
from ramet.learn.optimizer import Optimizer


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
    with safe_open(folder / f"{kind}.safetensors", "pt") as file:
        names = file.keys()
        for name in names:
            yield name, file.get_tensor(name)
