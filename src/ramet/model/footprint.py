"""How much memory a run needs, worked out from the model's shape before any weight is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ramet.model.four_bit import BYTES_A_WEIGHT
from ramet.model.lora import fused_experts
from ramet.model.multimodal import text_layers

LEAST_SLOTS = 4096
"""The KV cache starts with room for this many tokens, and doubles as it fills."""
PASSES_A_TRIE = 16
"""A larger trie is split. Each part computes again what it shares with the others."""


@dataclass(frozen=True)
class Sizes:
    """The limits that trade memory for speed."""

    micro_batch_tokens: int
    logits: int
    """How many logits the learner holds at once."""
    cache_bytes: int
    max_batch: int
    """How many sequences are decoded at once."""


@dataclass(frozen=True)
class Shape:
    """A model's sizes, in numbers and not in bytes."""

    weights: int
    text_weights: int
    """Without those of a vision tower and the like, which are never trained."""
    vocab: int
    layers: int
    width: int
    queries: int
    keys: int
    """In one layer, for one token. It has as many values."""
    inner: int
    """The width of the MLP, over the experts that one token uses."""
    normalizes_heads: bool
    swiglu: bool
    """Whether its MLPs are of the kind that ramet fuses."""
    linear: tuple[tuple[str, int, int], ...]
    """The name, inputs and outputs of each layer that an adapter can go on."""
    experts: tuple[tuple[str, int], ...] = ()
    """The name of each fused weight of experts, and the size of an adapter of rank 1 on it."""
    recurrent_layers: int = 0
    """Those of `layers` that have a convolution or a recurrence in place of attention."""
    state: int = 0
    """The recurrent state of one sequence in one of those, which is float32."""
    scan_bytes: int = 0
    """What transformers' scan in such a layer saves of one token, which is float32 too."""
    mixer: int = 0
    """The width of that layer's input projections."""
    packed: bool = False
    """Whether its linear layers are held in 4 bits."""

    @classmethod
    def of(cls, module: Any, packed: bool = False) -> "Shape":
        from ramet.model.patches.mlp import swiglu_parts  # The patches need this module's `Sizes`.

        config, head = module.config.get_text_config(), module.get_output_embeddings()
        vocab, width = head.weight.shape

        def first(*names: str, default: int) -> int:
            found = (getattr(config, name, None) for name in names)
            return next((size for size in found if isinstance(size, int) and size), default)

        heads = first("num_attention_heads", default=1)
        dim = first("head_dim", default=width // heads)
        inner = first("moe_intermediate_size", "intermediate_size", "n_inner", default=4 * width)
        experts = first("num_experts", "num_local_experts", "n_routed_experts", default=0)
        layers: dict[str, Any] = text_layers(module)
        recurrent = [name for name, layer in layers.items() if isinstance(layer, nn.Conv1d)]
        mixer = layers[recurrent[0].rpartition(".")[0]].named_children() if recurrent else ()
        delta = "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"
        mamba = "mamba_n_heads", "mamba_d_head", "mamba_d_state"
        states = [math.prod(first(n, default=0) for n in names) for names in (delta, mamba)]
        return cls(
            weights=sum(weight.numel() for weight in module.parameters()),
            text_weights=sum(
                w.numel() for w in {w for own in layers.values() for w in own.parameters(False)}
            ),
            vocab=vocab,
            layers=first("num_hidden_layers", default=1),
            width=width,
            queries=heads * dim,
            keys=first("num_key_value_heads", default=heads) * dim,
            inner=inner * (first("num_experts_per_tok", default=1) if experts else 1),
            normalizes_heads=any(name.endswith(".q_norm") for name in layers),
            swiglu=any(map(swiglu_parts, layers.values())),
            linear=tuple(
                (name, layer.in_features, layer.out_features)
                if isinstance(layer, nn.Linear)
                else (name, layer.nx, layer.nf)
                for name, layer in layers.items()
                if layer is not head
                and (isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D")
            ),
            experts=tuple(
                (name, len(w) * sum(w.shape[1:])) for name, w in fused_experts(module).items()
            ),
            recurrent_layers=len(recurrent),
            state=max(states),
            # As counted in the layers of Qwen3.5 and of Granite 4 H.
            scan_bytes=int(0.7 * states[0] + 1.3 * states[1]),
            mixer=sum(getattr(own, "out_features", 0) for name, own in mixer if "in_" in name),
            packed=packed,
        )

    def bytes(self, itemsize: int) -> int:
        linear = sum(inputs * outputs for _, inputs, outputs in self.linear) * self.packed
        return int((self.weights - linear) * itemsize + linear * BYTES_A_WEIGHT)

    def adapter_weights(self, rank: int, targets: Sequence[str] = ()) -> int:
        ends = tuple(f".{target}" for target in targets or ())
        sizes = [*((name, i + o) for name, i, o in self.linear), *self.experts]
        return rank * sum(size for name, size in sizes if not ends or f".{name}".endswith(ends))

    @property
    def saved(self) -> int:
        """What one layer keeps of one token for the backward pass, beside `scan_bytes`."""
        attention = (2 + self.normalizes_heads) * (self.queries + self.keys)
        recurrent = (3 if self.state else 2) * self.mixer
        mixing = attention + (recurrent - attention) * self.recurrent_layers // self.layers
        return 4 * self.width + mixing + 3 * self.inner


@dataclass(frozen=True)
class Footprint:
    """A run's memory on one device, in bytes, as a function of its `Sizes`.

    Sampling and learning take turns, so the peak is `fixed` and the larger of the two.
    """

    shape: Shape
    itemsize: int
    fixed: int
    """The weights, the optimiser's state and whatever else is held throughout."""
    path: int
    """The longest sequence, in tokens."""
    tokens: int
    """The most tokens that one step's trees can hold."""
    sequences: int
    """The most that are sampled side by side."""
    learns: bool = True
    trains_head: bool = True
    samples: bool = True
    checkpointing: bool = False
    recalls_mlp: bool = False
    """Whether the MLP's wide activations are read from the sampler's, and so are not saved."""
    scans_in_kernels: bool = False
    """Only a CPU has that kernel, which saves about half of what transformers' scan does."""

    def peak(self, sizes: Sizes) -> int:
        return self.fixed + max(self.passes(sizes), self.sampling(sizes))

    @property
    def residual_bytes(self) -> int:
        """One token's input to every layer."""
        return self.shape.layers * self.shape.width * self.itemsize

    @property
    def layer_bytes(self) -> int:
        """What a layer keeps of one token for the backward pass, on average."""
        shape = self.shape
        scans = shape.scan_bytes * shape.recurrent_layers // shape.layers
        return shape.saved * self.itemsize + scans // (1 + self.scans_in_kernels)

    @property
    def kv_bytes(self) -> int:
        shape = self.shape
        return 2 * max(shape.layers - shape.recurrent_layers, 1) * shape.keys * self.itemsize

    @property
    def state_bytes(self) -> int:
        return 4 * self.shape.recurrent_layers * self.shape.state

    def logits(self, sizes: Sizes) -> int:
        """The learner holds float32 logits and their gradient, and a narrower copy of either."""
        rows = min(
            logit_rows(sizes.logits, self.shape.vocab), sizes.micro_batch_tokens, self.tokens
        )
        return self.learns * rows * self.shape.vocab * (8 + 2 * (self.itemsize < 4))

    def passes(self, sizes: Sizes) -> int:
        """The most that the learner holds in one micro-batch."""
        if not self.learns:
            return 0
        shape, rows = self.shape, min(sizes.micro_batch_tokens, self.tokens)
        layer = self.layer_bytes - 3 * shape.inner * self.recalls_mlp * self.itemsize
        kept = self.residual_bytes + layer if self.checkpointing else shape.layers * layer
        # A pass may begin anywhere on a path. Those ancestors' keys have a float32 gradient.
        runs = min(-(-self.tokens // rows) - 1, PASSES_A_TRIE)
        stems = min(runs * self.path // 2, most_stems(rows, self.path), self.tokens)
        stems *= (1 + 4 // self.itemsize) * self.kv_bytes
        head = self.trains_head * shape.vocab * shape.width * self.itemsize
        return rows * (kept + layer) + stems + head + self.logits(sizes)

    def drawing(self, sizes: Sizes) -> int:
        """Under top-p, several arrays as wide as the vocabulary are held for each sequence."""
        return self.samples * min(sizes.max_batch, self.sequences) * self.shape.vocab * 32

    def sampling(self, sizes: Sizes) -> int:
        if not self.samples:
            return 0
        states = 5 * self.sequences // 4 * self.state_bytes
        keys = max(LEAST_SLOTS, 3 * self.tokens // 2) * self.kv_bytes
        cache = min(sizes.cache_bytes, keys + states)
        prompts = min(sizes.micro_batch_tokens, self.tokens) * self.layer_bytes
        return cache + prompts + self.drawing(sizes)


def most_stems(micro_batch_tokens: int, path: int) -> int:
    """The tokens whose keys may be held between passes. They take about half a pass's memory."""
    return max(3 * micro_batch_tokens, 2 * path)


def logit_rows(logits: int, vocab: int) -> int:
    """With fewer than 128 rows, the output layer's matmul is slow on any device."""
    return max(logits // vocab, 128)
