"""The manual's examples work, its links lead somewhere, and its generated reference is up to date."""

import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
import types
from pathlib import Path

import click
import pytest

import trainwright as tw
from lab import install
from stand_ins import SUBMIT, Script
from trainwright.cli.context import CliContext, SharedOptions
from trainwright.cli.main import cli, execute
from trainwright.effective_settings import effective_settings

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def blocks(page, language):
    """Return the text of each of a page's code blocks in this language."""
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def block_with(page, language, text):
    """Return the page's only code block that contains `text`."""
    (block,) = [block for block in blocks(page, language) if text in block]
    return block


@pytest.mark.parametrize("path", sorted((DOCS / "examples").rglob("*.toml")), ids=lambda path: path.name)
def test_every_example_file_loads(path):
    engine = tw.Engine(tw.Settings(task=str(path)) if ".task." in path.name else tw.load_settings(path))
    assert effective_settings(engine.settings, engine.registry)
    assert all(engine.task(spec) for spec in (engine.settings.task, *engine.settings.outer.tasks))


SOLVE = """
def solve(task):  # As the page says, an sft stage needs this if there are tools.
    return [("calc", {"expression": task["answer"]})], task["answer"]
"""


@pytest.mark.parametrize("marker", ["[rubric]", "[[stage]]"])
def test_the_manuals_jobs_are_valid(lab, marker):
    (lab.folder / "job").mkdir()
    (lab.folder / "job/environment.py").write_text(blocks("reference/jobs.md", "python")[0] + SOLVE)
    (lab.folder / "job/job.toml").write_text(block_with("reference/jobs.md", "toml", marker))
    (lab.folder / "task.toml").write_text("family = 'calc_chain'\nmethods = ['sft', 'grpo']")
    assert lab.json("validate", "job", "--set", "inner.type=torch")["ok"]


def test_the_manuals_task_file_loads(folder):
    (folder / "task.toml").write_text(block_with("reference/tasks.md", "toml", "[limits]"))
    assert tw.Engine().task("task.toml").limits.max_steps == 8


def test_the_manuals_program_runs(lab):
    program = block_with("reference/plugins.md", "python", "run_episode")
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert float(printed.stdout.split()[0]) > 0.35


def test_the_manuals_table_prints(lab, capsys):
    lab.json("run", "--provider", "simulator")
    exec(blocks("reference/file-formats.md", "python")[0])
    assert re.search(r"0.0003 +0.5", capsys.readouterr().out)


def test_the_manuals_report_needs_no_training_run(lab):
    episode = lab.json("run", "--provider", "simulator")
    assert episode["id"] in Path(lab.json("report", "latest", "-o", "run.html")["path"]).read_text()


def test_the_manuals_grader_and_tool_make_a_valid_job(lab):
    Path("mine.py").write_text(blocks("reference/datasets.md", "python")[0])
    Path("a.csv").write_text("prompt,answer,notes\n" + "".join(f"case {n},{n * n},{n * n}\n" for n in range(60)))
    options = "file = 'a.csv'\ncode = 'mine.py'\ngrader = 'close_enough'\ntools = ['notes']\nkeep = ['notes']"
    Path("task.toml").write_text(f"family = 'dataset'\n[options]\n{options}")
    assert lab.json("run", "--provider", "simulator")["status"] == "completed"


async def test_the_manuals_plugin_scores(lab):
    module = types.ModuleType("my_module")
    exec(blocks("reference/plugins.md", "python")[0], vars(module))
    async with lab.engine(
        "provider.type=simulator", "reward.weights.brevity=1", registry=tw.Registry([module])
    ) as engine:
        assert (await engine.run_episode(engine.task(), Script(SUBMIT), 0)).reward == 1 - 1 / 40


def test_the_manuals_session_prints_what_the_manual_shows(lab, monkeypatch, capsys):
    monkeypatch.setenv("TRAINWRIGHT_PROVIDER__TYPE", "simulator")
    exec(block_with("reference/plugins.md", "python", "open_episode"), {})
    assert capsys.readouterr().out == "Accepted.\ncompleted\n"


def test_the_manuals_command_runs(lab):
    (lab.site / "my_command.py").write_text(block_with("reference/plugins.md", "python", "register_commands"))
    install(lab.site, "my-command", "my_command")
    assert 0 < lab.json("baseline", "--set", "provider.type=simulator")["best"] < 1


async def test_the_manuals_migration_adds_its_table(lab):
    async with lab.engine() as engine:
        exec(block_with("reference/plugins.md", "python", "add_tables"), {"home": engine.home})
        assert engine.home.database.rows("SELECT * FROM my_cloud_disks") == []


