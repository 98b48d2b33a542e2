"""`trainwright validate`."""

from pathlib import Path

import click

from trainwright.cli.context import CliContext
from trainwright.cli.options import folder_argument, shared_options, task_options


@click.command()
@folder_argument
@task_options
@shared_options
@click.pass_obj
def validate(context: CliContext, folder: Path) -> int:
    """Check a workspace, and list its problems.

    Nothing is trained. The exit code is 1 if there is a problem.
    """
    verdict = context.run(lambda engine: engine.validate(engine.task(), folder), context.settings_for_workspace(folder))
    problems = [problem.model_dump() for problem in verdict.problems]
    text = "\n".join(f"{problem} [{problem.code}]" for problem in verdict.problems)
    context.emit({"ok": verdict.ok, "problems": problems}, text or "The workspace is valid.")
    if verdict.ok:
        context.suggest("train the job and see its dev score", "experiment", str(folder))
    return 0 if verdict.ok else 1
