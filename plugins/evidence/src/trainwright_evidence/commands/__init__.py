"""The commands. Each module parses one command's arguments, calls the library and prints the result."""

from trainwright_evidence.commands import choices, compare, controls, evaluate, headroom, noise, rescore

COMMANDS = (
    evaluate.command,
    compare.command,
    headroom.command,
    controls.command,
    noise.command,
    rescore.command,
    choices.command,
)
