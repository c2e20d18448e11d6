"""The Triton kernels compile for NVIDIA's cards, within their shared memory. It takes no GPU."""

import pytest
import torch

from ramet.model.kernels.interface import AttentionShape

triton = pytest.importorskip("triton")

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
"""The most that one block can have, by compute capability."""
TYPES = {torch.bfloat16: "bf16", torch.float32: "fp32", torch.int32: "i32", torch.int64: "i64"}
QWEN3 = AttentionShape(kv_heads=8, group=2, dim=128)


def launches(monkeypatch, dtype, shape):
    """Those that the checks and a decoding step make, with their real arguments."""
    from ramet.model.kernels.gpu import attention, decoding, logits, rows, states
    from ramet.model.kernels.gpu.kernels import TritonKernels

    found = {}
    for module in (attention, decoding, logits, rows, states):
        monkeypatch.setattr(module, "launch", lambda k, _, *a, **f: found.update({k: (a, f)}))
    checks = TritonKernels(torch.device("cpu"), dtype)._checks
    checks.attention(shape)
    for check, width in (("normalize", 2048), ("swiglu", 6144), ("rotate", shape.dim)):
        getattr(checks, check)(width)
    TritonKernels(torch.device("cpu"), torch.float32)._checks.summarize(1024)
    sizes = [1, 2], [8], [8], [1, 16, 3], [1]
    plan = decoding.DecodePlan(*(torch.zeros(size, dtype=torch.int64) for size in sizes))
    heads = shape.kv_heads * shape.group, shape.kv_heads, shape.kv_heads
    vectors = (torch.zeros(8, count, shape.dim, dtype=dtype) for count in heads)
    plan.attend(0, *vectors, 1.0, 9 * shape.windowed, 9.0 * shape.capped)
    conv1d, table = torch.nn.Conv1d(64, 64, 4, groups=64, dtype=dtype), plan.lengths
    step = states.StepPlan({conv1d: table}, plan.positions)
    step.convolve(conv1d, torch.zeros(8, 64, dtype=dtype))
    step._advance(table, *torch.zeros(3, 8, 2, 128), *torch.zeros(2, 8, 2))
    return found


def compiled(kernel, arguments, fixed, capability):
    values = dict(zip(kernel.arg_names, arguments, strict=False))
    constants = {name: fixed.get(name) for name in kernel.arg_names if values.get(name) is None}

    def kind(value):
        if isinstance(value, torch.Tensor):
            return "*" + TYPES[value.dtype]
        return {int: "i32", float: "fp32"}.get(type(value), "constexpr")

    signature = {name: kind(values.get(name)) for name in kernel.arg_names}
    pointers = [n for n, name in enumerate(signature) if signature[name].startswith("*")]
    aligned = {(n,): [["tt.divisibility", 16]] for n in pointers}
    return triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, aligned),
        triton.backends.compiler.GPUTarget("cuda", capability, 32),
        {name: value for name, value in fixed.items() if name.startswith("num_")},
    )


@pytest.mark.parametrize(
    ("capability", "dtype", "shape"),
    [
        *((capability, torch.bfloat16, QWEN3) for capability in SHARED_MEMORY),
        (89, torch.bfloat16, AttentionShape(4, 2, 256, windowed=True, capped=True)),
        (89, torch.float32, AttentionShape(3, 3, 64)),
    ],
)
def test_every_kernel_compiles_and_fits(monkeypatch, capability, dtype, shape):
    found = launches(monkeypatch, dtype, shape)
    assert len(found) == 16
    for kernel, (arguments, fixed) in found.items():
        binary = compiled(kernel, arguments, fixed, capability)
        assert binary.asm["cubin"] and binary.metadata.shared <= SHARED_MEMORY[capability], kernel
