"""Running ramet in a process that can be killed, and comparing what runs leave."""

import json
import multiprocessing
import time
from pathlib import Path

from files import read_rows

from ramet.commands.cli.main import main

# Children fork from a server that has imported everything, so that each starts at once.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["ramet.training.loop", "peft"])


def outcome(run):
    """All that a run leaves, but for its times."""

    def timeless(value):
        if not isinstance(value, dict):
            return value
        return {k: timeless(v) for k, v in value.items() if "seconds" not in k and k != "out"}

    run = Path(run)
    files = [*run.glob("trees/*"), *run.glob("model/*.safetensors")]
    files += run.glob("checkpoints/*/*.safetensors")
    return (
        [
            timeless(row)
            for n in ("metrics", "evaluations")
            for row in read_rows(run / f"{n}.jsonl")
        ],
        timeless(json.loads((run / "summary.json").read_text())),
        {str(file.relative_to(run)): hash(file.read_bytes()) for file in files},
    )


def start(line):
    process = processes.Process(target=main, args=[line.split()])
    process.start()
    return process


def wait_for(process, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline
        time.sleep(0.0002)
