"""A task file can list installed packages that a job's code may import."""

import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest

import trainwright as tw
from lab import alive, wait_until
from trainwright.sandbox import launch

WITH_NUMPY = tw.Guest(("numpy",))


async def evaluate(expression, guest=WITH_NUMPY, imports="numpy"):
    source = f"import {imports}\ndef make_task(rng): return {{'prompt': 'p', 'answer': str({expression})}}"
    with contextlib.closing(guest.open({"environment.py": source})) as environment:
        return (await environment.make_task(0, 0))["answer"]


def install(site, name, source, requires=""):
    (site / f"{name}.py").write_text(source)
    info = site / f"{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n{requires}")
    (info / "RECORD").write_text(f"{name}.py,,\n")


async def test_a_listed_library_works_with_its_native_code_and_its_submodules():
    assert await evaluate("numpy.linalg.inv(numpy.eye(2) * 2).sum() + numpy.fft.fft([1, 1]).real[0]") == "3.0"


async def test_a_library_brings_what_it_requires_and_nothing_else(lab):
    install(lab.site, "inner", "VALUE = 7")
    install(lab.site, "optional", "")
    requires = "Requires-Dist: inner>=1\nRequires-Dist: optional; extra == 'more'\nRequires-Dist: not-installed\n"
    install(lab.site, "outer", "def value():\n    import inner\n    return inner.VALUE", requires)
    assert await evaluate("outer.value()", tw.Guest(("outer",)), "outer") == "7"
    with pytest.raises(tw.EnvironmentFault, match="ModuleNotFoundError"):
        await evaluate("1", tw.Guest(("outer",)), "optional")


async def test_a_thread_or_a_file_that_a_library_opened_does_not_reach_the_guest(lab):
    (lab.folder / "secret").write_text("hidden")
    source = f"import threading, time\nFILE = open({str(lab.folder / 'secret')!r})\n"
    install(lab.site, "busy", source + "threading.Thread(target=time.sleep, args=(99,), daemon=True).start()")
    assert await evaluate("threading.active_count()", tw.Guest(("busy",)), "threading") == "1"
    with pytest.raises(tw.EnvironmentFault, match="OSError"):
        await evaluate("os.pread(busy.FILE.fileno(), 6, 0)", tw.Guest(("busy",)), "os, busy")


async def test_a_library_does_not_see_the_users_home_folder_while_it_is_imported(lab):
    install(lab.site, "curious", "import os\nHOME = os.path.expanduser('~')")
    assert not Path(await evaluate("curious.HOME", tw.Guest(("curious",)), "curious")).samefile(Path.home())


async def test_one_guest_cannot_change_a_library_for_the_next():
    assert await evaluate("setattr(numpy, 'pi', 3) or numpy.pi") == "3"
    assert await evaluate("round(numpy.pi, 2)") == "3.14"


async def test_a_fork_server_that_was_killed_is_replaced():
    server = psutil.Process(launch.start_fork_server(WITH_NUMPY.libraries)._process.pid)
    os.kill(server.pid, signal.SIGKILL)
    wait_until(lambda: not alive(server))
    assert await evaluate("numpy.int8(2)") == "2"


@pytest.mark.parametrize(
    "family, library, message",
    [
        ("calc_chain", "nmupy", "the library nmupy is not installed"),
        ("calc_chain", "trainwright_calc_chain", "trainwright-calc-chain, which must stay hidden"),
        ("calc_chain", "trainwright-core", "trainwright-core, which must stay hidden"),
        ("reasoning_gym/chain_sum", "reasoning_gym", "reasoning.gym"),
    ],
)
def test_a_missing_library_or_one_that_makes_the_items_is_refused_when_the_task_is_loaded(family, library, message):
    Path("task.toml").write_text(f'family = "{family}"\nlibraries = ["{library}"]')
    with pytest.raises(tw.ConfigError, match=rf"task\.toml: libraries: .*{message}"):
        tw.Engine().task("task.toml")


def test_a_library_can_be_named_as_it_is_imported():
    assert "yaml" in tw.installed_libraries(["yaml"]).modules & tw.installed_libraries(["PyYAML"]).modules


async def test_a_job_that_imports_a_library_is_trained_only_if_the_task_lists_it(lab):
    async def play():
        async with lab.engine("episode.workspace=starter") as engine, engine.open_episode(engine.task()) as session:
            await session.call("edit_file", {"path": "environment.py", "old": "import ast", "new": "import ast, numpy"})
            return await session.call("submit_job"), session

    assert "No module named 'numpy'" in (await play())[0]
    lab.allow(libraries=["numpy"])
    _, session = await play()
    assert "only the standard library and numpy," in session.instructions
    assert session.record.status == "completed", session.record.error


async def test_a_data_sets_grader_can_use_a_library(lab):
    Path("rows.csv").write_text("prompt,answer\n" + "".join(f"Double {n}.,{2 * n}\n" for n in range(200)))
    grader = "import numpy\ndef close(task, rollout):\n    return float(numpy.all(rollout.answer == task['answer']))"
    Path("code.py").write_text(grader)
    options = '[options]\nfile = "rows.csv"\ncode = "code.py"\ngrader = "close"'
    Path("task.toml").write_text(f'family = "dataset"\nmodels = [{{ name = "weak", dialect = "compact" }}]\n{options}')
    with pytest.raises(tw.ConfigError, match=r'libraries = \["numpy"\]'):
        lab.engine().task()
    lab.allow(libraries=["numpy"])
    async with lab.engine() as engine:
        task = engine.task()
        assert (await engine.validate_files(task, engine.family(task).starter(task))).problems == ()
