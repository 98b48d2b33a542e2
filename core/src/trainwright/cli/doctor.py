"""`trainwright doctor`."""

from dataclasses import asdict

import click

from trainwright.cli.context import CommandContext
from trainwright.cli.options import shared_options
from trainwright.cli.terminal import format_table
from trainwright.doctor import run_checks


@click.command()
@shared_options
@click.pass_obj
def doctor(context: CommandContext) -> int:
    """Check the plugins, settings, keys, sandbox and home."""
    checks = run_checks(context.settings)
    all_ok = all(check.ok for check in checks)
    rows = [(check.name, "ok" if check.ok else "FAILED", check.detail) for check in checks]
    context.emit({"ok": all_ok, "checks": [asdict(check) for check in checks]}, format_table(rows))
    return 0 if all_ok else 1
