import json
import os
import shlex
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from ramet.commands.cli.main import main

# No result may depend on this machine's precision, in any process. A test of bfloat16 asks for it.
os.environ["RAMET_BFLOAT16"] = "0"
# Nor on whether it has a GPU, which `make cuda` is for.
if os.environ.get("RAMET_TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile("ramet", derandomize=True, deadline=None, database=None)
settings.load_profile("ramet")


def pytest_collection_modifyitems(items):
    """The longest files start first, so that neither worker is left with one at the end."""
    longest = ("tests/cluster/test_runs.py", "tests/test_devices.py", "tests/test_resuming.py")
    items.sort(key=lambda item: not item.nodeid.startswith(longest))


@pytest.fixture(autouse=True)
def usual_algorithms():
    """`--deterministic` lasts for the process, and would change what later tests see."""
    yield
    if torch := sys.modules.get("torch"):
        torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def public():
    """The folder of public data sets, which are not part of the project."""
    if not os.environ.get("RAMET_TEST_DATA"):
        pytest.skip("RAMET_TEST_DATA does not name the folder of public data sets")
    return Path(os.environ["RAMET_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    import tiny

    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Work in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def flags(here, model_folder):
    import letters

    return letters.set_up(here, model_folder)


@pytest.fixture
def db(tmp_path):
    path = tmp_path / "databases" / "pets" / "pets.sqlite"
    path.parent.mkdir(parents=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("""
            CREATE TABLE owners (id INTEGER PRIMARY KEY, name TEXT);
            CREATE TABLE pets (name TEXT, kind TEXT, weight REAL, owner INTEGER REFERENCES owners);
            INSERT INTO owners VALUES (1, 'Ann'), (2, 'Bo');
            INSERT INTO pets VALUES
                ('Rex', 'dog', 2.3, 1), ('Tom', 'cat', 4.6, 2), ('Fido', 'dog', NULL, 1);
        """)
    return path


@pytest.fixture
def command(here, capsys):
    """Run `ramet` in an empty folder. Gives its exit status, stdout and stderr."""

    def run(line, *more):
        capsys.readouterr()
        status = main([*shlex.split(line), *map(str, more)])
        return Outcome(status, *capsys.readouterr())

    return run


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refusal(self):
        """The one message that bad input gets."""
        assert (self.status, self.out) == (2, ""), self.err
        assert self.err.count("error:") == 1 and "Traceback" not in self.err
        return self.err
