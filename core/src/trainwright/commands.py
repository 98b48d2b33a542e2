"""The public helpers for writing a plugin's command, so that it takes the same options and prints the same way."""

from trainwright.cli.context import CommandContext
from trainwright.cli.estimate_report import estimate_report
from trainwright.cli.options import (
    agent_options,
    provider_option,
    seed_option,
    setting_option,
    shared_options,
    task_options,
)
from trainwright.cli.reports import experiment_rows
from trainwright.cli.terminal import format_duration, format_number, format_table, format_usd, print_note

__all__ = [
    "CommandContext",
    "agent_options",
    "estimate_report",
    "experiment_rows",
    "format_duration",
    "format_number",
    "format_table",
    "format_usd",
    "print_note",
    "provider_option",
    "seed_option",
    "setting_option",
    "shared_options",
    "task_options",
]
