"""Keeping and freeing the process's memory. The calls to glibc do nothing on other systems."""

import ctypes
import gc
import platform
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MADV_PAGEOUT = 21
_LARGE_FILE = 2**26
LARGE_MODELS: "weakref.WeakSet[object]" = weakref.WeakSet()


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, for the rest of the process.

    By default it returns each to the kernel, and faulting the pages in again for the next tensor
    takes a quarter of a step on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def large_blocks_apart() -> Iterator[None]:
    """Inside, each large block is mapped by itself. Afterwards, freed memory is kept.

    Blocks that stay, made in turn with larger ones that go, would leave the heap full of holes.
    Later passes would touch them all, and so hold several times the memory that they use.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**18)
    try:
        yield
    finally:
        keep_freed_memory()


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def mapped_files() -> set[tuple[int, int]]:
    """Where each large file that the process has mapped starts, and its size."""
    if platform.libc_ver()[0] != "glibc":
        return set()
    lines = (line for line in Path("/proc/self/maps").read_bytes().splitlines() if b" /" in line)
    edges = ([int(edge, 16) for edge in line.split()[0].split(b"-")] for line in lines)
    return {(start, stop - start) for start, stop in edges if stop - start > _LARGE_FILE}


def page_out(maps: Iterable[tuple[int, int]]) -> None:
    """Give up the pages that have been read. Any that is needed again comes from its file."""
    for start, size in maps:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)


def free_unused_models() -> None:
    """A model is in reference cycles, and Python collects by the count of objects, not by size."""
    if LARGE_MODELS:
        gc.collect()
        return_freed_memory()
