"""The device that a model runs on: the one place that knows how a CPU, CUDA and MPS differ."""

import logging
import os
import timeit
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cache, reduce
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from ramet.core.errors import InputError, describe
from ramet.model.allocator import keep_freed_memory
from ramet.model.footprint import Footprint, Sizes
from ramet.model.kernels import build
from ramet.model.kernels.interface import Kernels

log = logging.getLogger(__name__)

_PLAIN = (Tensor, torch.nn.Parameter)
_LEAST_MICRO_BATCH = 256
_LEAST_CACHE = 2**28
_SPARE = 0.1
"""This share of the free memory is left for fragmentation, and for what the estimate misses."""


class Memory(NamedTuple):
    """In bytes."""

    free: int
    total: int
    most: int
    """What this process could get at best. On a CPU, others' pages can go to the swap."""


class Device:
    """A device with memory of its own and no kernels of ramet's. Subclasses say what differs."""

    kinds: ClassVar[dict[str, type["Device"]]] = {}
    """By torch's name for the type of device."""

    is_host = False
    """Whether it is the CPU, which has its own matmuls, and reuses the sampler's activations."""
    pads_shapes = False
    """Whether each new shape costs a compilation, so that shapes are padded to a few sizes."""
    widest_float = torch.float64
    largest = Sizes(micro_batch_tokens=16384, logits=2**28, cache_bytes=2**40, max_batch=512)
    """What is chosen where memory allows. More would be no faster."""
    overhead = 2**29
    """The bytes that its libraries take once they have run."""
    collectives = "gloo"
    """The backend of `torch.distributed`."""
    runs_engines = False
    """Whether an inference engine in this process takes its memory from it."""
    in_use: ClassVar[set["Device"]] = set()

    def __init_subclass__(cls, kind: str) -> None:
        cls.kinds[kind] = cls

    def __init__(self, device: torch.device) -> None:
        self.torch = device

    def __str__(self) -> str:
        return str(self.torch)

    @staticmethod
    @cache
    def of(device: torch.device) -> "Device":
        return Device.kinds.get(device.type, Device)(device)

    @staticmethod
    def named(name: str = "auto") -> "Device":
        """The device of `--device`."""
        if name == "auto":
            name = "cuda" if torch.cuda.is_available() else "mps" if _mps_pays() else "cpu"
        try:
            device = torch.device(name)
        except RuntimeError:
            device = None
        if device is None or device.type not in Device.kinds:
            raise InputError(f"--device {name}: use auto, cpu, cuda, cuda:N or mps")
        if problem := Device.of(device).why_absent():
            raise InputError(f"--device {name}: {problem}")
        return Device.of(device)

    def why_absent(self) -> str | None:
        return None

    def prepare(self) -> None:
        """Set torch up for a model on this device. That lasts for the rest of the process."""
        Device.in_use.add(self)

    def for_rank(self) -> "Device":
        """Where a rank of a sharded learner runs, in a process that is shown only its own GPU."""
        return Device.of(torch.device("cpu"))

    def make_repeatable(self) -> None:
        """Ask torch for kernels that add in a fixed order, for the rest of the process."""
        torch.use_deterministic_algorithms(True)
        # Filling every new tensor is slow, and nothing reads one unwritten.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def dtype(self, name: str = "auto") -> torch.dtype:
        """bfloat16 only where hardware runs it: emulated, it is ten times slower than float32."""
        if name != "auto":
            return getattr(torch, name)
        fast = os.environ.get("RAMET_BFLOAT16") != "0" and self.has_bfloat16()
        return torch.bfloat16 if fast else torch.float32

    def has_bfloat16(self) -> bool:
        return False

    def kernels(self, dtype: torch.dtype) -> Kernels | None:
        return None

    def prefers_sdpa(self, dtype: torch.dtype, keys: int) -> bool:
        """Whether torch's fused attention beats two matmuls and a softmax."""
        return True

    def memory(self) -> Memory:
        raise NotImplementedError(f"the memory of {self} is not known")

    def sizes(self, footprint: Footprint, free: int) -> Sizes:
        """The largest batches and cache with which a run fits in `free` bytes, or the least."""
        sizes, usable = self.largest, free * (1 - _SPARE)
        room = max(usable - footprint.fixed, 0)
        # Powers of two, so that a little more or less free memory changes nothing.
        while sizes.logits > 2**24 and footprint.logits(sizes) > room / 4:
            sizes = replace(sizes, logits=sizes.logits // 2)
        while sizes.max_batch > 32 and footprint.drawing(sizes) > room / 8:
            sizes = replace(sizes, max_batch=sizes.max_batch // 2)
        while sizes.micro_batch_tokens > _LEAST_MICRO_BATCH and footprint.passes(sizes) > room:
            sizes = replace(sizes, micro_batch_tokens=sizes.micro_batch_tokens // 2)
        # The cache is given up while the learner runs, so the two have the same room.
        cache = room - footprint.sampling(replace(sizes, cache_bytes=0))
        cache = max(int(cache) // _LEAST_CACHE, 1) * _LEAST_CACHE
        return replace(sizes, cache_bytes=min(cache, sizes.cache_bytes))

    def release_memory(self) -> None:
        """Hand back what torch has cached, so that another process on the device can have it."""

    def synchronize(self) -> None:
        """Wait for the work that has been queued."""

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.torch)

    def padded_size(self, size: int) -> int:
        if not self.pads_shapes:
            return size
        power = max(1 << (size - 1).bit_length(), 8)
        return power * 3 // 4 if power > 128 and size <= power * 3 // 4 else power

    def pad(self, array: np.ndarray) -> np.ndarray:
        """With its last element repeated up to `padded_size`."""
        missing = self.padded_size(len(array)) - len(array)
        return np.pad(array, (0, missing), "edge") if missing and len(array) else array

    def accumulate(self, totals: Tensor, part: Tensor) -> None:
        """`totals += part`, for float32 totals and a narrower part."""
        totals.add_(part)

    def forked_rng(self) -> AbstractContextManager[object]:
        """A block after which the random generators are as they were."""
        return torch.random.fork_rng([])

    def recorded(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A quicker way to repeat `run`, which must read and write the same memory each time."""
        return run

    def check_recordable(self, run: Callable[[], Tensor]) -> None:
        """Raises if `run` makes the host wait for the device, which no recording can repeat."""


class Cpu(Device, kind="cpu"):
    is_host = True
    largest = Sizes(micro_batch_tokens=4096, logits=2**27, cache_bytes=2**31, max_batch=256)

    def prepare(self) -> None:
        keep_freed_memory()

    def has_bfloat16(self) -> bool:
        probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
        return any(getattr(torch.cpu, name, bool)() for name in probes)

    def kernels(self, dtype: torch.dtype) -> Kernels | None:
        return None if _kernels_are_off() else build.load(dtype)

    def prefers_sdpa(self, dtype: torch.dtype, keys: int) -> bool:
        # It is at half speed in bfloat16, but only it never holds all the scores.
        return dtype != torch.bfloat16 or keys > 1024

    def memory(self) -> Memory:
        machine = psutil.virtual_memory()
        own, total = psutil.Process().memory_info().rss, machine.total
        with suppress(OSError, ValueError):  # A container may have a limit of its own.
            total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        swap = 0
        with suppress(RuntimeError):  # Windows can have its counters switched off.
            swap = psutil.swap_memory().free
        return Memory(min(machine.available, total - own), total, total + swap)

    def sizes(self, footprint: Footprint, free: int) -> Sizes:
        # Passes whose activations take more than a gigabyte or two are no faster.
        tokens = min(max(10**8 // footprint.residual_bytes, 768), 4096)
        if footprint.shape.packed:  # It is chosen to save memory, and a pass would outweigh it.
            tokens = max(tokens // 3, _LEAST_MICRO_BATCH)
        sizes = super().sizes(footprint, free)
        # Each chunk of logits reads all of the output layer, which this many rows pay for.
        logits = min(max(384 * footprint.shape.vocab, 2**24), sizes.logits)
        tokens = min(tokens, sizes.micro_batch_tokens)
        return replace(sizes, micro_batch_tokens=tokens, logits=logits)

    def accumulate(self, totals: Tensor, part: Tensor) -> None:
        assert totals.shape == part.shape and totals.dtype == torch.float32
        if totals.is_contiguous() and (kernels := kernels_for(part)):
            kernels("accumulate", totals, part.contiguous(), part.numel())
            return
        # torch goes through a float32 copy, which stays in the cache if it is small.
        pieces = 1 + totals.numel() // 2**18
        chunks = (torch.atleast_1d(tensor).chunk(pieces) for tensor in (totals, part))
        for total, piece in zip(*chunks, strict=True):
            total += piece


class Cuda(Device, kind="cuda"):
    collectives, runs_engines = "cpu:gloo,cuda:nccl", True

    def why_absent(self) -> str | None:
        count = torch.cuda.device_count()
        return f"torch sees {count} CUDA devices" if (self.torch.index or 0) >= count else None

    def prepare(self) -> None:
        super().prepare()
        # cuDNN plans anew for each shape of attention, and sampling seldom repeats one.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def for_rank(self) -> Device:
        torch.cuda.set_device(0)
        return Device.of(torch.device("cuda", 0))

    def make_repeatable(self) -> None:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        super().make_repeatable()

    def has_bfloat16(self) -> bool:
        return _capability(self.torch) >= 8

    def kernels(self, dtype: torch.dtype) -> Kernels | None:
        # Triton serves NVIDIA's cards from Ampere on.
        usable = not _kernels_are_off() and _capability(self.torch) >= 8
        return triton_kernels(self.torch, dtype) if usable else None

    def memory(self) -> Memory:
        free, total = torch.cuda.mem_get_info(self.torch)
        free += torch.cuda.memory_reserved(self.torch) - torch.cuda.memory_allocated(self.torch)
        return Memory(free, total, free)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch)

    def upload(self, array: np.ndarray) -> Tensor:
        # From pageable memory, a copy would wait for all the work that is queued.
        return torch.from_numpy(array).pin_memory().to(self.torch, non_blocking=True)

    def forked_rng(self) -> AbstractContextManager[object]:
        return torch.random.fork_rng([self.torch])

    def recorded(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), _recording_stream(self.torch)
        stream.wait_stream(torch.cuda.current_stream(self.torch))
        with torch.cuda.stream(stream):
            run()  # Compiling a kernel, and making cuBLAS's workspace, cannot be recorded.
            # Other threads, such as a judge's, may use the GPU meanwhile.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                output = run()
            finally:
                graph.capture_end()
        torch.cuda.current_stream(self.torch).wait_stream(stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def check_recordable(self, run: Callable[[], Tensor]) -> None:
        run()  # A kernel is checked when it is first used, and that does wait.
        with _waiting_forbidden():
            run()


class Mps(Device, kind="mps"):
    pads_shapes, widest_float = True, torch.float32
    largest = Sizes(micro_batch_tokens=4096, logits=2**26, cache_bytes=2**33, max_batch=256)

    def why_absent(self) -> str | None:
        absent = not torch.backends.mps.is_available()
        return "this machine or this build of torch has no MPS" if absent else None

    def memory(self) -> Memory:
        """The GPU has a part of the machine's own memory."""
        host = Device.of(torch.device("cpu")).memory()
        total = torch.mps.recommended_max_memory()
        return Memory(min(host.free, total), total, host.most)

    def release_memory(self) -> None:
        torch.mps.empty_cache()

    def synchronize(self) -> None:
        torch.mps.synchronize()


def synchronize_all() -> None:
    """Wait for every device that holds a model of this process."""
    for device in Device.in_use:
        device.synchronize()


def kernels_for(first: Tensor, *others: Tensor, kernel: str = "") -> Kernels | None:
    """Those that can read these tensors, if any can, and have `kernel` for the rows of `first`."""
    dtype, device = first.dtype, first.device
    for tensor in (first, *others):
        # A subclass, such as a weight that ranks share, need not hold its own numbers.
        if tensor.dtype != dtype or type(tensor) not in _PLAIN or tensor.device != device:
            return None
    kernels = Device.of(device).kernels(dtype)
    return (
        kernels if not kernel or (kernels and kernels.supports(kernel, first.shape[-1])) else None
    )


@cache
def triton_kernels(device: torch.device, dtype: torch.dtype) -> Kernels | None:
    try:
        from ramet.model.kernels.gpu.kernels import TritonKernels

        return TritonKernels(device, dtype)
    except Exception as error:
        cause = describe(error).partition("\n")[0]
        log.warning("Triton does not run here, so steps are slower: %s", cause)
        return None


@cache
def _mps_pays() -> bool:
    return torch.backends.mps.is_available() and beats_cpu(Device.of(torch.device("mps")))


def beats_cpu(device: Device) -> bool:
    """Whether it is quicker at the likes of a decoding step: small matmuls, and then a read."""

    def seconds(where: torch.device) -> float:
        states = torch.ones(64, 1024, device=where)
        weight = torch.full((1024, 1024), 1 / 1024, device=where)

        def step() -> float:
            return float(reduce(lambda x, _: (x @ weight).relu(), range(20), states).sum())

        return min(timeit.repeat(step, number=1, repeat=3))

    return seconds(device.torch) < seconds(torch.device("cpu"))


def _kernels_are_off() -> bool:
    return os.environ.get("RAMET_KERNELS") == "0"


@cache
def _capability(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
