"""The examples in the docs work, and their references are complete."""

import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import trainwright as tw
from lab import install
from stand_ins import SUBMIT, Script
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


def anchors(page):
    """Return the anchor that GitHub gives each of a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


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
    (lab.folder / "job/environment.py").write_text(blocks("jobs.md", "python")[0] + SOLVE)
    (lab.folder / "job/job.toml").write_text(block_with("jobs.md", "toml", marker))
    (lab.folder / "task.toml").write_text("family = 'calc_chain'\nmethods = ['sft', 'grpo']")
    assert lab.json("validate", "job", "--set", "inner.type=torch")["ok"]


def test_the_manuals_task_file_loads(folder):
    (folder / "task.toml").write_text(blocks("tasks.md", "toml")[0])
    assert tw.Engine().task("task.toml").limits.max_steps == 8


def test_the_manuals_program_runs(lab):
    printed = subprocess.run([sys.executable, "-c", blocks("commands.md", "python")[0]], capture_output=True, text=True)
    assert float(printed.stdout.split()[0]) > 0.35


def test_the_manuals_table_prints(lab, capsys):
    lab.json("run", "--provider", "simulator")
    exec(blocks("viewer.md", "python")[0])
    assert re.search(r"0.0003 +0.5", capsys.readouterr().out)


def test_the_manuals_report_needs_no_training_run(lab):
    episode = lab.json("run", "--provider", "simulator")
    assert episode["id"] in Path(lab.json("report", "latest", "-o", "run.html")["path"]).read_text()


def test_the_manuals_grader_and_tool_make_a_valid_job(lab):
    Path("mine.py").write_text(blocks("datasets.md", "python")[0])
    Path("a.csv").write_text("prompt,answer,notes\n" + "".join(f"case {n},{n * n},{n * n}\n" for n in range(60)))
    options = "file = 'a.csv'\ncode = 'mine.py'\ngrader = 'close_enough'\ntools = ['notes']\nkeep = ['notes']"
    Path("task.toml").write_text(f"family = 'dataset'\n[options]\n{options}")
    assert lab.json("run", "--provider", "simulator")["status"] == "completed"


async def test_the_manuals_plugin_scores(lab):
    module = types.ModuleType("my_module")
    exec(blocks("plugins.md", "python")[0], vars(module))
    async with lab.engine(
        "provider.type=simulator", "reward.weights.brevity=1", registry=tw.Registry([module])
    ) as engine:
        assert (await engine.run_episode(engine.task(), Script(SUBMIT), 0)).reward == 1 - 1 / 40


def test_the_manuals_session_prints_what_the_manual_shows(lab, monkeypatch, capsys):
    monkeypatch.setenv("TRAINWRIGHT_PROVIDER__TYPE", "simulator")
    exec(block_with("plugins.md", "python", "open_episode"), {})
    assert capsys.readouterr().out == "Accepted.\ncompleted\n"


def test_the_manuals_command_runs(lab):
    (lab.site / "my_command.py").write_text(block_with("plugins.md", "python", "register_commands"))
    install(lab.site, "my-command", "my_command")
    assert 0 < lab.json("baseline", "--set", "provider.type=simulator")["best"] < 1


async def test_the_manuals_migration_adds_its_table(lab):
    async with lab.engine() as engine:
        exec(block_with("plugins.md", "python", "add_tables"), {"home": engine.home})
        assert engine.home.database.rows("SELECT * FROM my_cloud_disks") == []


def test_every_setting_is_in_the_config_reference():
    text = "".join((DOCS / page).read_text() for page in ("config.md", "datasets.md", "verifiers.md"))
    tables = [
        field.annotation for field in tw.Settings.model_fields.values() if hasattr(field.annotation, "model_fields")
    ]
    tables += [entry.plugin.Config for entry in tw.Registry().entries() if hasattr(entry.plugin, "Config")]
    # `terms` holds other tables, and a family fills in `found` itself.
    keys = {key for table in tables for key in table.model_fields} - {"terms", "found"}
    assert not {key for key in keys if not re.search(rf"[`.]{key}`", text)}


@pytest.mark.parametrize("page", ["architecture.md", "CONTRIBUTING.md"])
def test_every_source_file_that_a_page_names_exists(page):
    # A path starts at the repository's root, inside the core's package, or with the name of a plugin's package.
    bases = [ROOT, ROOT / "core/src/trainwright", *ROOT.glob("*/*/src")]
    paths = set(re.findall(r"`([\w/-]+\.py)`", (DOCS / page).read_text())) - {"environment.py"}  # Agents write that.
    assert paths
    assert not {path for path in paths if not any((base / path).is_file() for base in bases)}


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                assert anchor in anchors(linked), (page.name, anchor)
