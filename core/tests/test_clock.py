"""The clock that limits a job must count the job's own time, and none that the machine withheld."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from trainwright.sandbox.clock import FairClock
from trainwright.sandbox.host import Sandbox, SandboxLimits

SPIN = """
import os, sys, time
from trainwright.sandbox.clock import FairClock
os.sched_setaffinity(0, {int(sys.argv[1])})
began, clock = time.monotonic(), FairClock()
end = time.process_time() + 0.4
with clock.ticking():
    while time.process_time() < end:
        pass
print(clock.read(), time.monotonic() - began)
"""


def test_time_in_which_the_job_chooses_to_sleep_counts():
    clock = FairClock(start=10)
    with clock.ticking():
        time.sleep(0.6)
    assert clock.read() > 10.2


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="only Linux reports waits for a processor")
def test_time_in_which_other_processes_have_the_processor_does_not_count():
    core = str(min(os.sched_getaffinity(0)))
    hog = [sys.executable, "-c", f"import os; os.sched_setaffinity(0, {{{core}}})\nwhile True: pass"]
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            process = stack.enter_context(subprocess.Popen(hog))
            stack.callback(process.kill)
        given, elapsed = map(float, subprocess.check_output([sys.executable, "-c", SPIN, core]).split())
    assert 0.3 < given < elapsed / 2


def test_a_sandbox_that_someone_pauses_during_a_call_does_not_time_out():
    code = "import time\ndef make_task(rng):\n    time.sleep(0.3)\n    return {'prompt': 'p', 'answer': 'a'}\n"
    with contextlib.closing(Sandbox({"environment.py": code}, limits=SandboxLimits(call_seconds=3))) as sandbox:
        sandbox.ask("load")
        threading.Timer(0.1, sandbox._process.send_signal, [signal.SIGSTOP]).start()
        assert sandbox.ask("make_task", seed=0, progress=0)
