"""Servers that tests start on loopback."""

import socket
import subprocess
import time
import urllib.request
from contextlib import AsyncExitStack, closing, contextmanager, suppress

import psutil

from ramet.core.http import listening
from ramet.core.threads import Loop


@contextmanager
def served(app):
    """An aiohttp application on a thread of its own. Yields its address."""
    with closing(Loop()) as loop:
        stack = AsyncExitStack()
        try:
            yield loop.run(stack.enter_async_context(listening(app, "127.0.0.1", 0)))
        finally:
            loop.run(stack.aclose())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


@contextmanager
def program(command, log, route="/health", seconds=300, **options):
    """A command that takes `--port`. Yields its address and its process, once `route` answers."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    with log.open("w") as out:
        line = [*map(str, command), "--port", str(port)]
        process = subprocess.Popen(line, stdout=out, stderr=out, **options)
    try:
        end = time.monotonic() + seconds
        while not _answers(url + route):
            assert process.poll() is None and time.monotonic() < end, log.read_text()[-3000:]
            time.sleep(0.1)
        yield url, process
    finally:
        kill_all(process.pid)
        process.wait()


def kill_all(pid):
    with suppress(psutil.Error):
        for each in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with suppress(psutil.Error):
                each.kill()


def _answers(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False