@pytest.mark.parametrize("page", ["architecture.md", "CONTRIBUTING.md"])
def test_every_source_file_that_a_page_names_exists(page):
    # A path starts at the repository's root, inside the core's package, or with the name of a plugin's package.
    bases = [ROOT, ROOT / "core/src/trainwright", *ROOT.glob("*/*/src")]
    paths = set(re.findall(r"`([\w/-]+\.py)`", (DOCS / page).read_text())) - {"environment.py"}  # Agents write that.
    assert paths
    assert not {path for path in paths if not any((base / path).is_file() for base in bases)}


def markdown_files():
    members = [path.parent for path in (ROOT / "core/pyproject.toml", *ROOT.glob("*/*/pyproject.toml"))]
    return [ROOT / "README.md", *DOCS.rglob("*.md"), *(page for member in members for page in member.rglob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def leads_somewhere(path, anchor):
    """Return whether a file exists, and has a heading to which GitHub gives this anchor, if there is an anchor."""
    if not anchor or not path.exists():
        return path.exists()
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / target).resolve() if target else page, anchor) for target, anchor in found]


def test_every_link_leads_somewhere():
    assert not [(page, link) for page in markdown_files() for link in links(page) if not leads_somewhere(*link)]


def test_the_index_links_to_every_page():
    assert set(DOCS.rglob("*.md")) - {path for path, _ in links(DOCS / "README.md")} == {DOCS / "README.md"}


def test_every_path_into_the_docs_exists():
    sources = [path for folder in (*ROOT.glob("*/*/src"), ROOT / "core/src", DOCS) for path in folder.rglob("*")]
    texts = [path for path in sources if path.suffix in (".py", ".txt", ".toml", ".js")]
    named = {
        (ROOT / target, anchor)
        for path in (*texts, *markdown_files(), *ROOT.glob("tests/benchmarks/*.py"))
        for target, anchor in re.findall(r"(?<![\w/])(docs/[\w/.-]*\w)#?([\w-]*)", path.read_text())
    }
    assert named and not [link for link in named if not leads_somewhere(*link)]


@pytest.fixture(scope="module")
def generator():
    return types.SimpleNamespace(**runpy.run_path(str(DOCS / "generate.py")))


def test_the_generated_reference_is_up_to_date(generator):
    stale = [page.name for page in generator.PAGES if generator.regenerated(page.read_text()) != page.read_text()]
    assert generator.PAGES and not stale, "run `.venv/bin/python docs/generate.py`"


def test_every_table_of_settings_is_in_the_reference(generator):
    parts = [arguments for page in generator.PAGES for _, arguments in generator.GENERATED.findall(page.read_text())]
    documented = {pkgutil.resolve_name(arguments.split()[0]) for arguments in parts if arguments}
    tables = [type(value) for _, value in tw.Settings() if isinstance(value, tw.Table)]
    tables += [entry.plugin.Config for entry in tw.Registry().entries() if hasattr(entry.plugin, "Config")]
    for table in tables:
        bases = documented.intersection(table.__mro__)
        assert table.model_fields.keys() == {key for base in bases for key in base.model_fields}, table


def test_every_command_line_in_the_manual_parses():
    code = [block for page in markdown_files() for block in page.read_text().split("```")[1::2]]
    lines = {line for block in code for line in re.findall(r"^ *(?:\$ )?trainwright (.*)", block, re.MULTILINE)}
    root = click.Context(cli, obj=CliContext(SharedOptions(), sys.stdout))
    assert len(lines) > 40
    for line in lines:
        context, words = root, shlex.split(line, comments=True)
        while words and isinstance(context.command, click.Group):
            command = context.command.get_command(context, words.pop(0))
            assert command, line
            context = click.Context(command, parent=context)
        context.command.make_context(line, words, parent=context.parent)


@pytest.mark.slow
@pytest.mark.parametrize("guide", ["write-a-job", "experiments", "evidence", "coding-agents", "verifiers", "viewer"])
def test_a_guide_can_be_followed_on_the_mock_provider(guide, folder, monkeypatch, capsys):
    """Write the guide's files and run its commands. Each line of the output that it shows must begin as it does now."""
    monkeypatch.setenv("TRAINWRIGHT_PROVIDER", "{type = 'mock', speed = 1e6}")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    (folder / "docs").symlink_to(DOCS)
    if guide == "viewer":  # This guide starts from the README's episode.
        assert execute(["run"]) == 0
    text = (DOCS / f"guides/{guide}.md").read_text()
    commands = []
    for name, language, block in re.findall(
        r"(?:^`([\w/.-]+)`\n\n)?^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE
    ):
        if name:
            Path(name).write_text(block)
        for command, shown in re.findall(r"^\$ trainwright (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
            if language != "console" or command == "view":  # `view` serves until it is interrupted.
                continue
            capsys.readouterr()
            assert execute(shlex.split(command)) == 0, command
            assert first_words(shown) <= first_words("".join(capsys.readouterr())), command
            commands.append(command)
    assert commands


def first_words(output):
    return set(re.findall(r"^ *([A-Za-z_]+) ", output, re.MULTILINE))
