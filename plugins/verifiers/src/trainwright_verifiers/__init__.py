"""Connects Trainwright and verifiers in both directions.

With the environment type `verifiers`, the agent writes a native verifiers environment. With the family `verifiers`, an
existing taskset becomes a task. Importing verifiers takes seconds, so neither does so until it is used.
"""

from trainwright import Register, hookimpl
from trainwright_verifiers.environment_type import VerifiersEnvironment
from trainwright_verifiers.family import VerifiersFamily

__all__ = ["VerifiersEnvironment", "VerifiersFamily"]


@hookimpl
def register_environments(register: Register) -> None:
    register(VerifiersEnvironment)


@hookimpl
def register_task_families(register: Register) -> None:
    register(VerifiersFamily)
