"""Install ramet as a stranger would, twice: from its wheel, and from this clone's git URL.

Each gets a new environment outside the clone and no extras. It trains `sql-shop` for two steps,
opens the viewer, and times `ramet --help`. Arguments go to pip, as `torch==2.13.0`.
"""

import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def try_out(source: str, folder: Path) -> None:
    def run(program: str, *arguments: str) -> str:
        command = [folder / "env/bin" / program, *arguments]
        return subprocess.run(
            command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    subprocess.run([sys.executable, "-m", "venv", "--clear", folder / "env"], check=True)
    run("pip", "install", "--quiet", "--no-compile", source, *sys.argv[1:])
    assert "\nray " not in run("pip", "list")
    out = tempfile.mkdtemp(dir=folder)
    run("ramet", "train", "sql-shop", "--steps", "2", "--limit", "16", "--out", out)
    line = [folder / "env/bin/ramet", "view", out, "--port", "0"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as viewer:
        try:
            url = next(word for word in viewer.stderr.readline().split() if word.startswith("http"))
            assert b"SELECT" in urllib.request.urlopen(f"{url}api/episodes").read()
            assert b"showCurves" in urllib.request.urlopen(url).read()
        finally:
            viewer.terminate()
    start = time.perf_counter()
    run("ramet", "--help")
    print(f"{source} works, and --help takes {time.perf_counter() - start:.2f} s")


with tempfile.TemporaryDirectory() as name:
    subprocess.run(
        [sys.executable, "-m", "build", "--outdir", name, ROOT], check=True, capture_output=True
    )
    for source in (str(next(Path(name).glob("*.whl"))), f"git+{ROOT.as_uri()}"):
        try_out(source, Path(name))
