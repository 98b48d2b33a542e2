"""Registers the two plugins that are part of the core, because an exported job carries their code."""

from trainwright.hookspecs import Register, hookimpl
from trainwright.jobs.environments import PlainPython
from trainwright.rollout.call_formats import QwenJson


@hookimpl
def register_environments(register: Register) -> None:
    register(PlainPython)


@hookimpl
def register_call_formats(register: Register) -> None:
    register(QwenJson)
