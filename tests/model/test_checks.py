"""The check at load tells bfloat16's rounding from a pass that is wrong."""

import pytest
import tiny
import torch

from ramet.model.model import Model


@pytest.mark.parametrize(
    ("dtype", "spoilt_passes", "shares"),
    [(torch.bfloat16, 1, True), (torch.bfloat16, 99, False), (torch.float32, 1, False)],
)
def test_in_bfloat16_a_difference_counts_only_if_it_lasts(
    monkeypatch, dtype, spoilt_passes, shares
):
    run, left = Model._run, [None] * spoilt_passes

    def spoilt(self, *arguments):
        hidden = run(self, *arguments)
        return -hidden if left and not left.pop() else hidden

    monkeypatch.setattr(Model, "_run", spoilt)
    assert Model(tiny.module().to(dtype)).shares == shares
