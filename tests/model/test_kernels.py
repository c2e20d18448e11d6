"""The C kernels against torch's operators in float64, for each width of vector and each format."""

import copy
import ctypes
import logging
import platform
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from torch.nn import functional as F

from ramet.engines.local.runner import Stream, TrieRunner
from ramet.model.attention import TreePlan
from ramet.model.device import Device
from ramet.model.kernels import build
from ramet.model.kernels.interface import AttentionShape
from ramet.model.kernels.rows import Normalize, Rotate, SwiGLU
from ramet.model.kernels.scan import scan
from ramet.model.lora import Lora, add_adapter
from ramet.model.model import Model
from ramet.model.patches import matmul
from ramet.model.softmax import Softmax
from ramet.model.trie import TokenTrie

COMPILER = build.find_compiler()
pytestmark = pytest.mark.skipif(not COMPILER, reason="there is no compiler for the kernels")
ON_X86 = platform.machine() == "x86_64"
FEATURES = Path("/proc/cpuinfo").read_text() if ON_X86 and sys.platform == "linux" else ""
MACHINES = {"native": ["-march=native"] * ON_X86}
if "avx2" in FEATURES:
    MACHINES |= {name: [f"-march={name}"] for name in ("haswell", "x86-64")}
    # AVX-512's sixteen lanes in narrower instructions, so that any processor tests them.
    MACHINES["sixteen"] = ["-march=x86-64", "-D__AVX512F__"]
PAIRS = ["-march=skylake-avx512", "-DBFLOAT16", f"-include{Path(__file__).with_name('pairs.h')}"]
STAND_INS = {"pairs": PAIRS, "tiles": [*PAIRS, f"-include{Path(__file__).with_name('tiles.h')}"]}
LOOSE = {"atol": 2e-4, "rtol": 0}
compiled = cache(lambda *flags: build.build([*COMPILER, *flags]))


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield request.param
    torch.set_num_threads(threads)


@pytest.fixture(params=[*MACHINES, *STAND_INS])
def kernels(request, dtype):
    if request.param in STAND_INS:
        if dtype != torch.bfloat16 or "avx512bw" not in FEATURES:
            pytest.skip("pairs and tiles are of bfloat16, and their stand-ins need AVX-512")
        return compiled(*STAND_INS[request.param])
    return compiled(*MACHINES[request.param], *["-DBFLOAT16"] * (dtype == torch.bfloat16))


def assert_same_with_gradients(ours, formula, *inputs):
    narrow = [x.clone().requires_grad_() for x in inputs]
    wide = [x.double().requires_grad_() for x in inputs]
    found, expected = ours(*narrow), formula(*wide)
    found.backward(gradient := torch.randn_like(found))
    expected.backward(gradient.double())
    with torch.inference_mode():
        assert torch.equal(ours(*inputs), found)
    tolerance = 3e-6 if found.dtype == torch.float32 else 2e-2
    for a, b in [(found, expected), *((a.grad, b.grad) for a, b in zip(narrow, wide, strict=True))]:
        assert a.dtype == inputs[0].dtype and (a - b).abs().max() <= tolerance * b.abs().max()


@pytest.mark.parametrize("shape", [(1, 3), (1, 7, 37), (300, 64)])
def test_the_norm_and_the_activation(kernels, dtype, shape):
    a, b = (3 * torch.randn(2, *shape)).to(dtype)
    assert_same_with_gradients(
        lambda x, weight: Normalize.run(kernels, x, weight, 0.1),
        lambda x, weight: weight * x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt(),
        a,
        torch.randn(shape[-1]).to(dtype),
    )
    a.view(-1)[:2] = torch.tensor([-200, 100])
    assert_same_with_gradients(
        lambda gate, up: SwiGLU.run(kernels, gate, up), lambda gate, up: F.silu(gate) * up, a, b
    )


