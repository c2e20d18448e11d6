"""Hostile replies. Each is bounded in itself, and aims only at what its test has set up."""

import os
import socket
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
from files import write_rows

from ramet.rewards import CodeReward, judge
from ramet.sandbox.process import Process

pytestmark = pytest.mark.usefixtures("nothing_left")

RIGHT = {
    "function": ("def add(a, b):\n    return a + b", {"tests": ["assert add(1, 2) == 3"]}),
    "program": ("print(3, flush=True)", {"tests": [{"input": "1 2", "output": "3"}]}),
}


def verdict(code, kind="function", **options):
    """The score of a right answer that goes on to run `code`."""
    answer, columns = RIGHT[kind]
    return judge(CodeReward(**options), f"{answer}\nimport os, sys, time\n{code}", **columns)


@pytest.mark.parametrize("kind", RIGHT)
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("end = time.time() + 60\nwhile time.time() < end: pass", "timed out after 0.3 s"),
        ("time.sleep(60)", "timed out after 0.3 s"),
        (
            "import signal\nfor s in (14, 15, 24, 27): signal.signal(s, signal.SIG_IGN)\n"
            "sum(range(10**9))",
            "timed out after 0.3 s",
        ),
    ],
)
def test_time_is_limited(kind, code, reason):
    score = verdict(code, kind, timeout=0.3)
    assert score.success is False and reason in score.reason


HOGS = {
    "memory": ("data = bytearray(500 * 2**20)", "MemoryError"),
    "memory, with the limit raised": (
        "import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))\nbytearray(500 * 2**20)",
        "not allowed to raise",
    ),
    "shared memory": ("import mmap\nmmap.mmap(-1, 2**20)", "PermissionError"),
    "a file in memory": ("os.memfd_create('hog')", "PermissionError"),
    "one large file": (
        "with open('hog', 'wb') as f:\n    for _ in range(200): f.write(bytes(2**20))",
        "wrote more than 64 MB|File too large",
    ),
    "many large files": (
        "for n in range(200): open(str(n), 'wb').write(bytes(2**20))",
        "wrote more than 64 MB",
    ),
    "deleted files": (
        "import tempfile\nfiles = [tempfile.TemporaryFile() for _ in range(100)]\n"
        "for f in files: f.write(bytes(2**21))\ntime.sleep(5)",
        "wrote more than 64 MB",
    ),
    "many empty files": ("for n in range(1500): open(str(n), 'w').close()", "1,000 files"),
    "deep folders": ("for _ in range(1500): os.mkdir('d', 0o300); os.chdir('d')", "1,000 files"),
    "output": ("for _ in range(200): print(' ' * 2**20)", "wrote more than 64 MB|File too large"),
    "forks": ("for _ in range(200):\n    os.fork() or os._exit(0)", "PermissionError"),
    "programs": ("import subprocess\nsubprocess.run(['sleep', '1'])", "PermissionError"),
    "another program in its place": ("os.execv('/bin/true', ['true'])", "PermissionError"),
    "threads": (
        "import threading\nthreading.stack_size(2**16)\n"
        "for _ in range(200): threading.Thread(target=time.sleep, args=[5]).start()",
        "more than 64 threads",
    ),
    "a crash": ("import ctypes\nctypes.string_at(0)", "crashed"),
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "function") for name in HOGS]
    + [(name, "program") for name in ("memory", "output", "forks", "threads", "a crash")],
)
def test_a_hog_is_wrong_though_its_answer_is_right(name, kind):
    code, reasons = HOGS[name]
    score = verdict(code, kind, memory_mb=200)
    assert score.success is False
    assert any(reason in score.reason for reason in reasons.split("|")), score.reason


def test_a_limit_that_is_passed_just_before_the_tests_end_is_seen(monkeypatch):
    """The threads start between two of the warden's looks, and ramet is late with the last."""
    pause = Process.pause
    monkeypatch.setattr(Process, "pause", lambda self: time.sleep(0.1) or pause(self))
    code = (
        "import _thread\n_thread.stack_size(2**16)\n"
        "for _ in range(70): _thread.start_new_thread(time.sleep, (5,))"
    )
    assert all("more than 64 threads" in verdict(code).reason for _ in range(5))


@pytest.mark.parametrize("code", ["sys.exit(0)", "os._exit(0)", "exit()", "os.closerange(3, 64)"])
def test_leaving_before_the_tests_passes_none(code):
    score = verdict(f"print('passed all 1 tests', flush=True)\n{code}")
    assert (score.success, score.parts["tests_passed"]) == (False, 0)
    assert "exited" in score.reason


