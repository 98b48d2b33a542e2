"""Installs the packages as a user does, into a new environment outside the checkout."""

import ast
import functools
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from chat_server import failure, reply
from installing import MEMBERS, ROOT, Venv, run

SHORT_TASK = "family = 'calc_chain'\neval_items = 8\n[limits]\nmax_steps = 1\nmax_batch_size = 8\n"
SCAFFOLDS = {"family": "my_boxes", "provider": "my_cloud", "reward": "my_term", "outer_trainer": "my_bandit"}
PROJECTS = {
    folder.relative_to(ROOT).as_posix(): tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    for folder in (ROOT, *MEMBERS)
}
"""The `[project]` table of each distribution, by its folder. The root's folder is "."."""
PLUGINS = sorted(PROJECTS.keys() - {".", "core"})
PLUGINS_WITH_LIBRARIES = [
    "providers/runpod",
    "providers/ray",
    "plugins/viewer",
    "plugins/agents",
    "plugins/evidence",
    "plugins/models",
    "plugins/improve",
    "plugins/prime-rl",
    "task_families/reasoning_gym",
    "plugins/torch",
    "plugins/tinker",
    "plugins/mcp",
    "plugins/verifiers",
]
"""These bring large libraries. They are installed last, so that no other plugin works only thanks to those."""
PLUGINS_WITH_ONLY_HOOKS = {"trainwright-wandb"}
"""These register nothing that `trainwright plugins` lists."""


def required_plugins(member):
    """Return the folders of the other plugins that a member declares as its dependencies."""
    required = {Requirement(text).name for text in PROJECTS[member]["dependencies"]}
    return [plugin for plugin in PLUGINS if PROJECTS[plugin]["name"] in required]


def with_dependencies(member):
    """Return a member and every plugin that it needs, directly or through others."""
    return {member}.union(*map(with_dependencies, required_plugins(member)))


def imported_packages(member):
    """Return the top-level name of everything that a member's source imports."""
    modules = set()
    for path in (ROOT / member / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules}


