"""Drawing one token a request from rows of logits.

Each draw inverts the cumulative distribution at a number from the request's own random stream,
so it does not depend on what else is in the batch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from ramet.core.sampling import Sampling
from ramet.model.softmax import SPAN, Softmax

Factors: TypeAlias = Mapping[int, float]
"""On some tokens' probabilities, for one draw. They are not in its `logprob`."""


@dataclass(frozen=True)
class Draw:
    token: int
    logprob: float
    entropy: float
    candidates: list[int] | None


def draw(
    logits: Tensor,
    rows: list[int],
    uniforms: list[float],
    params: Sampling,
    shares: Mapping[int, Factors] = {},
) -> list[Draw]:
    """One token for each of `rows`. Greedy draws report the distribution at temperature 1."""
    if params.temperature not in (0, 1):
        logits = logits / params.temperature
    allowed = _allowed(logits, params) if params.restricted else None
    if allowed is not None:
        logits = logits.masked_fill(~allowed, -torch.inf)
    softmax = Softmax(logits)
    entropies = softmax.entropies.tolist()
    if not np.isfinite(entropies).all():
        raise FloatingPointError("the model's logits are not finite")

    index = torch.tensor(rows, device=logits.device)
    tokens = logits.argmax(-1)[index] if params.greedy else _invert(softmax, index, uniforms)
    for n, factors in shares.items():
        rest = logits[rows[n]].clone()
        rest[list(factors)] += rest.new_tensor(list(factors.values())).log()
        # With nothing left, the plain draw stands, and is a repeat.
        if rest.isfinite().any():
            tokens[n] = _invert(Softmax(rest[None]), index.new_zeros(1), [uniforms[n]])[0]
    chosen = zip(rows, tokens.tolist(), softmax.logprobs(index, tokens).tolist(), strict=True)
    candidates = None if allowed is None else [row.nonzero()[:, 0].tolist() for row in allowed]
    return [
        Draw(token, logprob, entropies[row], candidates[row] if candidates else None)
        for row, token, logprob in chosen
    ]


def draw_among(
    logits: Tensor,
    rows: list[int],
    uniforms: list[float],
    params: Sampling,
    tokens: list[int],
    shares: Mapping[int, Factors] = {},
) -> list[Draw]:
    """As `draw`, from a vocabulary of only these tokens."""
    draws = []
    shares = {n: {tokens.index(t): f for t, f in own.items()} for n, own in shares.items()}
    for drawn in draw(logits[:, tokens], rows, uniforms, params, shares):
        candidates = [tokens[i] for i in drawn.candidates] if drawn.candidates else tokens
        draws.append(Draw(tokens[drawn.token], drawn.logprob, drawn.entropy, candidates))
    return draws


def _allowed(logits: Tensor, params: Sampling) -> Tensor:
    """top-k, then the fewest of those tokens whose renormalised probability reaches top-p."""
    top = logits.topk(min(params.top_k or logits.shape[-1], logits.shape[-1]))
    probs = top.values.softmax(-1)
    keep = probs.cumsum(-1) - probs < params.top_p if params.top_p < 1 else probs >= 0
    return torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, top.indices, keep)


def _invert(softmax: Softmax, index: Tensor, uniforms: list[float]) -> Tensor:
    """Find the span of the vocabulary first, then the token in it.

    That is quicker than one long cumulative sum, and loses no rare token to float32 rounding.
    """
    logits = softmax.logits
    span, rest = _search(softmax.masses[index], np.array(uniforms))
    tokens = torch.from_numpy(span[:, None] * SPAN + np.arange(SPAN)).to(logits.device)
    within = logits[index[:, None], tokens.clamp(max=logits.shape[-1] - 1)]
    offset, _ = _search(
        within.masked_fill_(tokens >= logits.shape[-1], -torch.inf).softmax(-1), rest
    )
    return torch.from_numpy(span * SPAN + offset).to(logits.device)


def _search(masses: Tensor, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bin that each uniform falls in, and how far into that bin it falls."""
    weights = masses.cpu().numpy().astype(np.float64)
    edges = weights.cumsum(-1)
    target = np.minimum(uniforms, 1 - 1e-12) * edges[:, -1]
    bins = (edges <= target[:, None]).sum(-1)
    rows = np.arange(len(bins))
    return bins, np.maximum(1 - (edges[rows, bins] - target) / weights[rows, bins], 0)
