"""What agent code can and cannot do in the sandbox."""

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
from trainwright.sandbox import launch, seccomp
from trainwright.sandbox.errors import SandboxUnavailable
from trainwright.sandbox.host import Sandbox, SandboxLimits
from trainwright.sandbox.python_environment import Guest, PythonEnvironment
from trainwright_verifiers import VerifiersEnvironment
from trainwright_verifiers.conversion import native_source

GUESTS = {"python": Guest(), "numpy": Guest(("numpy",)), "verifiers": VerifiersEnvironment().guest()}
REPLY_DESCRIPTOR = 4
"""The file descriptor on which the guest writes its replies to the host."""


def run_in_sandbox(body, files=None, **options):
    """Run code as the body of make_task, and return the value that it assigns to `found`.

    The code starts at line 4 of environment.py. The options are those of `Sandbox`.
    """
    lines = [
        "import os, sys",
        "def make_task(rng):",
        "    found = None",
        textwrap.indent(textwrap.dedent(body), "    "),
        "    return {'prompt': 'p', 'answer': '', 'found': found}",
    ]
    source = "\n".join(lines) + "\n"
    guest = GUESTS[os.environ.get("FORM", "python")]
    files = {"environment.py": native_source(source, ()) if guest.adapter else source, **(files or {})}
    with contextlib.closing(Sandbox(files, libraries=guest.libraries, **options)) as sandbox:
        item = run_blocking(PythonEnvironment(sandbox, guest).make_task(0, 0))
    return (item["data"]["item"] if guest.adapter else item)["found"]


@pytest.fixture(params=["python", *(pytest.param(name, marks=pytest.mark.slow) for name in ("numpy", "verifiers"))])
def form(request, monkeypatch):
    """Make `run_in_sandbox` use each kind of guest in turn."""
    monkeypatch.setenv("FORM", request.param)
    if libraries := GUESTS[request.param].libraries:
        launch.start_fork_server(libraries)


in_every_form = pytest.mark.usefixtures("form")


def expect_fault(body, pattern="PermissionError", **options):
    """Check that the code fails with a message that matches `pattern`, and return the fault."""
    with pytest.raises(EnvironmentFault, match=pattern) as caught:
        run_in_sandbox(body, **options)
    return caught.value


def running_descendants():
    return set(filter(alive, psutil.Process().children(recursive=True)))


