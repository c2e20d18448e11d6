"""Picking a device and a number format for this machine."""

import ctypes
import os
import platform

import torch

from ramet.core.errors import InputError


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise InputError(f"--device {name}: use auto, cpu, cuda, cuda:N or mps")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: torch sees {torch.cuda.device_count()} CUDA devices")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device mps: this machine or this build of torch has no MPS")
    return device


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """bfloat16 only where hardware runs it: emulated, it is ten times slower than float32."""
    if name != "auto":
        return getattr(torch, name)
    if os.environ.get("RAMET_BFLOAT16") == "0":
        return torch.float32
    if device.type == "cuda":
        fast = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
        fast = device.type == "cpu" and any(getattr(torch.cpu, name, bool)() for name in probes)
    return torch.bfloat16 if fast else torch.float32


def wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, for the rest of the process.

    By default it returns each to the kernel, and faulting the pages in again for the next tensor
    takes a quarter of a step on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def make_repeatable(device: str) -> None:
    """Ask torch for kernels that add in a fixed order. This holds for the rest of the process."""
    if pick_device(device).type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    # Filling every new tensor is slow, and nothing reads one unwritten.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