@pytest.mark.parametrize("dim", [2, 40, 64])
def test_the_rotary_embedding(kernels, dtype, dim):
    angles = (7 * torch.rand(1, 90, dim // 2)).repeat(1, 1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def turned(x):
        both = torch.complex(*x.chunk(2, -1))
        both = both * torch.complex(cos.double(), sin.double())[0, :, None, : dim // 2]
        return torch.cat([both.real, both.imag], -1)

    states = torch.randn(90, 3, dim).to(dtype)
    assert_same_with_gradients(lambda x: Rotate.run(kernels, x, cos, sin), turned, states)


@pytest.mark.parametrize("seed", range(12))
def test_attention_sees_the_ancestors_of_any_rows_in_any_slots(kernels, dtype, seed):
    rng = np.random.default_rng(seed)
    paths = [rng.integers(9, size=rng.integers(2, 90))]
    for _ in range(seed):
        stem = paths[rng.integers(len(paths))][: rng.integers(90)]
        paths.append(np.concatenate([stem, rng.integers(9, size=rng.integers(1, 40))]))
    trie = TokenTrie.merge(paths)
    slots = rng.permutation(len(trie) + 5)[: len(trie)]
    nodes = np.union1d(np.flatnonzero(rng.random(len(trie)) < [1, 0.1][seed % 2]), [1])
    group, dim, window = [1, 3, 20][seed % 3], [4, 20, 64, 80][seed % 4], [None, 7][seed > 8]
    visible = np.zeros((len(trie), len(trie) + 5), bool)
    for path in trie.paths:
        for depth, node in enumerate(path):
            visible[node, slots[path[max(0, depth + 1 - (window or 999)) : depth + 1]]] = True

    def dense(q, k, v):
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        scores = 0.3 * torch.einsum("qhd,khd->hqk", q, k)
        weights = scores.masked_fill(torch.tensor(~visible[nodes]), -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, v)

    plan = TreePlan(trie.holding(slots), nodes, Device.named("cpu"), None)
    lanes = plan.lanes(kernels, AttentionShape(2, group, dim), window)
    assert_same_with_gradients(
        lambda q, k, v: kernels.attend(lanes, q, k, v, 0.3),
        dense,
        torch.randn(len(nodes), 2 * group, dim).to(dtype),
        *torch.randn(2, len(trie) + 5, 2, dim).to(dtype),
    )


@pytest.mark.parametrize("machine", [*MACHINES, None])
@pytest.mark.parametrize("width", [1, 5, 256, 49_157])
def test_the_softmax(machine, width, monkeypatch):
    kernels = machine and compiled(*MACHINES[machine])
    monkeypatch.setattr(build, "load", lambda dtype: kernels)
    logits = (
        torch.randn(4, width, generator=torch.manual_seed(0)) * torch.tensor([[0], [1], [9], [40]])
        - 100
    )
    logits[:, 1::3] = -torch.inf
    found, probabilities = Softmax(logits), logits.double().softmax(-1)
    rows, tokens = probabilities.nonzero().T
    close = {"rtol": 1e-5, "atol": 2e-6, "check_dtype": False}
    torch.testing.assert_close(
        found.logprobs(rows, tokens), probabilities[rows, tokens].log(), **close
    )
    torch.testing.assert_close(found.entropies, torch.special.entr(probabilities).sum(-1), **close)
    torch.testing.assert_close(found.scaled(torch.full([4], -2.0)), -2 * probabilities, **close)
    spans = torch.stack([span.sum(-1) for span in probabilities.split(256, -1)], -1)
    torch.testing.assert_close(F.normalize(found.masses, 1), spans, **close)
    logits[0, 0], logits[1, -1] = torch.inf, torch.nan
    assert Softmax(logits).entropies.isfinite().tolist() == [False, False, True, True]


@pytest.mark.parametrize("rows", [1, 2, 16, 17, 48, 64, 100, 160, 161])
def test_a_linear_layer_in_decoding(kernels, dtype, rows, monkeypatch):
    monkeypatch.setattr(build, "load", lambda dtype: kernels)
    for sizes in ((96, 80), (48, 16), (32, 16, False), (7, 16)):
        layer = torch.nn.Linear(*sizes, dtype=dtype)
        states = torch.randn(1, rows, layer.in_features, dtype=dtype)
        expected = copy.deepcopy(layer).double()(states.double())
        matmul.quicken_matmuls(layer)
        with torch.inference_mode():
            assert (layer(states) - expected).abs().max() < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        *((family, None) for family in ("llama", "qwen2", "qwen3", "granite")),
        ("qwen2", Lora(rank=19, alpha=5)),
        ("qwen2", Lora(rank=16, alpha=5)),
        ("qwen3", Lora(rank=48, alpha=9)),
        ("llama", Lora(rank=2, alpha=4, targets=["v_proj", "down_proj"], dropout=0.5)),
    ],
)
def test_the_compiled_decoder_gives_the_models_own_logits(
    kernels, dtype, family, lora, monkeypatch
):
    monkeypatch.setattr(build, "load", lambda dtype: kernels)
    options = {"hidden_size": 64, "intermediate_size": 96, "attention_bias": family == "granite"}
    if family == "qwen2":
        kinds = ["sliding_attention", "full_attention"]
        options |= {"use_sliding_window": True, "sliding_window": 5, "layer_types": kinds}
    module = tiny.module(family, initializer_range=0.1, **options).to(dtype)
    plain = tiny.module(family, **options).double()
    for each in (module, plain) if lora else ():
        add_adapter(each, lora)
    model = Model(module)
    if not kernels.multiplies(64, 96):
        assert dtype == torch.bfloat16 and model.decoder is None
        return
    # After the decoder was made, as training does. Norms, biases and adapters start out trivial.
    for name, weight in model.module.named_parameters():
        is_trivial = weight.dim() == 1 or "lora_B" in name
        weight.data = weight.data + 0.2 * is_trivial * torch.randn_like(weight)
    plain.eval().load_state_dict(model.module.state_dict())
    monkeypatch.setattr(model, "_run", None)

    rows = np.random.default_rng(0).integers(tiny.VOCAB, size=(19, 9))
    rows[:, :4], runner = rows[0, :4], TrieRunner(model, 999, 999)
    streams = [Stream(row[:6].tolist(), 9) for row in rows]
    assert all(map(runner.admit, streams))
    for at, expected in enumerate(plain(torch.tensor(rows)).logits.unbind(1)[5:8], 6):
        with torch.inference_mode():
            logits, places = runner.step(streams)
        error = (logits[[places[stream] for stream in streams]] - expected).abs().max()
        assert error < (1e-5 if dtype == torch.float32 else 0.04) * expected.abs().max()
        for stream, row in zip(streams, rows, strict=True):
            stream.tokens.append(int(row[at]))


@pytest.mark.parametrize("dtype", [torch.float32], indirect=True, ids=str)
@pytest.mark.parametrize("is_delta_rule", [False, True])
@pytest.mark.parametrize(("length", "keys", "width"), [(1, 1, 1), (7, 5, 19), (300, 16, 32)])
def test_a_scan_is_the_recurrence_token_by_token(kernels, is_delta_rule, length, keys, width):
    def formula(states, query, key, value, log_decay, beta=None):
        outs = []
        for t in range(length):
            states, write = states * log_decay[:, t, :, None, None].exp(), value[:, t]
            if beta is not None:
                write = beta[:, t, :, None] * (write - (key[:, t, :, None] @ states)[:, :, 0])
            states = states + key[:, t, ..., None] * write[:, :, None]
            outs.append((query[:, t, :, None] @ states)[:, :, 0])
        return torch.cat([torch.stack(outs, 1).flatten(), states.flatten()])

    def ours(states, query, key, value, log_decay, beta=None):
        parts = scan(kernels, states, query, key, value, log_decay, beta)
        return torch.cat([part.flatten() for part in parts])

    query, key = F.normalize(torch.randn(2, 2, length, 3, keys), dim=-1)
    # One head forgets at once, and another hardly at all.
    log_decay = -torch.rand(2, length, 3) * torch.tensor([0.01, 1, 200])
    inputs = torch.randn(2, 3, keys, width), query, key, torch.randn(2, length, 3, width), log_decay
    assert_same_with_gradients(ours, formula, *inputs, *[torch.rand(2, length, 3)] * is_delta_rule)


def test_a_layer_that_the_compiled_decoder_gets_wrong_is_left_to_torch(caplog):
    module = tiny.module()
    module.model.layers[1].mlp.register_forward_hook(lambda layer, inputs, out: 2 * out)
    with caplog.at_level(logging.WARNING, "ramet"):
        model = Model(module)
    assert model.shares_prefixes and model.decoder is None and "compiled decoder" in caplog.text


@pytest.mark.skipif("haswell" not in MACHINES, reason="this kernel is for AVX2")
@pytest.mark.parametrize("dtype", [torch.float32], indirect=True, ids=str)
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1), (6, 8, 16), (7, 9, 17), (12, 16, 32), (301, 577, 47), (19, 33, 1601), (1200, 5, 3)],
)
def test_a_linear_layer_through_the_large_product(sizes, dtype, monkeypatch):
    monkeypatch.setattr(build, "load", lambda dtype: compiled("-march=haswell"))
    monkeypatch.setattr(matmul, "_on_amd", lambda: True)
    monkeypatch.setattr(matmul, "_onednn_pays", None)  # So nothing falls back on a library.
    rows, inputs, outputs = sizes
    states, weight = torch.randn(1, rows, 2 * inputs)[..., ::2], torch.randn(outputs, inputs)
    assert_same_with_gradients(matmul.linear, F.linear, states, weight, torch.randn(outputs))
    torch.testing.assert_close(matmul.linear(states, weight), states @ weight.T, **LOOSE)

    before, gradient = torch.randn_like(weight), torch.randn(1, rows, outputs)
    weight.requires_grad_().grad = before.clone()
    matmul.linear(states, weight).backward(gradient)
    torch.testing.assert_close(weight.grad, before + gradient[0].T @ states[0], **LOOSE)
    with pytest.raises(ValueError, match="does not fit"):
        matmul.linear(torch.ones(rows, inputs + 1), weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16], indirect=True, ids=str)
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1), (6, 32, 64), (7, 33, 65), (301, 577, 47), (19, 3201, 1601), (3101, 5, 3)],
)
@pytest.mark.parametrize("kernels", ["native", *STAND_INS], indirect=True)
def test_the_large_product_of_pairs_rounds_once(sizes, dtype, kernels, monkeypatch):
    if not kernels.supports("product", 0):
        pytest.skip("this processor has no bfloat16 product of its own")
    monkeypatch.setattr(build, "load", lambda dtype: kernels)
    monkeypatch.setattr(matmul, "_on_amd", lambda: True)
    monkeypatch.setattr(matmul, "_NARROWEST", 1)
    monkeypatch.setattr(matmul, "F", None)  # So nothing falls back on a library.
    rows, inputs, outputs = sizes
    # Small whole numbers have exact sums in float32, in any order.
    states, weight, gradient = (
        torch.randint(-9, 10, shape).to(dtype)
        for shape in ((rows, inputs), (outputs, inputs), (rows, outputs))
    )
    exact = states.double() @ weight.double().T
    total = matmul.add_linear(gradient.clone(), states, weight)
    assert torch.equal(total, (exact + gradient).to(dtype))

    weight.requires_grad_().main_grad = torch.full(weight.shape, 0.5)
    out = matmul.linear(states.requires_grad_(), weight)
    out.backward(gradient)
    assert torch.equal(out, exact.to(dtype))
    assert torch.equal(states.grad, (gradient.double() @ weight.double()).to(dtype))
    assert torch.equal(weight.main_grad, 0.5 + gradient.float().T @ states.float())
    assert weight.grad is None


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize("shape", [(1, 5), (1, 300, 48), (3, 2, 17)])
def test_a_linear_layer_through_onednn(shape, monkeypatch):
    monkeypatch.setattr(matmul, "_on_amd", lambda: False)
    monkeypatch.setattr(matmul, "_onednn_pays", lambda: True)
    torch.manual_seed(0)
    states, weight, bias = torch.randn(shape), torch.randn(9, shape[-1]), torch.randn(9)
    assert_same_with_gradients(matmul.linear, F.linear, states, weight, bias)
    assert_same_with_gradients(
        lambda x: matmul.linear(x, weight), lambda x: x @ weight.double().T, states
    )


