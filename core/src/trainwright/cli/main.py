"""The entry point: finds the command, and turns errors into messages and exit codes."""

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn, TextIO

import click

from trainwright.cli import authoring, episodes, exporting, looking, spending, training, tuning, watching, weighing
from trainwright.cli.invocation import Interrupted, Invocation, shared_options
from trainwright.cli.terminal import note
from trainwright.errors import ConfigError, TrainwrightError
from trainwright.log import redact
from trainwright.plugins.registry import FIRST_PARTY


class _WithPlugins(click.Group):
    """Plugins are loaded only when they are needed, so that `doctor` runs beside a broken one."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        added: list[str] = []
        with contextlib.suppress(TrainwrightError):
            added = [entry.name for entry in ctx.obj.registry.entries("command")]
        return list(dict.fromkeys([*self.commands, *added]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        if any(cmd_name in kinds.get("command", ()) for kinds in FIRST_PARTY.values()):
            command: click.Command = ctx.obj.registry.get("command", cmd_name)  # Or it says how to install it.
            return command
        return next((entry.plugin for entry in ctx.obj.registry.entries("command") if entry.name == cmd_name), None)


@click.group(
    cls=_WithPlugins,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[
        *(episodes.run, training.train, episodes.init, episodes.validate, episodes.submit),
        *(tuning.improve, tuning.predict),
        *(training.baselines, training.worker, training.setup, looking.plugins, looking.tasks, looking.runs),
        *(looking.show, watching.status, spending.costs, spending.pods, spending.benchmark),
        *(weighing.evaluate, weighing.compare, weighing.controls, weighing.noise, weighing.rescore),
        *(looking.doctor, looking.config, exporting.export, authoring.new),
    ],
)
@click.version_option(package_name="trainwright-core")
@shared_options
def cli() -> None:
    """Train an AI to train AIs."""


def execute(arguments: Sequence[str], output: TextIO | None = None) -> int:
    """Run a command line, and return its exit code."""
    call = Invocation(output or sys.stdout, as_json="--json" in arguments)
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
            note(traceback.format_exc())
        note(f"error: {message}")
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
