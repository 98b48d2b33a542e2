"""Installs as a user does, into a new environment outside the checkout."""

import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from installing import MEMBERS, ROOT, Venv, run

TASK = "family = 'calc_chain'\neval_items = 8\n[limits]\nmax_steps = 1\nmax_batch_size = 8\n"
SCAFFOLDS = {"family": "my_boxes", "provider": "my_cloud", "reward": "my_term", "outer_trainer": "my_bandit"}


@pytest.fixture
def venv(tmp_path):
    yield Venv(tmp_path / "new")
    shutil.rmtree(tmp_path / "new")


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Each package's wheel, built from its sdist."""
    built = {}
    for member in (ROOT, *MEMBERS):
        run(
            sys.executable,
            "-m",
            "build",
            "--installer",
            "uv",
            "--outdir",
            out := tmp_path_factory.mktemp("dist"),
            member,
        )
        (built[member.relative_to(ROOT).as_posix()],) = out.glob("*.whl")
    return built


@pytest.fixture
def source(tmp_path):
    """A repository with what a commit of the working tree would hold."""
    copy = tmp_path / "source"
    for name in run("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ("git", "-C", copy, "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(*git, *step)
    return copy


def run_an_episode(venv):
    Path("short.toml").write_text(TASK)
    episode = venv.trainwright("run", "--task", "short.toml")
    assert (episode["status"], episode["simulated"]) == ("completed", False)
    assert Path(episode["path"], "adapter/adapter_model.safetensors").is_file()


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_core_loads_with_each_plugin_alone_and_the_wheels_and_git_each_run_an_episode(wheels, source, venv):
    venv.install(wheels["core"])
    assert venv.distributions() == set()
    # Plugins with libraries of their own come last, so that none can lean on another's.
    heavy = [
        "providers/runpod",
        "providers/ray",
        "plugins/viewer",
        "plugins/agents",
        "plugins/prime-rl",
        "task_families/reasoning_gym",
        "plugins/torch",
        "plugins/tinker",
    ]
    for member in [*sorted(wheels.keys() - {".", "core", *heavy}), *heavy]:
        name = tomllib.loads((ROOT / member / "pyproject.toml").read_text())["project"]["name"]
        venv.install(wheels[member])
        assert venv.distributions() == {name}
        venv.uninstall(name)
    venv.install(*wheels.values())
    run_an_episode(venv)

    # Only the libraries stay, since pip takes minutes to install torch.
    venv.uninstall(*(wheel.name.partition("-")[0] for wheel in wheels.values()))
    assert not (venv.bin / "trainwright").exists()
    shutil.rmtree("runs")
    run(venv.bin / "pip", "install", "--no-compile", f"git+{source.as_uri()}")
    run_an_episode(venv)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_scaffolded_plugins_install_pass_their_tests_work_by_config_and_uninstall(lab, wheels, venv):
    venv.install(wheels["core"], "pytest")
    folders = [Path(venv.trainwright("new", kind, name)["path"]) for kind, name in SCAFFOLDS.items()]
    names = {folder.name for folder in folders}
    venv.install(*folders)
    assert venv.distributions() == names
    Path("pyproject.toml").write_text("[tool.pytest.ini_options]\nminversion = '8'")
    Path("conftest.py").write_text("import what_only_the_project_around_them_needs")
    for folder in folders:
        assert re.search(r"\d+ passed in", run(venv.bin / "pytest", folder))

    venv.install(wheels["task_families/calc_chain"], wheels["plugins/agents"])
    config = lab.folder / "trainwright.toml"
    tables = "[provider]\ntype = 'my_cloud'\n[outer]\ntype = 'my_bandit'\nsteps = 2\n[reward.weights]\nmy_term = 1\n"
    config.write_text(config.read_text() + tables)
    stand_ins = {"PYTHONPATH": os.environ["PYTHONPATH"]}
    trained = venv.trainwright("train", **stand_ins)
    assert [step["mean_reward"] for step in trained["steps"]] == [1 - 3 / 40] * 2
    assert lab.arrivals("train") and (lab.home / "providers/my_cloud").is_dir()
    episode = venv.trainwright("run", "--task", "my_boxes", "--provider", "simulator", **stand_ins)
    assert (episode["status"], episode["task"]) == ("completed", "my_boxes:tiny")

    venv.uninstall(*names)
    assert not venv.distributions() & names
    assert "unknown task family" in venv.trainwright("run", "--task", "my_boxes", code=2, **stand_ins)["error"]


def test_a_scaffolded_family_is_under_60_lines(lab):
    folder = Path(lab.json("new", "family", "my-boxes")["path"])
    assert 20 < sum(len(path.read_text().splitlines()) for path in folder.rglob("*.py")) < 60


def test_every_member_has_the_roots_version_and_is_installed_for_development():
    projects = [tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in (ROOT, *MEMBERS)]
    assert len({(project["version"], project["requires-python"]) for project in projects}) == 1
    listed = (ROOT / "requirements-dev.txt").read_text().splitlines()
    assert all(f"-e ./{member.relative_to(ROOT)}" in listed for member in MEMBERS)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_tutorial_builds_a_working_family(folder, wheels, venv):
    text = (ROOT / "docs/tutorial.md").read_text()
    files = re.findall(r"^`([\w/.]+)`\n\n```\w+\n(.*?)```", text, re.DOTALL | re.MULTILINE)
    assert len(files) == 4
    for name, content in files:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    # Torch is only named here, never imported, so its gigabyte is spared.
    venv.install(wheels["core"], wheels["rewards/standard"])
    venv.install("--no-deps", wheels["plugins/torch"])
    (commands,) = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    printed = run("bash", "-ec", commands, PATH=f"{venv.bin}{os.pathsep}{os.environ['PATH']}")
    assert re.search(r"\d+ passed in", printed)
    assert printed.endswith("The workspace is valid.\n")
