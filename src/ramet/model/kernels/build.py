"""Compiling the C kernels for this processor, once, and calling them."""

import ctypes
import hashlib
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ramet.core.cache import cache_folder
from ramet.core.errors import describe
from ramet.model.kernels import attention
from ramet.model.kernels.interface import AttentionShape
from ramet.model.lanes import Lanes

log = logging.getLogger(__name__)

_FLAGS = {torch.float32: (), torch.bfloat16: ("-DBFLOAT16",)}
_COMPILERS = {"linux": "gcc", "darwin": "Apple's command line tools"}
_SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_DEFINITION = re.compile(r"^(void|long) (\w+)\(([^)]*)\) \{", re.MULTILINE)
_C_TYPES = {"void": None, "long": ctypes.c_long, "float": ctypes.c_float}


class CKernels:
    """The C kernels, as `Kernels`."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        sources = "".join(file.read_text("utf-8") for file in _SOURCES.glob("*.c"))
        for result, name, parameters in _DEFINITION.findall(sources):
            if function := getattr(self._library, name, None):
                function.restype = _C_TYPES[result]
                function.argtypes = [_c_type(p) for p in parameters.split(",") if p != "void"]
        self.lanes = self("lanes")
        """How many floats a vector holds."""
        self._word = self("word_size") if hasattr(self._library, "linear") else 0

    def __call__(self, name: str, *arguments: Any) -> int:
        return getattr(self._library, name)(*map(_argument, arguments))

    def supports(self, kernel: str, width: int) -> bool:
        # Some kernels are compiled only for the processors and formats that they suit.
        return hasattr(self._library, kernel)

    def multiplies(self, inputs: int, outputs: int) -> bool:
        return self._word > 0 and inputs % (self._word * self.lanes) == outputs % self.lanes == 0

    def partial_sums(self, rows: int, width: int) -> tuple[int, int]:
        return torch.get_num_threads(), width + self.lanes

    def attends(self, shape: AttentionShape) -> bool:
        return not shape.capped

    def block_size(self, rows: int, shape: AttentionShape) -> int:
        # Wider blocks read each key for more queries, but there must be enough for all threads.
        bands = rows * shape.group // (self.lanes * 2 * torch.get_num_threads())
        return self.lanes * min(max(bands, 1), self("most_bands"))

    def attend(
        self,
        lanes: Lanes,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        softcap: float | None = None,
    ) -> Tensor:
        assert softcap is None
        return attention.attend(self, lanes, query, key, value, scale)


@cache
def load(dtype: torch.dtype) -> CKernels | None:
    if dtype not in _FLAGS:
        return None
    try:
        if not (compiler := find_compiler()):
            if needed := _COMPILERS.get(sys.platform):
                log.warning("Steps would be quicker with %s, to compile the CPU kernels.", needed)
            return None
        # On Arm the kernels use only NEON, which every processor has.
        native = ["-march=native"] if platform.machine() == "x86_64" else []
        return build([*compiler, *native, *_FLAGS[dtype]])
    except (OSError, RuntimeError) as error:
        log.warning("The CPU kernels did not compile, so steps are slower: %s", describe(error))
        return None


def find_compiler() -> list[str] | None:
    """The command of a compiler whose code runs on torch's own OpenMP threads, if there is one.

    A second pool of threads would fight torch's for the cores, and on macOS abort the process.
    """
    if sys.platform == "linux" and shutil.which("gcc"):
        return gcc("gcc")
    if sys.platform == "darwin" and _has_apple_tools():
        # The loader takes the copy that torch has loaded, as that has the same install name.
        return clang(_TORCH / "lib" / "libomp.dylib")
    return None


def gcc(program: str) -> list[str]:
    """The command for this GCC."""
    command = [program, "-fopenmp"]
    # Some of torch's wheels for Arm rename their libgomp, so the system's would load beside it.
    for runtime in _TORCH.with_name("torch.libs").glob("libgomp*"):
        command += ["-Wl,--no-as-needed", "-Xlinker", str(runtime)]
    return command


def clang(runtime: Path) -> list[str]:
    """The command for clang, with the file of LLVM's OpenMP runtime that it is to link."""
    # Apple's driver refuses -fopenmp, as it comes with no runtime. The compiler behind it does not.
    return ["clang", "-Xclang", "-fopenmp", "-Xlinker", str(runtime)]


def _has_apple_tools() -> bool:
    """Without the command line tools, `clang` is a stub that opens a dialog to install them."""
    folder = subprocess.run(["xcode-select", "--print-path"], capture_output=True).stdout.strip()
    return bool(folder) and Path(os.fsdecode(folder)).is_dir()


def build(compiler: list[str]) -> CKernels:
    # Unless told, clang fuses a product with a sum only within one expression, or never.
    command = [*compiler, "-O3", "-ffp-contract=fast", "-fPIC", "-shared"]
    # Linux kills a process that uses AMX without having asked for it.
    if not torch.cpu._init_amx():
        command.append("-U__AMX_BF16__")
    # The macros name the processor's features, so machines that share a home get a file each.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]")))
    # The file may name torch's OpenMP runtime, whose name differs between its releases.
    key = hashlib.sha256(macros + sources + f"{command} {torch.__version__}".encode()).hexdigest()
    folder, stem = cache_folder(), f"kernels-{key[:16]}"

    def name_of(file: Path) -> str:
        return f"{stem}-{zlib.crc32(file.read_bytes()):08x}.so"

    # Loading a file that was cut short would kill the process, so its name holds its checksum.
    for path in folder.glob(f"{stem}-*.so"):
        if path.name == name_of(path):
            return CKernels(path)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        made = Path(scratch, f"{stem}.so")
        _run([*command, *map(str, sorted(_SOURCES.glob("*.c"))), "-lm", "-o", str(made)])
        return CKernels(made.replace(folder / name_of(made)))


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace").strip().partition("\n")[0])
    return done.stdout


def _c_type(parameter: str) -> Any:
    return ctypes.c_void_p if "*" in parameter else _C_TYPES[parameter.split()[0]]


def _argument(value: Any) -> Any:
    if value is None or isinstance(value, int | float | ctypes.c_void_p):
        return value
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    assert value.is_contiguous()
    return ctypes.c_void_p(value.data_ptr())
