"""The commands. Each module parses one command's arguments, calls the library and prints the result."""

from trainwright_improve.commands import export_model, improve, predict

COMMANDS = (improve.command, predict.command, export_model.command)
