"""The manual's examples work, and its references are complete."""

import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import trainwright as tw
from stand_ins import SUBMIT, Script
from trainwright.effective_settings import effective_settings

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("path", sorted((DOCS / "examples").rglob("*.toml")), ids=lambda path: path.name)
def test_every_example_file_loads(path):
    engine = tw.Engine(tw.Settings(task=str(path)) if ".task." in path.name else tw.load_settings(path))
    assert effective_settings(engine.settings, engine.registry)
    assert all(engine.task(spec) for spec in (engine.settings.task, *engine.settings.outer.tasks))


def test_the_manuals_job_is_valid(lab):
    (lab.folder / "job").mkdir()
    (lab.folder / "job/environment.py").write_text(blocks("jobs.md", "python")[0])
    (lab.folder / "job/job.toml").write_text(blocks("jobs.md", "toml")[0])
    assert lab.json("validate", "job", "--task", "calc_chain", "--set", "inner.type=torch")["ok"]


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
    Path("mine.py").write_text(blocks("own-data.md", "python")[0])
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


def test_every_setting_is_in_the_config_reference():
    text = (DOCS / "config.md").read_text() + (DOCS / "own-data.md").read_text()
    tables = [
        field.annotation for field in tw.Settings.model_fields.values() if hasattr(field.annotation, "model_fields")
    ]
    tables += [entry.plugin.Config for entry in tw.Registry().entries() if entry.kind != "command"]
    keys = {key for table in tables for key in table.model_fields} - {"terms", "found"}  # Nobody sets the second.
    assert not {key for key in keys if not re.search(rf"[`.]{key}`", text)}


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                    page.name,
                    anchor,
                )