@pytest.fixture
def venv(tmp_path):
    yield Venv(tmp_path / "new")
    shutil.rmtree(tmp_path / "new")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Return a function that builds the wheel of the distribution in a folder, by way of its sdist."""

    @functools.cache
    def build(member):
        output = tmp_path_factory.mktemp("dist")
        run(sys.executable, "-m", "build", "--installer", "uv", "--outdir", output, ROOT / member)
        (built,) = output.glob("*.whl")
        return built

    return build


@pytest.fixture
def repository(tmp_path):
    """Make a git repository with the files that a commit of the working tree would hold."""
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
    Path("short.toml").write_text(SHORT_TASK)
    episode = venv.trainwright("run", "--task", "short.toml")
    assert (episode["status"], episode["simulated"]) == ("completed", False)
    assert Path(episode["path"], "adapter/adapter_model.safetensors").is_file()


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_core_loads_with_each_plugin_alone_and_the_wheels_and_git_each_run_an_episode(wheel, repository, venv):
    venv.install(wheel("core"))
    assert venv.distributions() == set()
    built_in = [(plugin["kind"], plugin["name"]) for plugin in venv.trainwright("plugins")]
    assert built_in == [("environment", "python"), ("call_format", "qwen_json")]
    light_plugins = [plugin for plugin in PLUGINS if plugin not in PLUGINS_WITH_LIBRARIES]
    for plugin in [*light_plugins, *PLUGINS_WITH_LIBRARIES]:
        members = with_dependencies(plugin)
        names = {PROJECTS[member]["name"] for member in members}
        venv.install(*map(wheel, members))
        assert venv.distributions() == names - PLUGINS_WITH_ONLY_HOOKS
        assert set(venv.evaluate("list(trainwright.Registry().distributions)")) == {"trainwright-core", *names}
        venv.uninstall(*names)
    venv.install(*map(wheel, PROJECTS))
    run_an_episode(venv)

    # The libraries stay installed, because pip would take minutes to install torch again.
    venv.uninstall(*(project["name"] for project in PROJECTS.values()))
    assert not (venv.bin / "trainwright").exists()
    shutil.rmtree("runs")
    run(venv.bin / "pip", "install", "--no-compile", f"git+{repository.as_uri()}")
    run_an_episode(venv)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_simulated_episode_needs_no_torch_and_other_commands_say_what_to_install(wheel, venv, server):
    plugins = ["task_families/calc_chain", "rewards/standard", "plugins/agents", "providers/mock", "providers/fleet"]
    venv.install(wheel("core"), *map(wheel, plugins))
    assert venv.distributions() == {PROJECTS[plugin]["name"] for plugin in plugins}
    assert venv.evaluate("importlib.util.find_spec('torch') is None")

    episode = venv.trainwright("run", "--provider", "mock")
    assert (episode["status"], episode["simulated"]) == ("completed", True)
    assert episode["reward"] is not None
    # The other tests use the older release of openai that verifiers needs.
    assert venv.evaluate("__import__('openai').__version__") >= "3"
    server.replies += [failure(503, "busy"), reply(("submit_job", "{}"))]
    agent = ("--model", "m", "--base-url", server.url, "--set", "episode.workspace=starter")
    assert venv.trainwright("run", "--provider", "mock", *agent, "--set", "agent.retry_seconds=0")["attempts"] == 1
    assert venv.trainwright("doctor", "--set", "provider.type=mock")["ok"]
    settings = {row["key"]: row["value"] for row in venv.trainwright("config", "show")}
    assert (settings["provider.type"], settings["inner.type"]) == ("local", "torch")
    settings = {row["key"]: row["value"] for row in venv.trainwright("config", "show", "--set", "provider.type=mock")}
    assert settings["provider.max_pods"] == 16

    assert "pip install ./plugins/evidence" in venv.trainwright("evaluate", "reference", code=2)["error"]
    # The default settings need the torch plugin and the local provider, and neither is installed.
    assert "pip install ./plugins/torch" in venv.trainwright("run", code=2)["error"]
    details = {check["name"]: check["detail"] for check in venv.trainwright("doctor", code=1)["checks"]}
    assert "pip install ./providers/local" in details["provider"]
    venv.install(wheel("providers/local"))
    assert "pip install ./plugins/torch" in venv.trainwright("run", code=2)["error"]
    failed_checks = [check for check in venv.trainwright("doctor", code=1)["checks"] if not check["ok"]]
    assert failed_checks and all("pip install ./plugins/torch" in check["detail"] for check in failed_checks)


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_declares_every_other_plugin_that_it_imports(plugin):
    imported = imported_packages(plugin)
    needed = {other for other in PLUGINS if any((ROOT / other / "src" / name).is_dir() for name in imported)}
    assert needed - {plugin} <= set(required_plugins(plugin))


def test_plugins_depend_on_each_other_only_where_that_is_intended():
    dependencies = {plugin: required_plugins(plugin) for plugin in PLUGINS if required_plugins(plugin)}
    assert dependencies == {
        "plugins/improve": ["plugins/models"],
        "plugins/models": ["plugins/call-formats"],
        "plugins/prime-rl": ["plugins/models"],
        "plugins/tinker": ["plugins/call-formats"],
        "plugins/torch": ["plugins/agents", "plugins/models"],  # The local outer trainer imitates the search agent.
        "providers/mock": ["providers/fleet"],
        "providers/ray": ["providers/fleet"],
        "providers/runpod": ["providers/fleet"],
        "providers/ssh": ["providers/fleet"],
    }
    assert required_plugins("core") == []


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_scaffolded_plugins_install_pass_their_tests_work_by_config_and_uninstall(lab, wheel, venv):
    venv.install(wheel("core"), "pytest")
    folders = [Path(venv.trainwright("new", kind, name)["path"]) for kind, name in SCAFFOLDS.items()]
    names = {folder.name for folder in folders}
    venv.install(*folders)
    assert venv.distributions() == names
    # A new plugin's tests must not pick up the settings or the conftest.py of a project around its folder.
    Path("pyproject.toml").write_text("[tool.pytest.ini_options]\nminversion = '8'")
    Path("conftest.py").write_text("import what_only_the_project_around_them_needs")
    for folder in folders:
        assert re.search(r"\d+ passed in", run(venv.bin / "pytest", folder))

    venv.install(wheel("task_families/calc_chain"), wheel("plugins/agents"))
    config = lab.folder / "trainwright.toml"
    tables = "[provider]\ntype = 'my_cloud'\n[outer]\ntype = 'my_bandit'\nsteps = 2\n[reward.weights]\nmy_term = 1\n"
    config.write_text(config.read_text() + tables)
    stand_ins = {"PYTHONPATH": os.environ["PYTHONPATH"]}
    trained = venv.trainwright("train", **stand_ins)
    assert [step["mean_reward"] for step in trained["steps"]] == [1 - 3 / 40] * 2  # The agent takes 3 of 40 turns.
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
    assert len({(project["version"], project["requires-python"]) for project in PROJECTS.values()}) == 1
    listed = (ROOT / "requirements-dev.txt").read_text().splitlines()
    assert all(f"-e ./{member.relative_to(ROOT)}" in listed for member in MEMBERS)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_tutorial_builds_a_working_family(folder, wheel, venv):
    text = (ROOT / "docs/guides/write-a-plugin.md").read_text()
    files = re.findall(r"^`([\w/.]+)`\n\n```\w+\n(.*?)```", text, re.DOTALL | re.MULTILINE)
    assert len(files) == 4
    for name, content in files:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    # Validation needs the torch plugin but never imports torch itself, which saves a download of a gigabyte.
    venv.install(wheel("core"), wheel("rewards/standard"))
    venv.install("--no-deps", wheel("plugins/torch"))
    commands = "\n".join(re.findall(r"^\$ (.*)", text.partition("## 5. Try it")[2], re.MULTILINE))
    printed = run("bash", "-ec", commands, PATH=f"{venv.bin}{os.pathsep}{os.environ['PATH']}")
    assert re.search(r"\d+ passed in", printed)
    assert printed.endswith("The workspace is valid.\n")
