"""A job's peak memory and batch sizes, known before its weights are read."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ramet.config.schema import Config
from ramet.core.errors import InputError
from ramet.model.device import Device
from ramet.model.footprint import Footprint, Shape, Sizes
from ramet.model.load import empty_module, is_quantized
from ramet.model.patches.activations import KEPT
from ramet.runtime.policy_model import critic_source, lora_of, model_source, teacher_source

log = logging.getLogger(__name__)

MARGIN = 0.2
"""How far the estimate may be from the true peak."""
ENGINE_SHARE = 0.3
"""Of a GPU, for an inference engine that shares it with the learner."""
_USUAL_PROMPT, _USUAL_TURNS = 512, 4
"""Assumed where an environment of the user's own has not been started yet."""
_USUAL_SHARE = 0.6
"""Of the most tokens that a step could hold: prompts share a prefix, and replies end early."""
_LEAST = Sizes(micro_batch_tokens=256, logits=0, cache_bytes=0, max_batch=1)


@dataclass(frozen=True)
class Estimate:
    """The memory of one device of a job. `prompt` is the longest, in tokens, or 0 if not known."""

    config: Config
    device: Device
    training: bool
    prompt: int
    shapes: tuple[Shape, ...]
    """The policy's, and that of a separate critic."""
    free: int
    most: int
    frozen: int = 0
    """The weights of a teacher."""

    @classmethod
    def of(
        cls, config: Config, *, training: bool, prompt: int = 0, device: Device | None = None
    ) -> "Estimate":
        device = device or Device.named(config.device)
        sources = model_source(config), critic_source(config) if training else None
        shapes = tuple(Shape.of(empty_module(own), own.in_4bit) for own in sources if own)
        memory = device.memory()
        # Sizes decide the last bits of a sum. And actors on one device must agree on its use.
        steady = config.deterministic or config.on_ray(training=training)
        free = memory.total if steady else memory.free
        teacher = teacher_source(config) if training else None
        frozen = Shape.of(empty_module(teacher)).weights if teacher else 0
        return cls(config, device, training, prompt, shapes, free, max(memory.most, free), frozen)

    @cached_property
    def sizes(self) -> Sizes:
        """The user's own, and else the largest that fit."""
        config, free = self.config, self.free
        if config.staleness and config.cluster.shared and self.training:
            free = (free + self.footprint.fixed) // 2  # Sampling and learning overlap.
        sizes = self.device.sizes(self.footprint, free)
        return replace(
            sizes,
            micro_batch_tokens=config.micro_batch_tokens or sizes.micro_batch_tokens,
            cache_bytes=config.kv_cache_mb * 2**20 if config.kv_cache_mb else sizes.cache_bytes,
            max_batch=config.max_batch or sizes.max_batch,
        )

    @property
    def peak(self) -> int:
        return self.footprint.peak(self.sizes)

    @property
    def is_tight(self) -> bool:
        return self.peak * (1 + MARGIN / 2) > self.free

    @property
    def is_hopeless(self) -> bool:
        """Whether even the smallest batches are too much, by more than the estimate could err."""
        beyond = self.footprint.peak(_LEAST) * (1 - MARGIN) > self.most
        return beyond and not is_quantized(model_source(self.config))

    def __str__(self) -> str:
        text = f"about {_gb(self.peak)} of the {_gb(self.free)} free on {self.device}"
        if not self.is_tight:
            return text
        fitting = [f"{flags} ({_gb(peak)})" for flags, peak in self._remedies()]
        if fitting:
            return f"{text}. It would fit with {', or with '.join(fitting)}"
        room = self.free * (1 - MARGIN) / self.footprint.itemsize
        how = " with --lora-rank 16" * self.training
        return f"{text}. A model of up to about {room / 1e9:.2g} billion weights would fit{how}"

    def checked(self) -> "Estimate":
        """Refuses a job that cannot fit, and warns of one that may not."""
        doing = "training" if self.training else "sampling from"
        if self.is_hopeless:
            raise InputError(f"{doing} {self.config.model} needs {self}")
        if self.is_tight:
            log.warning("Memory may run out: %s %s needs %s.", doing, self.config.model, self)
        return self

    @cached_property
    def footprint(self) -> Footprint:
        config, shape, learns = self.config, self.shapes[0], self.training
        turns = config.max_turns or (_USUAL_TURNS if config.env or config.agent else 1)
        prompt, reply = self.prompt or _USUAL_PROMPT, turns * config.max_new_tokens
        tokens = config.tasks_per_step * (prompt + config.group_size * reply)
        if config.sft:
            tokens = max(tokens, config.sft_batch_size * (prompt + reply))
        apart = learns and config.on_ray(training=True) and not config.cluster.shared
        footprint = Footprint(
            shape,
            self.device.dtype(config.dtype).itemsize,
            fixed=self.device.overhead,
            path=prompt + reply,
            tokens=-(-tokens // (config.learners if learns else 1)),
            sequences=config.tasks_per_step * config.group_size,
            learns=learns,
            trains_head=not lora_of(config),
            samples=not config.external,
            checkpointing=config.activation_checkpointing,
            scans_in_kernels=self.device.is_host,
        )
        if learns and reuses_activations(config, self.device):
            all_kept = self._kept_bytes(footprint) <= config.reuse_mb * 2**20
            recalls = all_kept and shape.swiglu and config.mini_batches * config.update_epochs == 1
            footprint = replace(footprint, recalls_mlp=recalls)
        held = shape.bytes(footprint.itemsize)
        if learns and config.external:
            in_process = not (config.base_url or apart or self.device.is_host)
            held = int(in_process * ENGINE_SHARE * self.free)
        elif learns and (apart or not config.on_ray(training=True)):
            held = 0  # The sampler has the learner's weights, or a device of its own.
        held += self._learner_bytes(footprint) + self.frozen * footprint.itemsize if learns else 0
        return replace(footprint, fixed=footprint.fixed + held)

    def _learner_bytes(self, footprint: Footprint) -> int:
        config, size, lora = self.config, footprint.itemsize, lora_of(self.config)
        total = 0
        for number, shape in enumerate(self.shapes):
            trained = shape.adapter_weights(lora.rank, lora.targets) if lora else shape.text_weights
            # In float32: the gradient, AdamW's two moments, and a master unless it is its own.
            each = 12 + 4 * (size < 4) + size * (bool(lora) + bool(config.kl and not number))
            total += shape.bytes(size) + trained * each
        if reuses_activations(config, self.device):
            total += min(config.reuse_mb * 2**20, self._kept_bytes(footprint))
        return total // config.learners

    def _kept_bytes(self, footprint: Footprint) -> int:
        """The sampler's activations in a usual step, if all are kept for the learner."""
        layers = () if self.shapes[0].packed else self.shapes[0].linear
        token = sum(outputs for name, _, outputs in layers if name.rpartition(".")[2] in KEPT)
        return int(token * footprint.itemsize * footprint.tokens * _USUAL_SHARE)

    def _with(self, options: dict[str, Any]) -> "Estimate":
        policy, *others = self.shapes
        policy = replace(policy, packed=policy.packed or "load_in_4bit" in options)
        shapes = policy, *others
        return replace(self, config=self.config.model_copy(update=options), shapes=shapes)

    def _remedies(self) -> Iterator[tuple[str, int]]:
        """The options that make the job fit: each alone, and failing that, together."""
        config = self.config
        chosen = dict.fromkeys(("micro_batch_tokens", "kv_cache_mb", "max_batch"))
        ways: list[dict[str, Any]] = [{k: None for k in chosen if getattr(config, k)}]
        ways.append({"dtype": "bfloat16"} if self.footprint.itemsize == 4 else {})
        if self.training:
            ways.append({"reuse_mb": 0} if reuses_activations(config, self.device) else {})
            ways.append({} if lora_of(config) else {"lora_rank": 16})
            ways.append({} if self.footprint.checkpointing else {"activation_checkpointing": True})
        together = {name: value for way in ways for name, value in way.items()}
        alone = config.engine == "local" and not config.on_ray(training=True)
        # It changes the model, so it is the last resort.
        for tried in (ways, [together], [together | {"load_in_4bit": True}] * alone):
            others = [(way, self._with(way)) for way in tried]
            if fitting := [(way, other) for way, other in others if not other.is_tight]:
                yield from ((_flags(way), other.peak) for way, other in fitting)
                return


def reuses_activations(config: Config, device: Device) -> bool:
    """Whether the learner reads the sampler's activations in place of computing them again."""
    # Of several updates only the first gains, but a value head's pass comes before them all.
    has_value_head = config.has_critic and not critic_source(config)
    pays = has_value_head or config.mini_batches * config.update_epochs == 1
    beside_sampler = device.is_host and not (config.on_ray(training=True) or config.external)
    return bool(pays and beside_sampler and config.reuse_mb and not config.lora_dropout)


def _flags(options: dict[str, Any]) -> str:
    return " ".join(
        f"--{name.replace('_', '-')}" + ("" if value is True else f" {str(value).lower()}")
        for name, value in options.items()
    )


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
