import pytest

from ramet.model.kernels import build


@pytest.fixture(autouse=True, params=["kernels", "torch"])
def operators(request, monkeypatch):
    """The learner must be exact with the C kernels, and as it runs on a GPU or with no compiler."""
    if request.param == "torch":
        monkeypatch.setattr(build, "load", lambda dtype: None)
