"""The entry point: finds the command, and turns errors into messages and exit codes."""

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn, TextIO

import click

from trainwright.cli import authoring, episodes, exporting, looking, spending, training, watching
from trainwright.cli.context import CommandContext, Interrupted
from trainwright.cli.options import shared_options
from trainwright.cli.plugin_group import GroupWithPlugins
from trainwright.cli.terminal import print_note
from trainwright.errors import ConfigError, TrainwrightError
from trainwright.log import redact


@click.group(
    cls=GroupWithPlugins,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[
        *(episodes.run, training.train, episodes.init, episodes.validate, episodes.submit),
        *(training.baselines, training.worker, training.setup, looking.plugins, looking.tasks, looking.runs),
        *(looking.show, watching.status, spending.costs),
        *(looking.doctor, looking.config, exporting.export, authoring.new),
    ],
)
@click.version_option(package_name="trainwright-core")
@shared_options
def cli() -> None:
    """Train an AI to train AIs."""


def execute(arguments: Sequence[str], output: TextIO | None = None) -> int:
    """Run a command line, and return its exit code."""
    call = CommandContext(output or sys.stdout, as_json="--json" in arguments)
    try:
        # Whatever a plugin or a library prints must not break the one JSON value.
        with contextlib.redirect_stdout(sys.stderr if call.as_json else sys.stdout):
            code = cli.main(list(arguments), prog_name="trainwright", obj=call, standalone_mode=False)
        return code if isinstance(code, int) else 0
    except click.ClickException as error:
        error.show()
        message, code = error.format_message(), error.exit_code
    except Exception as error:
        message, code = _explain(error)
        if call.debug:
            print_note(traceback.format_exc())
        print_note(f"error: {message}")
    if call.as_json:
        print(json.dumps({"error": redact(message)}), file=call.output)
    return int(code)


def _explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, click.Abort):
        return "interrupted", 130
    if isinstance(error, Interrupted):
        return str(error), error.exit_code
    if isinstance(error, TrainwrightError | OSError):
        return str(error), 2 if isinstance(error, ConfigError) else 1
    return f"{type(error).__name__}: {error} (--debug shows where)", 1


def main() -> NoReturn:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    if "--json" not in sys.argv:
        sys.exit(execute(sys.argv[1:]))
    # Native code and threads, such as Ray's, write to the descriptor itself, also after the command has ended.
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        sys.exit(execute(sys.argv[1:], output))
