"""A transformers causal language model, with a pass over a token trie."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ramet.core.errors import describe, is_out_of_memory
from ramet.model import attention
from ramet.model.attention import KeyStore, Plan, TreePlan
from ramet.model.checks import Scratch, difference, on_fresh_tokens, unseen_by_check
from ramet.model.device import Device
from ramet.model.patches.activations import Activations
from ramet.model.patches.decoder import Decoder
from ramet.model.patches.embedding import quicken_embeddings
from ramet.model.patches.four_bit import quicken_four_bit
from ramet.model.patches.matmul import FEW_ROWS, quicken_matmuls
from ramet.model.patches.mlp import fuse_mlps
from ramet.model.patches.norms import fuse_norms
from ramet.model.patches.patch import Patch, without
from ramet.model.patches.projection import fuse_adapters
from ramet.model.patches.rotary import fuse_attention
from ramet.model.recurrent.layers import follow_the_trie
from ramet.model.recurrent.plan import RecurrentPlan, TokenMixer
from ramet.model.recurrent.states import NO_STATE, Carry, StateTable
from ramet.model.softmax import Softmax
from ramet.model.trie import Ids, TokenTrie
from ramet.model.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_NO_KERNELS = ("embeddings", "adapters")
"""The patches that only arrange other operators."""


class Model:
    """`shares_prefixes` says whether the tree pass is exact for this model.

    Where it is not, `plain` takes one path at a time through the model's own forward pass.
    """

    def __init__(self, module: Any, max_context: int | None = None, adapter: Any = None) -> None:
        # Dropout would make the learner's log-probabilities differ from the sampler's.
        self.module = module.eval()
        self.adapter = adapter
        """peft's model around `module`, if it has LoRA layers."""
        self.config = module.config.get_text_config()
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        self.vocab_size: int = module.get_output_embeddings().weight.shape[0]
        self.width: int = module.get_output_embeddings().weight.shape[1]
        self.vocabulary = Vocabulary(lambda: None)
        """For grammars. A model that is loaded from a source has that source's tokenizer."""
        self.keeps_states = False
        """Whether a critic reads the rows of `plain`, which then end with the hidden states."""
        self.kv_bytes = 0
        """The size of one token's keys and values in all layers, measured by the check."""
        self.state_bytes = 0
        """The size of one sequence's state in all convolutions and recurrent layers, likewise."""
        self.attends_in_kernels = False
        """Whether a kernel of ramet's does the attention of every layer."""
        self.activations = Activations()
        self.decoder: Decoder | None = None

        self.hybrid_layers, self._unknown_layers = follow_the_trie(module)
        self._prepare()
        self.shares_prefixes = True
        if problem := self._check(max_context):
            self.shares_prefixes, self.hybrid_layers = False, []
            log.warning(
                "%s cannot share prefixes: %s. Every sequence runs on its own, which is slower.",
                type(module).__name__,
                problem,
            )
        elif self.hardware.is_host:
            self.decoder = self._checked_decoder()
        # Its kernel is checked when it is first used, and any notice belongs with the others.
        Softmax(torch.zeros(1, self.vocab_size, dtype=torch.float32, device=self.device))

    @property
    def hardware(self) -> Device:
        return Device.of(self.device)

    @property
    def path(self) -> str:
        """How it is computed, in a sentence. A notice at load has said why anything is missing."""
        if not self.shares_prefixes:
            return "Each sequence runs on its own, in the model's own code."
        said = "Shared prefixes are computed once"
        if count := len(self.hybrid_layers):
            said += f", also in its {count} convolution or recurrent layer{'s' * (count > 1)}"
        if not self.hardware.kernels(self.dtype):
            return f"{said}, in torch's own operators."
        parts = ["attention"] * self.attends_in_kernels
        parts += [p.name for p in self._patches if p.on and len(p) and p.name not in _NO_KERNELS]
        parts += ["whole decoding steps"] * bool(self.decoder)
        return f"{said}. Kernels agree with it on: {', '.join(parts) or 'no layer'}."

    def plain(self, tokens: Ids) -> Tensor:
        """One row a token, to be given to `logits`, for a model that does not share."""
        states: list[Tensor] = []
        head = self.module.get_output_embeddings()

        def forward() -> Tensor:
            with head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
                logits = self.module(input_ids=self.tensor(tokens)[None], use_cache=False).logits[0]
            return torch.cat([logits, states[0][0]], -1) if self.keeps_states else logits

        return self._call(forward)

    def extend(
        self, tokens: Ids, trie: TokenTrie, nodes: Ids, store: KeyStore, carry: Carry | None = None
    ) -> Tensor:
        """One row for each of `nodes`. `trie.values` are slots of a store that has the others.

        A hybrid also needs the states that `carry` has.
        """
        recurrent = self._recurrent_plan(trie, nodes, carry)
        count, tokens, nodes = len(nodes), self.hardware.pad(tokens), self.hardware.pad(nodes)
        plan = TreePlan(trie, nodes, self.hardware, store)
        # Only the sampler runs under inference mode.
        if self.decoder and len(nodes) <= FEW_ROWS and torch.is_inference_mode_enabled():
            return self._decode(self.decoder, tokens, trie.depth[nodes], plan)
        hidden = self._run(tokens, trie.depth[nodes], plan, recurrent)
        return hidden[:count] if count < len(nodes) else hidden

    def run(
        self, ids: Tensor, positions: Tensor, plan: Plan, recurrent: TokenMixer | None = None
    ) -> Tensor:
        """The hidden states of rows whose ids and positions are already on the device."""
        inputs: dict[str, Any]
        inputs = {"input_ids": ids[None], "position_ids": positions[None], "tree_plan": plan}
        inputs |= {"recurrent_plan": recurrent} if recurrent else {}
        return self._call(lambda: self.module.base_model(**inputs, use_cache=False)[0]).squeeze(0)

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 logits for chosen rows, so that no prompt token pays for the vocabulary."""
        if not self.shares_prefixes:
            return (hidden[:, : -self.width] if self.keeps_states else hidden).float()
        logits = self.module.get_output_embeddings()(hidden).float()
        if divisor := getattr(self.config, "logits_scaling", None):
            logits = logits / divisor
        if factor := getattr(self.config, "logit_scale", None):
            logits = logits * factor
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    def states(self, hidden: Tensor) -> Tensor:
        return hidden if self.shares_prefixes else hidden[:, -self.width :]

    @contextmanager
    def dropout(self) -> Iterator[None]:
        """Turn on LoRA's dropout, which is 0 unless asked for. The model's own stays off."""
        layers = [layer for name, layer in self.module.named_modules() if ".lora_dropout." in name]
        try:
            for layer in layers:
                layer.train()
            yield
        finally:
            for layer in layers:
                layer.eval()

    def tensor(self, array: np.ndarray) -> Tensor:
        return self.hardware.upload(array)

    def finish(self) -> None:
        """A batch's last pass is over. That matters only to a model that ranks share."""

    def _prepare(self) -> None:
        self._fuse()
        self._patches.append(Patch("adapters", self.module, fuse_adapters))
        if self.hardware.is_host:
            self._patches.append(Patch("matmuls", self.module, quicken_matmuls))
            self._patches.append(Patch("embeddings", self.module, quicken_embeddings))
            self._patches.append(Patch("4-bit matmuls", self.module, quicken_four_bit))

    def _fuse(self) -> None:
        self._patches = [
            Patch("norms", self.module, fuse_norms),
            Patch("MLPs", self.module, partial(fuse_mlps, kept=self.activations)),
            Patch("rotary embeddings", self.module, fuse_attention),
        ]

    def _call(self, forward: Callable[[], Tensor]) -> Tensor:
        """Every pass over the layers goes through here."""
        return forward()

    def _recurrent_plan(
        self, trie: TokenTrie, nodes: Ids, carry: Carry | None
    ) -> RecurrentPlan | None:
        if not self.hybrid_layers:
            return None
        assert carry
        return RecurrentPlan(trie, nodes, carry, self.hardware)

    def _run(
        self, tokens: Ids, positions: Ids, plan: TreePlan, recurrent: RecurrentPlan | None = None
    ) -> Tensor:
        return self.run(self.tensor(tokens), self.tensor(positions), plan, recurrent)

    def _decode(self, decoder: Decoder, tokens: Ids, positions: Ids, plan: TreePlan) -> Tensor:
        ids, places = self.tensor(tokens)[None], self.tensor(positions)[None]
        return decoder.run(ids, places, plan, self.activations)

    @torch.no_grad()
    def _checked_decoder(self) -> Decoder | None:
        """It restates the model's own layers, so it is used only if the two agree."""

        def check(decoder: Decoder, rng: np.random.Generator) -> str | None:
            trie = TokenTrie.merge(list(rng.integers(self.vocab_size, size=(2, 5))))
            nodes = np.arange(len(trie))
            plan = TreePlan(trie.holding(nodes), nodes, self.hardware, Scratch(len(trie)))
            fast = self.logits(self._decode(decoder, trie.values, trie.depth, plan))
            own = self.logits(self._run(trie.values, trie.depth, plan))
            return difference(fast, own, self.dtype)

        try:
            if not (decoder := Decoder.of(self.module.get_decoder())):
                return None
            problem = on_fresh_tokens(partial(check, decoder), self.dtype)
        except Exception as error:
            problem = describe(error)
        if problem:
            log.warning("Sampling is slower, as the compiled decoder failed: %s", problem)
        return None if problem else decoder

    def _check(self, max_context: int | None) -> str | None:
        """Why prefixes cannot be shared, if so. A patch that is wrong drops only itself."""
        tree = partial(on_fresh_tokens, partial(self._check_tree_pass, max_context), self.dtype)
        if not tree():
            return None
        for patch in self._patches:
            patch.switch(False)
        check = partial(on_fresh_tokens, self._check_plain_pass, self.dtype) if tree() else tree
        for patch in self._patches:
            patch.switch(True)
            if problem := check():
                patch.switch(False)
                log.warning("Steps are slower without ramet's own %s: %s.", patch.name, problem)
        return tree()

    def _own_logits(self, ids: np.ndarray) -> Tensor:
        tokens = self.tensor(ids)
        return self._call(lambda: self.module(input_ids=tokens, use_cache=False).logits).float()

    @torch.no_grad()
    def _check_plain_pass(self, rng: np.random.Generator) -> str | None:
        ids = rng.integers(self.vocab_size, size=(2, 7))
        with without(self._patches):
            untouched = self._own_logits(ids)
        return difference(self._own_logits(ids), untouched, self.dtype)

    @torch.no_grad()
    def _check_tree_pass(self, max_context: int | None, rng: np.random.Generator) -> str | None:
        """Switch to tree attention if it gives what the plain pass gives; else say why not."""
        # An odd length, so that some block of queries spans two branches and needs its mask.
        stem, *branches = rng.integers(self.vocab_size, size=(4, 7))
        sequences = [np.concatenate([stem, branch]) for branch in branches]
        trie = TokenTrie.merge(sequences)

        # Only eager attention has every model's full definition: SDPA drops Gemma 2's soft cap.
        own = self.module.config._attn_implementation
        self.module.set_attn_implementation("eager")
        with without(self._patches):
            plain = self._own_logits(np.stack(sequences))
        try:
            self.module.set_attn_implementation(attention.NAME)
            hidden, plan = self._trial(trie)
            tree = self.logits(hidden)[self.tensor(np.stack(trie.paths))]
            problem = unseen_by_check(self.config, plan, len(self.hybrid_layers), max_context)
            problem = problem or difference(tree, plain, self.dtype)
            if self.hybrid_layers:
                problem = problem or difference(tree[:, -1], plain[:, -1], self.dtype)
            self.attends_in_kernels = not problem and 0 < plan.layers_in_kernels == plan.layers_seen
        except Exception as error:
            if is_out_of_memory(error):
                raise
            problem = f"its layers do not accept a tree ({type(error).__name__}: {error})"
        if self._unknown_layers:
            problem = f"ramet does not know the recurrence in its {self._unknown_layers[0]}"
        if problem:
            capped = getattr(self.config, "attn_logit_softcapping", None)
            self.module.set_attn_implementation("eager" if capped else own)
            self.attends_in_kernels = False
        return problem

    def _trial(self, trie: TokenTrie) -> tuple[Tensor, TreePlan]:
        """The hidden state of every node, and the last plan. It measures a token and a state.

        A hybrid's last tokens take a pass of their own, as they would in the sampler.
        """
        nodes, tips = np.arange(len(trie)), np.unique([path[-1] for path in trie.paths])
        rows = np.full(len(trie), NO_STATE)
        rows[tips] = rows[tips - 1] = 1 + np.arange(len(tips))
        scratch, states = Scratch(len(trie)), StateTable(1 + len(tips))
        passes, hidden = [np.setdiff1d(nodes, tips), tips] if self.hybrid_layers else [nodes], []
        for own in passes:
            recurrent = self._recurrent_plan(trie, own, Carry(states, rows, rows[own]))
            padded = self.hardware.pad(own) if recurrent else own
            plan = TreePlan(trie.holding(nodes), padded, self.hardware, scratch)
            out = self._run(trie.values[padded], trie.depth[padded], plan, recurrent)
            hidden.append(out[: len(own)])
        self.kv_bytes, self.state_bytes = scratch.bytes, states.row_bytes
        return torch.cat(hidden)[self.tensor(np.argsort(np.concatenate(passes)))], plan