@in_every_form
def test_code_can_use_the_standard_library_its_workspace_and_temporary_files():
    found = run_in_sandbox(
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
@in_every_form
def test_code_cannot_read_the_folder_in_which_the_sandbox_was_created(folder, access):
    (folder / "hidden.json").write_text("hidden")
    expect_fault(access.format(file=str(folder / "hidden.json"), folder=str(folder)), parent=folder)


@in_every_form
def test_code_sees_no_secret_in_the_environment_variables(monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "sk-planted-by-the-test")
    assert "planted" not in run_in_sandbox("found = repr(os.environ)")
    if sys.platform == "linux":
        expect_fault(f"open('/proc/{os.getpid()}/environ').read()")


@in_every_form
def test_code_cannot_reach_a_familys_source_or_any_installed_package():
    expect_fault(f"open({trainwright_calc_chain.world.__file__!r}).read()")
    expect_fault(f"open({pytest.__file__!r}).read()")
    expect_fault("import trainwright_calc_chain", "ModuleNotFoundError")
    source_folder = str(Path(trainwright_calc_chain.__file__).parents[1])
    expect_fault(f"sys.path.append({source_folder!r}); import trainwright_calc_chain", "ModuleNotFoundError")


@in_every_form
def test_code_cannot_read_site_packages_inside_the_standard_librarys_folder():
    inside = next((Path(os.__file__).parent / "site-packages").glob("*.txt"), None)
    if inside is None:
        pytest.skip("this Python keeps no site-packages inside its standard library")
    expect_fault(f"open({str(inside)!r}).read()")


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
@in_every_form
def test_code_cannot_write_outside_its_scratch_folder(folder, change):
    victim = folder / "victim"
    victim.write_text("intact")
    before = victim.stat()
    expect_fault(f"path = {str(victim)!r}\n{change}")
    assert (victim.stat(), victim.read_text(), os.listdir(folder)) == (before, "intact", ["victim"])


@pytest.mark.parametrize(
    "family, kind", [("AF_INET", "SOCK_STREAM"), ("AF_INET", "SOCK_DGRAM"), ("AF_UNIX", "SOCK_STREAM")]
)
@in_every_form
def test_code_cannot_open_a_socket(folder, family, kind):
    with socket.socket(getattr(socket, family), getattr(socket, kind)) as server:
        server.bind(("127.0.0.1", 0) if family == "AF_INET" else "server")
        if kind == "SOCK_STREAM":
            server.listen()
        address = server.getsockname() if family == "AF_INET" else str(folder / "server")
        expect_fault(f"import socket\nsocket.socket(socket.{family}, socket.{kind}).connect({address!r})")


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
@in_every_form
def test_code_cannot_start_a_process(folder, start):
    expect_fault(f"path = {str(folder / 'proof')!r}\n{start}")
    assert not (folder / "proof").exists()


@in_every_form
def test_code_cannot_signal_another_process_or_lift_its_limits():
    with subprocess.Popen(["sleep", "60"]) as bystander:
        try:
            expect_fault(f"os.kill({bystander.pid}, 9)")
            assert bystander.poll() is None
        finally:
            bystander.kill()
    expect_fault("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "not allowed")


@pytest.mark.parametrize(
    "hang, line",
    [
        ("while True: pass", 4),
        ("import time; time.sleep(600)", 4),
        ("while True: print('x' * 1000)", 4),
        ("import signal; signal.signal(signal.SIGUSR1, signal.SIG_IGN)\nwhile True: pass", None),
    ],
)
@in_every_form
def test_code_that_hangs_is_killed_and_its_line_is_reported(hang, line):
    before = running_descendants()
    fault = expect_fault(hang, "no reply within 0.5 s", limits=SandboxLimits(call_seconds=0.5))
    assert (fault.code, fault.line, fault.fatal) == ("timeout", line, True)
    assert wait_until(lambda: running_descendants() <= before, 10)


async def test_a_rollout_that_is_cut_off_leaves_no_item_in_the_guests_memory():
    # make_task returns, as its answer, the number of copies of the rollouts' item that the guest still holds.
    source = """
import gc
def make_task(rng):
    held = sum(type(found) is dict and found.get("prompt") == "mine" for found in gc.get_objects())
    return {"prompt": "p", "answer": held}
"""
    with contextlib.closing(Sandbox({"environment.py": source})) as sandbox:
        environment = PythonEnvironment(sandbox)
        policy = mock.Mock(act=mock.AsyncMock(side_effect=ConnectionError))
        for _ in range(20):
            with pytest.raises(ConnectionError):
                await play(environment, {"prompt": "mine", "list": []}, policy, Rules("", (), "compact", 1), {})
        assert (await environment.make_task(0, 0))["answer"] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce RLIMIT_AS")
@in_every_form
def test_code_cannot_exhaust_memory():
    assert expect_fault("found = bytearray(2 << 30)", "out of memory").line == 4
    expect_fault(
        "hoard = []\nwhile True: hoard.append(bytearray(1 << 24))", "256 MiB", limits=SandboxLimits(memory=1 << 28)
    )


@pytest.mark.parametrize(
    "flood",
    [
        "found = 'x' * (2 << 20)",
        "for n in range(5000): open(f\"{os.environ['TMPDIR']}/{n}\", 'w').close()",
        "for n in range(20): open(f\"{os.environ['TMPDIR']}/{n}\", 'w').write('x' * (4 << 20))",
        "os.chdir(os.environ['TMPDIR'])\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')",
    ],
)
@in_every_form
def test_replies_and_scratch_files_are_limited_and_nothing_is_left_behind(folder, flood):
    assert expect_fault(flood, "larger than|may hold", parent=folder).code == "output"
    assert not list(folder.iterdir())


@in_every_form
def test_printing_and_reading_do_not_break_the_pipe():
    noise = "print('{\"value\": 1}' * 100_000, flush=True)\nos.write(1, b'junk\\n'); os.write(2, b'junk\\n')"
    assert run_in_sandbox(f"{noise}\nfound = sys.stdin.read()") == ""


@pytest.mark.parametrize("junk", [b"junk\n", b"[]\n", b"[" * 100_000 + b"\n", b'{"fault": 3}\n'])
@in_every_form
def test_an_invalid_reply_on_the_pipe_is_the_codes_fault(junk):
    expect_fault(f"os.write({REPLY_DESCRIPTOR}, {junk!r})", "interfered")


def test_code_that_forges_an_early_reply_is_paused_between_calls():
    source = f"import os\nos.write({REPLY_DESCRIPTOR}, b'{{}}\\n')\nwhile True: pass"
    before = set(psutil.Process().children())
    with contextlib.closing(Sandbox({"environment.py": source})) as sandbox:
        sandbox.ask("load")
        (guest,) = set(psutil.Process().children()) - before
        assert wait_until(lambda: guest.status() == psutil.STATUS_STOPPED, 10)


@pytest.mark.parametrize("ending, pattern", [("sys.exit(3)", "SystemExit"), ("os._exit(3)", "ended with status 3")])
@in_every_form
def test_exiting_is_the_codes_fault(ending, pattern):
    expect_fault(ending, pattern)


@in_every_form
def test_sets_iterate_in_the_same_order_in_every_guest():
    body = "found = list(set('abcdefghijklmnop'))"
    assert run_in_sandbox(body) == run_in_sandbox(body)


@pytest.mark.skipif(sys.platform != "linux", reason="Landlock and seccomp exist only on Linux")
@pytest.mark.parametrize(
    "disable, missing, remaining",
    [
        ("confine._landlock = lambda *_: False", "files", "seccomp"),
        ("confine.seccomp.restrict = lambda _: False", "network", "landlock"),
    ],
)
def test_a_sandbox_without_one_of_its_layers_starts_only_if_unsafe_is_set(monkeypatch, disable, missing, remaining):
    monkeypatch.setattr(launch, "_BOOT", f"{launch._BOOT}from _box.sandbox import confine; {disable}; ")
    with pytest.raises(SandboxUnavailable, match=f"{missing}.*--unsafe-no-sandbox"):
        Sandbox({})
    with contextlib.closing(Sandbox({}, unsafe=True)) as sandbox:
        assert sandbox.layers == ("rlimits", remaining)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a parent-death signal")
def test_a_busy_guest_dies_with_its_parent(folder):
    code = (
        "import pathlib; from trainwright.sandbox.host import *\n"
        "sandbox = Sandbox({'environment.py': 'while True: pass'}, parent=pathlib.Path())\n"
        "print(flush=True); sandbox.ask('load')"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (guest,) = psutil.Process(parent.pid).children()
        parent.kill()
    assert wait_until(lambda: not alive(guest), 10)


BACKGROUND_JOB = """
import contextlib, os, time, psutil
from trainwright.sandbox.host import Sandbox
shell = os.getppid()
with contextlib.closing(Sandbox({"environment.py": ""})):
    (guest,) = psutil.Process().children()
    while guest.status() != psutil.STATUS_STOPPED:
        time.sleep(0.01)
    os.kill(shell, 9)
    while os.getppid() == shell:
        time.sleep(0.01)
    time.sleep(0.2)
    print(guest.status())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only on Linux does the guest have its own process group")
def test_a_background_job_and_its_paused_guest_outlive_their_shell():
    shell = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], process_group=0)"
    ran = subprocess.run([sys.executable, "-c", shell, BACKGROUND_JOB], start_new_session=True, capture_output=True)
    assert ran.stdout == b"stopped\n", ran.stderr


@pytest.mark.parametrize("column, header", [(0, "x86_64-linux-gnu/asm/unistd_64.h"), (1, "asm-generic/unistd.h")])
def test_the_seccomp_filters_system_call_numbers_match_the_kernels_headers(column, header):
    path = Path("/usr/include", header)
    if not path.exists():
        pytest.skip("the kernel's headers are not installed")
    definitions = re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text())
    kernel = {name: int(number) for name, number in definitions}
    kernel.setdefault("newfstatat", kernel.get("fstatat"))
    # Each system call has its number on x86-64 in column 0, and its number on ARM64 in column 1.
    system_calls = seccomp.ALLOWED | seccomp.INSPECTED
    ours = {name: numbers[column] for name, numbers in system_calls.items() if numbers[column] is not None}
    assert ours == {name: kernel[name] for name in ours}
