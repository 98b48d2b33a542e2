"""`trainwright doctor`."""

from dataclasses import asdict

import click

from trainwright.cli.context import CliContext
from trainwright.cli.options import shared_options
from trainwright.cli.terminal import format_table
from trainwright.doctor import run_checks


@click.command()
@shared_options
@click.pass_obj
def doctor(context: CliContext) -> int:
    """Check whether a run will work, without spending anything.

    With --config FILE, this also checks the models, services and machines that the file names.
    """
    thorough = context.options.config_file is not None
    checks = run_checks(context.settings, thorough=thorough, unsafe_no_sandbox=context.options.unsafe_no_sandbox)
    all_ok = all(check.ok for check in checks)
    text = format_table((check.name, "ok" if check.ok else "FAILED", check.detail) for check in checks)
    if not thorough:
        text += "\nTo check the models, services and machines too, run `trainwright doctor --config FILE`."
    context.emit({"ok": all_ok, "checks": [asdict(check) for check in checks]}, text)
    if thorough and all_ok:
        context.suggest("play one episode with these settings", "run")
    return 0 if all_ok else 1
