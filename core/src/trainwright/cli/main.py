"""The entry point, which finds the command and turns errors into messages and exit codes."""

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn, TextIO

import click

from trainwright.cli.baselines import baselines
from trainwright.cli.config import config
from trainwright.cli.context import CliContext, Interrupted, SharedOptions
from trainwright.cli.costs import costs
from trainwright.cli.doctor import doctor
from trainwright.cli.experiment import experiment
from trainwright.cli.export import export
from trainwright.cli.init import init
from trainwright.cli.new import new
from trainwright.cli.options import shared_options
from trainwright.cli.plugin_group import GroupByPurpose
from trainwright.cli.plugins import plugins
from trainwright.cli.prune import prune
from trainwright.cli.retry import retry
from trainwright.cli.run import run
from trainwright.cli.runs import runs
from trainwright.cli.setup import setup
from trainwright.cli.show import show
from trainwright.cli.status import status
from trainwright.cli.submit import submit
from trainwright.cli.tasks import tasks
from trainwright.cli.terminal import print_note
from trainwright.cli.train import train
from trainwright.cli.validate import validate
from trainwright.cli.worker import worker
from trainwright.errors import ConfigError, TrainwrightError
from trainwright.log import redact

_COMMANDS = [
    run,
    train,
    retry,
    init,
    validate,
    experiment,
    submit,
    runs,
    show,
    status,
    costs,
    export,
    tasks,
    plugins,
    config,
    doctor,
    setup,
    baselines,
    worker,
    prune,
    new,
]


@click.group(
    cls=GroupByPurpose,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=_COMMANDS,
    epilog="To learn about a command and its options, run `trainwright COMMAND --help`.",
)
@click.version_option(package_name="trainwright-core")
@shared_options
def cli() -> None:
    """Train an AI to train AIs, or train a small model on your own data.

    To begin, run `trainwright run`. It trains a small model on this machine, and needs no API key.
    """


def execute(arguments: Sequence[str], output: TextIO | None = None) -> int:
    """Run a command line and return its exit code. The result goes to `output`, or by default to standard output."""
    # `--json` is noted before parsing, so that a usage error is reported as JSON too.
    context = CliContext(SharedOptions(as_json="--json" in arguments), output or sys.stdout)
    try:
        # Whatever a plugin or a library prints must not end up in the JSON value.
        with contextlib.redirect_stdout(sys.stderr if context.as_json else sys.stdout):
            exit_code = cli.main(list(arguments), prog_name="trainwright", obj=context, standalone_mode=False)
        return exit_code if isinstance(exit_code, int) else 0
    except click.ClickException as error:
        error.show()
        message, exit_code = error.format_message(), error.exit_code
    except Exception as error:
        message, exit_code = _message_and_exit_code(error)
        if context.options.debug:
            print_note(traceback.format_exc())
        print_note(f"error: {message}")
    if context.as_json:
        print(json.dumps({"error": redact(message)}), file=context.output)
    return int(exit_code)


def _message_and_exit_code(error: Exception) -> tuple[str, int]:
    if isinstance(error, click.Abort):
        return "interrupted", 130
    if isinstance(error, Interrupted):
        return str(error), error.exit_code
    if isinstance(error, ConfigError):
        return str(error), 2
    if isinstance(error, TrainwrightError | OSError):
        return str(error), 1
    return f"{type(error).__name__}: {error} (add --debug to see the traceback)", 1


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its code."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    if "--json" not in sys.argv:
        sys.exit(execute(sys.argv[1:]))
    # Native code and threads, such as Ray's, write straight to file descriptor 1, even after the command has ended.
    # So that descriptor is pointed at standard error, and the JSON value goes to a copy of the original.
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        sys.exit(execute(sys.argv[1:], output))
