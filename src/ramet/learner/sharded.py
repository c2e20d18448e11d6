"""The optimiser, the reference and the checkpoint of one rank's rows of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed import checkpoint
from torch.distributed.tensor import DTensor

from ramet.core.errors import InputError
from ramet.learner.migration import migrated
from ramet.learner.optimizer import Optimizer
from ramet.learner.reference import Reference
from ramet.learner.state import is_sharded, read_tensors


def own_rows(weight: Tensor) -> slice:
    """As FSDP splits it: evenly, and the last ranks may get fewer or none."""
    size = -(-weight.shape[0] // dist.get_world_size())
    return slice(size * dist.get_rank(), size * (dist.get_rank() + 1))


def _rows(tensor: Any) -> Tensor:
    return tensor.detach().to_local()


class ShardedOptimizer(Optimizer):
    """AdamW works on each number alone, so it is given plain views of this rank's rows.

    The value head is small, and every rank has all of it.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        self._wholes: dict[Tensor, DTensor] = {}
        super().__init__(*args, **options)
        self._zero_moments()

    def restart(self, policy_lr: float) -> None:
        super().restart(policy_lr)
        self._zero_moments()

    def save(self, folder: Path) -> None:
        """As safetensors: the default writer's index is a pickle."""
        writer = checkpoint.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        checkpoint.save(self._spread(), storage_writer=writer)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """Whatever number of ranks wrote it."""

        def rows(kind: str) -> Iterator[tuple[str, Tensor]]:
            for name, tensor in migrated(read_tensors(folder, kind), self._masters, kind):
                split = kind != "step" and self._masters.get(name) in self._wholes
                # A weight that the checkpoint lacks comes back as this rank's own rows.
                split = split and tensor.data_ptr() != self._masters[name].data_ptr()
                yield name, tensor[own_rows(tensor)] if split else tensor

        try:
            reader, own = checkpoint.HuggingFaceStorageReader(str(folder)), self._spread()
            stored = reader.read_metadata().state_dict_metadata if is_sharded(folder) else {}
            if own.keys() <= stored.keys():
                checkpoint.load(own, storage_reader=reader)
            else:
                self.restore(rows)
        except (ValueError, checkpoint.CheckpointException) as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"{folder} does not fit this run: {cause}") from None

    def _zero_moments(self) -> None:
        """A sharded checkpoint is loaded in place, so they must exist before the first step."""
        for master in self._masters.values():
            moments = {kind: torch.zeros_like(master) for kind in ("exp_avg", "exp_avg_sq")}
            self._adamw.state[master] = moments | {"step": master.new_zeros(())}

    def _spread(self) -> dict[str, Tensor]:
        """Views of the whole state, each of which knows its place in the whole tensor."""
        views = {}
        for kind, tensors in self.state():
            for name, tensor in tensors.items():
                whole = self._wholes.get(self._masters[name])
                if kind == "step":
                    tensor = tensor[None]
                elif whole is not None:
                    tensor = DTensor.from_local(
                        tensor,
                        whole.device_mesh,
                        whole.placements,
                        shape=whole.shape,
                        stride=whole.stride(),
                    )
                views[f"{kind}/{name}"] = tensor
        return views

    def _master(self, weight: Tensor) -> Tensor:
        if not isinstance(weight, DTensor):
            return super()._master(weight)
        # FSDP adds to a gradient that is there, so the view of it stays true.
        weight.grad = torch.zeros_like(weight)
        master = _rows(weight)
        master.grad = _rows(weight.grad)
        self._wholes[master] = weight
        return master

    def _norm(self, masters: list[Any]) -> Tensor:
        if masters[0] not in self._wholes:
            for master in masters:
                dist.all_reduce(master.grad)
            return super()._norm(masters)
        dist.all_reduce(squares := super()._norm(masters).square())
        return squares.sqrt()


class ShardedReference(Reference):
    """FSDP holds on to each weight's memory, so the values are swapped and not the tensors."""

    def __init__(self, module: nn.Module) -> None:
        self._rows = [_rows(weight) for weight in module.parameters() if weight.requires_grad]
        self._others = [rows.clone() for rows in self._rows]

    def is_current(self) -> bool:
        return all(map(torch.equal, self._rows, self._others))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for rows, other in zip(self._rows, self._others, strict=True):
            held = rows.clone()
            rows.copy_(other)
            other.copy_(held)
