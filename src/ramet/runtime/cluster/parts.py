"""Weights on their way from learners to samplers: each rank's own rows, in Ray's object store."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn

from ramet.learner.sharded import own_rows

Part: TypeAlias = dict[str, tuple[int, torch.dtype, np.ndarray]]
"""For each weight that trains: its first row here, its format, and the rows' bytes."""


def part_of(module: nn.Module, dtype: torch.dtype) -> Part:
    """As numpy arrays, which every process on a node reads from one copy."""
    part: Part = {}
    weight: Any
    for name, weight in module.named_parameters():
        if weight.requires_grad and (rows := weight.detach().to_local()).numel():
            raw = rows.to(dtype).cpu().flatten().view(torch.uint8).numpy()
            part[name] = own_rows(weight).start, dtype, raw
    return part


@torch.no_grad()
def copy_parts(parts: Iterable[Part], module: nn.Module) -> None:
    for part in parts:
        for name, (first, dtype, raw) in part.items():
            weight = module.get_parameter(name)
            rows = torch.from_numpy(raw.copy()).view(dtype).view(-1, *weight.shape[1:])
            weight[first : first + len(rows)] = rows
