"""Compiling the kernels for this processor, once, and calling them."""

import ctypes
import hashlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ramet.core.errors import describe

log = logging.getLogger(__name__)

_FLAGS = {torch.float32: (), torch.bfloat16: ("-DBFLOAT16",)}
_SOURCES = Path(__file__).parent
_PLAIN = (Tensor, torch.nn.Parameter)


class Kernels:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self.lanes = self("lanes")
        """How many floats a vector holds."""
        self._word = self("word_size") if self.has("linear") else 0

    def has(self, name: str) -> bool:
        """Some kernels are compiled only for the processors and formats that they suit."""
        return hasattr(self._library, name)

    def multiplies(self, inputs: int, outputs: int) -> bool:
        """Whether `linear` exists here, and takes a weight of this shape."""
        return self._word > 0 and inputs % (self._word * self.lanes) == outputs % self.lanes == 0

    def __call__(self, name: str, *arguments: Any) -> int:
        """Tensors go as pointers. The caller answers for their shapes."""
        return getattr(self._library, name)(*map(_argument, arguments))


def kernels_for(first: Tensor, *others: Tensor) -> Kernels | None:
    """Those that can read these tensors, if any can."""
    dtype = first.dtype
    for tensor in (first, *others):
        # A subclass, such as a weight that ranks share, need not hold its own numbers.
        if not tensor.is_cpu or tensor.dtype != dtype or type(tensor) not in _PLAIN:
            return None
    return load(dtype)


@cache
def load(dtype: torch.dtype) -> Kernels | None:
    # Only GCC on Linux shares torch's own threads. A second pool would fight them for the cores.
    compiler = shutil.which("gcc") if sys.platform == "linux" else None
    if not compiler or dtype not in _FLAGS or os.environ.get("RAMET_KERNELS") == "0":
        return None
    try:
        return build([compiler, "-march=native", *_FLAGS[dtype]])
    except (OSError, RuntimeError) as error:
        log.warning("The CPU kernels did not compile, so steps are slower: %s", describe(error))
        return None


def build(compiler: list[str]) -> Kernels:
    command = [*compiler, "-O3", "-fopenmp", "-fPIC", "-shared"]
    # The macros name the processor's features, so machines that share a home get a file each.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]")))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ramet"
    path = folder / f"kernels-{hashlib.sha256(macros + sources).hexdigest()[:16]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            made = Path(scratch, path.name)
            _run([*command, *map(str, sorted(_SOURCES.glob("*.c"))), "-lm", "-o", str(made)])
            made.replace(path)
    return Kernels(path)


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace").strip().partition("\n")[0])
    return done.stdout


def _argument(value: Any) -> Any:
    if isinstance(value, int):
        return ctypes.c_long(value)
    if isinstance(value, float):
        return ctypes.c_float(value)
    if isinstance(value, ctypes.c_void_p):
        return value
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    assert value.is_contiguous()
    return ctypes.c_void_p(value.data_ptr())