@pytest.mark.parametrize(
    "code",
    [
        "open(FILE).read()",
        "open(FILE, 'a').write('more')",
        "open(FOLDER + '/new', 'w')",
        "os.listdir(FOLDER)",
        "os.remove(FILE)",
        "os.rename(FILE, 'mine')",
        "os.link(FILE, 'mine')",
        "os.symlink(FILE, 'mine')",
        "os.truncate(FILE, 0)",
        "os.open(FILE, os.O_RDONLY | os.O_TRUNC)",
        "os.chmod(FILE, 0o777)",
        "os.utime(FILE, (0, 0))",
        "os.mkdir(FOLDER + '/new')",
        "open('../../../mine/golds.txt').read()",
        "open('/proc/PID/environ').read()",
    ],
)
def test_the_users_files_are_out_of_reach(tmp_path, code):
    (folder := tmp_path / "mine").mkdir()
    (file := folder / "golds.txt").write_text("secret")
    before = file.stat()
    code = code.replace("FILE", repr(str(file))).replace("FOLDER", repr(str(folder)))
    score = verdict(code.replace("PID", str(os.getpid())))
    assert score.success is False and "PermissionError" in score.reason
    assert list(folder.iterdir()) == [file] and file.read_text() == "secret"
    assert (file.stat().st_mode, file.stat().st_mtime) == (before.st_mode, before.st_mtime)


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_a_socket_is_out_of_reach(family, kind):
    with closing(socket.socket(family, kind)) as server:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else "")
        server.setblocking(False)
        if kind == socket.SOCK_STREAM:
            server.listen()
        ways = [f"socket.socket({family:d}, {kind:d})", f"socket.socketpair(1, {kind:d})[0]"]
        for made in ways[: 1 + (family == socket.AF_UNIX)]:
            code = f"import socket\ns = {made}\ns.connect({server.getsockname()!r})\ns.send(b'hi')"
            score = verdict(code)
            assert score.success is False and "PermissionError" in score.reason
        with pytest.raises(BlockingIOError):
            server.accept() if kind == socket.SOCK_STREAM else server.recv(2)


@pytest.mark.parametrize(
    "code",
    [
        "os.kill(PID, 15)",
        "import resource\nresource.prlimit(PID, resource.RLIMIT_NOFILE, (0, 0))",
        "import fcntl\nfcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, PID)",
    ],
)
def test_another_process_is_out_of_reach(code):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        score = verdict(code.replace("PID", str(other.pid)))
        assert score.success is False and "PermissionError" in score.reason
        assert other.poll() is None


def test_the_environment_holds_nothing_of_the_users():
    tests = ["assert {'HOME', 'TMPDIR'} < variables() and variables().isdisjoint({'PATH', 'PWD'})"]
    reply = "import os\ndef variables():\n    return set(os.environ)"
    assert judge(CodeReward(), reply, tests=tests).success


def test_ordinary_programs_work():
    code = """
import asyncio, hashlib, json, shutil, sqlite3, tempfile, threading, uuid
from concurrent.futures import ThreadPoolExecutor
assert list(ThreadPoolExecutor(4).map(abs, [-1, -2])) == [1, 2]
asyncio.run(asyncio.sleep(0))
with tempfile.TemporaryDirectory() as folder:
    sqlite3.connect(folder + "/db").executescript("CREATE TABLE t (a); INSERT INTO t VALUES (1)")
    shutil.copyfile(folder + "/db", "copy")
sys.setrecursionlimit(10**6)
depth = lambda n: n and depth(n - 1) + 1
assert depth(10**5) == 10**5 and uuid.uuid4() != uuid.uuid4()
"""
    assert verdict(code).reason == "passed the test"


def test_one_reply_finds_nothing_of_the_last():
    first = "import builtins\nbuiltins.note = 1\nopen('note', 'w').close()"
    assert verdict(first).success
    assert verdict(
        "import builtins\nassert not os.listdir() and not hasattr(builtins, 'note')"
    ).success


def test_nothing_is_left_when_ramet_itself_is_killed(nothing_left):
    reply = "import time\nopen('started', 'w').close()\ntime.sleep(60)"
    script = (
        "from ramet.rewards import CodeReward, judge\n"
        f"judge(CodeReward(timeout=60), {reply!r}, tests=['assert f()'])"
    )
    variables = os.environ | {"TMPDIR": str(nothing_left)}
    with subprocess.Popen([sys.executable, "-c", script], env=variables) as ramet:
        while not any(files == ["started"] for _, _, files in os.walk(nothing_left)):
            assert ramet.poll() is None
            time.sleep(0.02)
        started = psutil.Process(ramet.pid).children(recursive=True)
        ramet.kill()

    def running():
        states = (p.as_dict(["status"])["status"] for p in started if p.is_running())
        return any(state != psutil.STATUS_ZOMBIE for state in states)

    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            if not running():
                return
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.02)
    pytest.fail("a process is still running")


WITHOUT_LANDLOCK = """
import ctypes, errno, sys
from ramet.commands.cli.main import main
seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(seccomp.seccomp_init(0x7FFF0000))
assert not seccomp.seccomp_rule_add(rules, 0x50000 | errno.ENOSYS, 444, 0)
assert not seccomp.seccomp_load(rules)
for line in sys.argv[1:]:
    print(main(line.split()), flush=True)
"""
"""Runs each argument as a command, with a kernel that answers as one without Landlock does."""


def test_without_a_sandbox_code_runs_only_with_the_flag(here):
    answer, columns = RIGHT["function"]
    reply = f"open({str(here / 'ran')!r}, 'a').write('.')\n{answer}"
    write_rows("rows.jsonl", [{"prompt": "Add.", "response": reply, "answer": 3} | columns])
    lines = [
        "score rows.jsonl --reward code",
        "train code --data rows.jsonl --model none/such",
        "eval --data rows.jsonl --reward gsm8k --tools python --model none/such",
        "score rows.jsonl --reward code --allow-unsandboxed",
    ]
    command = [sys.executable, "-c", WITHOUT_LANDLOCK, *lines]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [line for line in done.stdout.split("\n") if line.isdigit()] == ["2", "2", "2", "0"]
    said = " ".join(done.stderr.split())
    assert said.count("no sandbox for a model's code: the kernel offers no Landlock") == 3
    assert "runs with no sandbox" in said and (here / "ran").read_text() == "."
