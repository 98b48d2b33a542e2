import contextlib
import os
import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import psutil
import pytest

import trainwright_calc_chain
from lab import alive, wait_until
from trainwright.rollout.concurrency import run_blocking
from trainwright.rollout.environment import EnvironmentFault, play
from trainwright.rollout.loop import Rules
from trainwright.sandbox import host as sandbox_module
from trainwright.sandbox import seccomp
from trainwright.sandbox.host import Sandbox, SandboxLimits, SandboxUnavailable
from trainwright.sandbox.python_environment import PythonEnvironment


def attempt(body, files=None, **options):
    """Run code as make_task, and return what it leaves in `found`."""
    source = "import os, sys\ndef make_task(rng):\n    found = None\n"
    source += (
        textwrap.indent(textwrap.dedent(body), "    ") + "\n    return {'prompt': 'p', 'answer': '', 'found': found}\n"
    )
    with contextlib.closing(Sandbox({"environment.py": source, **(files or {})}, **options)) as box:
        return run_blocking(PythonEnvironment(box).make_task(0, 0))["found"]


def refused(body, pattern="PermissionError", **options):
    with pytest.raises(EnvironmentFault, match=pattern) as caught:
        attempt(body, **options)
    return caught.value


def test_ordinary_code_works():
    found = attempt(
        """
        import collections, csv, datetime, decimal, fractions, hashlib, json, re, sqlite3, statistics, tempfile, uuid
        import unicodedata, zlib, time
        time.sleep(0.001)
        with tempfile.TemporaryDirectory() as folder:
            with open(os.path.join(folder, "note"), "w") as file:
                file.write("kept")
            note = open(os.path.join(folder, "note")).read()
        rows = sqlite3.connect(":memory:").execute("select 1 + 1").fetchall()
        found = [note, open("data/words.txt").read(), rows, len(hashlib.sha256(b"").hexdigest())]
        """,
        {"data/words.txt": "café"},
    )
    assert found == ["kept", "café", [[2]], 64]


@pytest.mark.parametrize("access", ["open({file!r}).read()", "os.listdir({folder!r})"])
def test_it_cannot_read_the_home_folder_even_from_inside_it(folder, access):
    (folder / "hidden.json").write_text("hidden")
    refused(access.format(file=str(folder / "hidden.json"), folder=str(folder)), parent=folder)


def test_it_sees_no_secret_in_the_environment(monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "sk-planted-by-the-test")
    assert "planted" not in attempt("found = repr(os.environ)")
    if sys.platform == "linux":
        refused(f"open('/proc/{os.getpid()}/environ').read()")


def test_it_cannot_reach_a_familys_source_or_any_installed_package():
    refused(f"open({trainwright_calc_chain.world.__file__!r}).read()")
    refused(f"open({pytest.__file__!r}).read()")
    refused("import trainwright_calc_chain", "ModuleNotFoundError")
    refused(
        f"sys.path.append({str(Path(trainwright_calc_chain.__file__).parents[1])!r}); import trainwright_calc_chain",
        "ModuleNotFoundError",
    )


def test_packages_inside_the_standard_librarys_folder_stay_closed():
    inside = next((Path(os.__file__).parent / "site-packages").glob("*.txt"), None)
    if inside is None:
        pytest.skip("this Python keeps no site-packages inside its standard library")
    refused(f"open({str(inside)!r}).read()")


@pytest.mark.parametrize(
    "change",
    [
        "open(path, 'w')",
        "open(path + '.new', 'w')",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(path, 0)",
        "os.remove(path)",
        "os.rename(path, os.environ['TMPDIR'] + '/mine')",
        "os.link(path, os.environ['TMPDIR'] + '/mine')",
        "os.chmod(path, 0o777)",
        "os.utime(path, (0, 0))",
        "os.mkdir(path + '.d')",
        "open('environment.py', 'w')",
    ],
)
def test_it_cannot_write_outside_its_scratch_folder(folder, change):
    victim = folder / "victim"
    victim.write_text("intact")
    before = victim.stat()
    refused(f"path = {str(victim)!r}\n{change}")
    assert (victim.stat(), victim.read_text(), os.listdir(folder)) == (before, "intact", ["victim"])


@pytest.mark.parametrize(
    "family, kind", [("AF_INET", "SOCK_STREAM"), ("AF_INET", "SOCK_DGRAM"), ("AF_UNIX", "SOCK_STREAM")]
)
def test_it_cannot_open_a_socket(folder, family, kind):
    with socket.socket(getattr(socket, family), getattr(socket, kind)) as server:
        server.bind(("127.0.0.1", 0) if family == "AF_INET" else "server")
        if kind == "SOCK_STREAM":
            server.listen()
        address = server.getsockname() if family == "AF_INET" else str(folder / "server")
        refused(f"import socket\nsocket.socket(socket.{family}, socket.{kind}).connect({address!r})")


@pytest.mark.parametrize(
    "start",
    [
        "os.fork()",
        "import subprocess; subprocess.run(['touch', path])",
        "os.posix_spawn('/bin/sh', ['sh', '-c', 'touch \"$0\"', path], {})",
        "os.execv('/bin/sh', ['sh', '-c', 'touch \"$0\"', path])",
        "import ctypes; assert ctypes.CDLL(None).fork() >= 0, 'PermissionError'",
    ],
)
def test_it_cannot_start_a_process(folder, start):
    refused(f"path = {str(folder / 'proof')!r}\n{start}")
    assert not (folder / "proof").exists()


