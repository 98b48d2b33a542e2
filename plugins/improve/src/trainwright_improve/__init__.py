"""From a task to a better small model that is ready to use. Each function does the work of one command."""

from trainwright import Register, hookimpl
from trainwright_improve import commands
from trainwright_improve.exported import export_model, predict
from trainwright_improve.improving import improve

__all__ = ["export_model", "improve", "predict"]


@hookimpl
def register_commands(register: Register) -> None:
    register(commands.improve)
    register(commands.predict)
    register(commands.export_model)
