import pytest

from ramet.model.kernels import build


def pytest_generate_tests(metafunc):
    """The learner must be exact with the C kernels, and as it runs on a GPU or with no compiler."""
    if metafunc.definition.path.stem in ("test_exactness", "test_learner", "test_reuse"):
        metafunc.parametrize("operators", ["kernels", "torch"], indirect=True)


@pytest.fixture(autouse=True)
def operators(request, monkeypatch):
    if getattr(request, "param", None) == "torch":
        monkeypatch.setattr(build, "load", lambda dtype: None)