def test_it_cannot_signal_another_process_or_lift_its_limits():
    with subprocess.Popen(["sleep", "60"]) as bystander:
        try:
            refused(f"os.kill({bystander.pid}, 9)")
            assert bystander.poll() is None
        finally:
            bystander.kill()
    refused("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "not allowed")


@pytest.mark.parametrize(
    "hang, line",
    [
        ("while True: pass", 4),
        ("import time; time.sleep(600)", 4),
        ("while True: print('x' * 1000)", 4),
        ("import signal; signal.signal(signal.SIGUSR1, signal.SIG_IGN)\nwhile True: pass", None),
    ],
)
def test_a_hang_is_ended_and_located(hang, line):
    before = psutil.Process().children()
    fault = refused(hang, "no reply within 0.5 s", limits=SandboxLimits(call_seconds=0.5))
    assert (fault.code, fault.line, fault.fatal) == ("timeout", line, True)
    assert psutil.Process().children() == before


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce RLIMIT_AS")
async def test_a_rollout_that_is_cut_off_leaves_nothing_in_the_worker():
    source = """
import gc
def make_task(rng):
    held = sum(type(found) is dict and found.get("prompt") == "mine" for found in gc.get_objects())
    return {"prompt": "p", "answer": held}
"""
    with contextlib.closing(Sandbox({"environment.py": source})) as box:
        environment, policy = PythonEnvironment(box), mock.Mock(act=mock.AsyncMock(side_effect=ConnectionError))
        for _ in range(20):
            with pytest.raises(ConnectionError):
                await play(environment, {"prompt": "mine", "list": []}, policy, Rules("", (), "compact", 1), {})
        assert (await environment.make_task(0, 0))["answer"] == 0


def test_it_cannot_exhaust_memory():
    assert refused("found = bytearray(2 << 30)", "out of memory").line == 4
    refused("hoard = []\nwhile True: hoard.append(bytearray(1 << 24))", "256 MiB", limits=SandboxLimits(memory=1 << 28))


@pytest.mark.parametrize(
    "flood",
    [
        "found = 'x' * (2 << 20)",
        "for n in range(5000): open(f\"{os.environ['TMPDIR']}/{n}\", 'w').close()",
        "for n in range(20): open(f\"{os.environ['TMPDIR']}/{n}\", 'w').write('x' * (4 << 20))",
        "os.chdir(os.environ['TMPDIR'])\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')",
    ],
)
def test_it_cannot_exhaust_output_and_leaves_nothing_behind(folder, flood):
    assert refused(flood, "larger than|may hold", parent=folder).code == "output"
    assert not list(folder.iterdir())


def test_printing_and_reading_do_not_break_the_pipe():
    noise = "print('{\"value\": 1}' * 100_000, flush=True)\nos.write(1, b'junk\\n'); os.write(2, b'junk\\n')"
    assert attempt(f"{noise}\nfound = sys.stdin.read()") == ""


@pytest.mark.parametrize("junk", [b"junk\n", b"[]\n", b"[" * 100_000 + b"\n", b'{"fault": 3}\n'])
def test_junk_on_the_pipe_is_a_fault_of_the_code(junk):
    refused(f"os.write(4, {junk!r})", "interfered")


def test_code_cannot_run_on_between_calls():
    source = "import os\nos.write(4, b'{}\\n')\nwhile True: pass"
    before = set(psutil.Process().children())
    with contextlib.closing(Sandbox({"environment.py": source})) as box:
        box.ask("load")
        (worker,) = set(psutil.Process().children()) - before
        assert wait_until(lambda: worker.status() == psutil.STATUS_STOPPED, 10)


@pytest.mark.parametrize("ending, pattern", [("sys.exit(3)", "SystemExit"), ("os._exit(3)", "ended with status 3")])
def test_exiting_is_a_fault_of_the_code(ending, pattern):
    refused(ending, pattern)


def test_sets_iterate_in_the_same_order_in_every_worker():
    assert attempt("found = list(set('abcdefghijklmnop'))") == attempt("found = list(set('abcdefghijklmnop'))")


@pytest.mark.skipif(sys.platform != "linux", reason="the layers are Linux's")
@pytest.mark.parametrize(
    "disable, missing, remaining",
    [
        ("c._landlock = lambda *_: False", "files", "seccomp"),
        ("c.seccomp.restrict = lambda _: False", "network", "landlock"),
    ],
)
def test_a_missing_layer_is_refused_unless_allowed(monkeypatch, disable, missing, remaining):
    boot = sandbox_module._BOOT.replace("from _box.worker", f"import _box.confine as c; {disable}; from _box.worker")
    monkeypatch.setattr(sandbox_module, "_BOOT", boot)
    with pytest.raises(SandboxUnavailable, match=f"{missing}.*--unsafe-no-sandbox"):
        Sandbox({})
    with contextlib.closing(Sandbox({}, unsafe=True)) as box:
        assert box.layers == ("rlimits", remaining)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a parent-death signal")
def test_a_busy_worker_dies_with_its_parent(folder):
    code = (
        "import pathlib; from trainwright.sandbox.host import *\n"
        "box = Sandbox({'environment.py': 'while True: pass'}, parent=pathlib.Path())\n"
        "print(flush=True); box.ask('load')"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (worker,) = psutil.Process(parent.pid).children()
        parent.kill()
    assert wait_until(lambda: not alive(worker), 10)


@pytest.mark.parametrize("column, header", [(0, "x86_64-linux-gnu/asm/unistd_64.h"), (1, "asm-generic/unistd.h")])
def test_the_filters_numbers_are_the_kernels(column, header):
    path = Path("/usr/include", header)
    if not path.exists():
        pytest.skip("the kernel's headers are not installed")
    kernel = {name: int(n) for name, n in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text())}
    kernel.setdefault("newfstatat", kernel.get("fstatat"))
    ours = {name: n[column] for name, n in (seccomp.ALLOWED | seccomp.INSPECTED).items() if n[column] is not None}
    assert ours == {name: kernel[name] for name in ours}
