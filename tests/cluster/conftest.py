import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from serving import free_port, kill_all


class TwoNodes:
    def __init__(self, address, processes):
        self.address, self.processes = address, processes

    def actors(self, kind="", node=None):
        """The processes of ramet's actors, whose titles Ray sets."""
        roots = self.processes if node is None else [self.processes[node]]
        names = [
            f"ray::{name}" for name in ([kind] if kind else ["Learner", "Worker", "Environments"])
        ]
        found = []
        for child in (c for root in roots for c in psutil.Process(root.pid).children(True)):
            try:
                found += [child] * "".join(child.cmdline()[:1]).startswith(tuple(names))
            except psutil.Error:
                continue
        return found


@pytest.fixture(scope="package")
def cluster():
    """A head and a second node, each a `ray start` of its own with two CPUs, on loopback."""
    address, processes = f"127.0.0.2:{(port := free_port())}", []
    start = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=2"]
    start += ["--object-store-memory=200000000"]
    # A short path, as Ray's sockets are in it.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="ray") as folder:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"]
        try:
            for host, own in ((2, head), (3, [f"--address={address}"])):
                own.append(f"--node-ip-address=127.0.0.{host}")
                with (log := Path(folder, f"{len(processes)}.log")).open("w") as out:
                    env = os.environ | {"PYTHONUNBUFFERED": "1"}
                    processes.append(subprocess.Popen(start + own, stdout=out, stderr=out, env=env))
                while "Ray runtime started" not in log.read_text():
                    assert processes[-1].poll() is None, log.read_text()
                    time.sleep(0.2)
            yield TwoNodes(address, processes)
        finally:
            for process in processes:
                kill_all(process.pid)
                process.wait()