@pytest.mark.parametrize("shape", [(), (5,), (999, 301)])
@pytest.mark.parametrize("compiler", [True, False])
def test_adding_to_float32_totals(kernels, dtype, shape, compiler, monkeypatch):
    monkeypatch.setattr(build, "load", lambda dtype: kernels if compiler else None)
    totals, part = torch.randn(shape), torch.randn(shape).to(dtype)
    expected = totals + part.float()
    Device.named("cpu").accumulate(totals, part)
    assert torch.equal(totals, expected)


def test_a_nan_is_not_lost_and_rounding_is_torchs(kernels, dtype):
    gate, up = torch.full([2, 999], 48.0, dtype=dtype), torch.randn(2, 999).to(dtype)
    gate[1] = torch.nan
    found = SwiGLU.run(kernels, gate, up)
    assert torch.equal(found[0], 48 * up[0]) and found[1].isnan().all()


def test_the_compilers_code_runs_on_torchs_own_threads(tmp_path):
    (source := tmp_path / "team.c").write_text("""
        int team(void) {
            int threads = 0;
        #pragma omp parallel reduction(+ : threads)
            threads++;
            return threads;
        }
    """)
    subprocess.run([*COMPILER, "-fPIC", "-shared", source, "-o", tmp_path / "team.so"], check=True)
    team, before, sizes = ctypes.CDLL(tmp_path / "team.so").team, torch.get_num_threads(), []
    # A runtime of its own would not hear of these.
    for threads in (3, 2, before):
        torch.set_num_threads(threads)
        sizes.append(team())
    assert sizes == [3, 2, before]


@pytest.mark.skipif("amx_bf16" not in FEATURES, reason="this processor has no AMX")
def test_tiles_are_not_used_where_the_system_refuses_them(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: False)
    kernels = build.build([*COMPILER, "-march=native", "-DBFLOAT16"])
    assert kernels.supports("linear", 0) and not kernels.supports("has_tiles", 0)
