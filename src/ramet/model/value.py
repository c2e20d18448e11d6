"""The critic: a value head on the hidden states of the policy, or of a model of its own."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ramet.model.model import Model


class Critic:
    def __init__(self, model: Model) -> None:
        self.model = model
        model.keeps_states = True
        self.head = nn.Linear(model.width, 1, device=model.device, dtype=torch.float32)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def __call__(self, hidden: Tensor) -> Tensor:
        """A value for each row. The rows are normalised, so one learning rate suits any model."""
        states = self.model.states(hidden).float()
        return self.head(F.layer_norm(states, states.shape[-1:])).squeeze(-1)
