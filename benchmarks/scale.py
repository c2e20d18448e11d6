"""How a step's time and memory grow: with its episodes, with a path's length, and over a run."""

import resource
import sys
import tempfile
import time
from functools import partial
from itertools import product

import compare
import numpy as np
import psutil
import workload

import ramet
from ramet.learner.batch import Batch, Sample
from ramet.learner.learner import Learner
from ramet.learner.objective import Objective
from ramet.model.device import Device
from ramet.model.load import load_model
from ramet.model.source import Source


def episodes() -> None:
    """With reuse and without: its budget covers all of a small step and little of a large one."""
    device = Device.named()
    peak = partial(compare.peak_flops, device.dtype(), device.torch)
    for reuse, (scale, count) in product((2048, 0), ((1, 5), (10, 2))):
        flags = ["short", f"--steps={count}", f"--scale={scale}", f"--reuse-mb={reuse}"]
        flags.append("--dtype=auto")
        found = compare.measure(peak, sys.executable, "ramet", flags, {})
        print(
            f"{64 * scale} episodes, --reuse-mb {reuse}: {found['tokens']} tokens, "
            f"{found['seconds']:.1f} s, of which sampling {found['sample_seconds']:.1f} s, "
            f"{found['peak_bytes'] / 1e9:.1f} GB, at a peak of {found['flops'] / 1e9:.0f} GFLOP/s",
            flush=True,
        )


def path() -> None:
    """Past the positions that the model was built for, which does not change the work."""
    learner = Learner(load_model(Source(workload.MODEL)), micro_batch_tokens=768)
    sample = Sample(np.random.default_rng(0).integers(49_000, size=16_000), [-11.0] * 64, 1.0)
    start = time.perf_counter()
    learner.backward(Batch([sample], 64), Objective())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"a path of 16,000 tokens: {time.perf_counter() - start:.0f} s, {peak:.1f} GB")


def steps() -> None:
    held = []

    def reward(task: ramet.Task, episode: ramet.Episode) -> float:
        held.append(psutil.Process().memory_info().rss / 1e9)
        return workload.reward(episode.reply)

    size = {"steps": 200, "tasks_per_step": 1, "group_size": 2, "max_new_tokens": 2, "held_out": 0}
    data = [{"prompt": "word " * (number % 20) + str(number)} for number in range(200)]
    with tempfile.TemporaryDirectory() as out:
        ramet.train(
            model=workload.MODEL,
            data=data,
            reward=reward,
            out=out,
            lr=workload.LEARNING_RATE,
            keep_checkpoints=0,
            quiet=True,
            **size,
        )
    print(", ".join(f"step {n}: {held[2 * n - 1]:.2f} GB" for n in (20, 50, 100, 200)))


if __name__ == "__main__":
    for name in sys.argv[1:] or ("episodes", "path", "steps"):
        {"episodes": episodes, "path": path, "steps": steps}[name]()
