"""The plugin kind for the forms in which an agent can write its environment, and the built-in plain-Python form."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import ClassVar

from trainwright import defaults
from trainwright.errors import TrainwrightError
from trainwright.jobs.problem import Problem
from trainwright.plugin import Plugin
from trainwright.registry import Registry
from trainwright.rollout.environment import Environment
from trainwright.rollout.tools import Tool
from trainwright.sandbox.launch import start_fork_server
from trainwright.sandbox.python_environment import Guest
from trainwright.tasks.family import Family
from trainwright.tasks.task import Task


class EnvironmentType(Plugin):
    """A form in which an agent can write its environment. A task file selects one with `environment = "NAME"`."""

    plugin_kind = "environment"
    code_file: ClassVar[str]
    """The file that a workspace must have. Validation reports the environment's faults against this file."""
    blank: ClassVar[str] = ""
    """The text of that file in a blank workspace."""
    libraries: tuple[str, ...] = ()
    """The task's `libraries`, which the agent's code may import."""

    @abstractmethod
    def instructions(self, tools: Sequence[Tool]) -> str:
        """Return the section of INSTRUCTIONS.md that explains how to write an environment with these tools."""

    def check_files(self, files: Mapping[str, str]) -> Iterable[Problem]:
        """Yield the problems that can be found in a workspace without running it."""
        return ()

    def from_plain_python(self, files: Mapping[str, str], family: Family) -> Mapping[str, str]:
        """Rewrite a family's starter or reference job in this form. By default, it is left as it is."""
        return files

    def with_only_reward(self, files: Mapping[str, str], source: str) -> Mapping[str, str]:
        """Return a control job's files, whose only reward is the function `control(task, rollout)` in `source`."""
        raise TrainwrightError(f"the rewards of a {self.name} environment cannot be replaced")

    def guest(self) -> Guest | None:
        """Return what Trainwright's sandbox needs for this form, or None if the form brings its own sandbox."""
        return None

    def prepare(self) -> None:
        """Do any slow set-up that runs none of the agent's code. It is called before a job's clock starts."""
        if (guest := self.guest()) and guest.libraries:
            start_fork_server(guest.libraries)

    def export(self, files: Mapping[str, str], folder: Path) -> None:
        """Add anything that is particular to this form to the folder of an exported job."""

    @abstractmethod
    def open(self, files: Mapping[str, str], *, unsafe_no_sandbox: bool, scratch: Path | None = None) -> Environment:
        """Load a job's files, keeping any temporary files under `scratch`. The caller closes the environment.

        The agent's code must run only in a sandbox, unless `unsafe_no_sandbox` is set. Raises EnvironmentFault if that
        code fails to load.
        """


def environment_type_of(task: Task, registry: Registry) -> EnvironmentType:
    """Create the task's environment type, with the task's libraries."""
    environment_type: EnvironmentType = registry.get("environment", task.environment)()
    environment_type.libraries = task.libraries
    return environment_type


class PlainPython(EnvironmentType):
    """A single environment.py that uses only the standard library and the task's libraries."""

    name = defaults.ENVIRONMENT
    code_file = "environment.py"
    blank = '''"""The training environment. INSTRUCTIONS.md says what belongs here."""


def make_task(rng):
    raise NotImplementedError("write make_task")


TOOLS = []
RUBRIC = []
'''

    def instructions(self, tools: Sequence[Tool]) -> str:
        template = (resources.files(__package__) / "plain_python.md").read_text("utf-8")
        return template.strip().format(
            sandbox=self.guest().describe(),
            stubs="\n\n".join(f"def {tool.signature} -> str: ..." for tool in tools),
            tool_names=", ".join(tool.name for tool in tools),
        )

    def check_files(self, files: Mapping[str, str]) -> Iterable[Problem]:
        message = f"{self.code_file} is the only code file: move this there, and empty it"
        for name, text in files.items():
            if name.lower().endswith(".py") and name != self.code_file and text.strip():
                yield Problem(code="extra_code", message=message, file=name)

    def with_only_reward(self, files: Mapping[str, str], source: str) -> Mapping[str, str]:
        return {**files, self.code_file: f"{files[self.code_file]}\n{source}\n\nRUBRIC = [control]\n"}

    def guest(self) -> Guest:
        return Guest(self.libraries)

    def open(self, files: Mapping[str, str], *, unsafe_no_sandbox: bool, scratch: Path | None = None) -> Environment:
        return self.guest().open(files, unsafe=unsafe_no_sandbox, parent=scratch)
