"""Trains a better small model for a task, exports it and uses it. Each function does the work of one command."""

from trainwright import Register, hookimpl
from trainwright_improve.commands import COMMANDS
from trainwright_improve.export import export_model
from trainwright_improve.improvement import improve
from trainwright_improve.prediction import predict

__all__ = ["export_model", "improve", "predict"]


@hookimpl
def register_commands(register: Register) -> None:
    for command in COMMANDS:
        register(command)
