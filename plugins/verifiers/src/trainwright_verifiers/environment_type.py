"""The environment type `verifiers`, with which the agent writes a native verifiers environment."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from trainwright import Environment, EnvironmentType, Family, Guest, Tool, write_atomically
from trainwright_verifiers.conversion import native_source, parameters_of
from trainwright_verifiers.templates import read_package_file, render

_EXPORTED_FOLDER = "taskset"
_SCORING_SECONDS = 20.0
"""verifiers' checker of maths gives up by itself, but only after up to three steps of 5 seconds."""


class VerifiersEnvironment(EnvironmentType):
    """An environment.py that exports a verifiers taskset. It runs in the same sandbox as the plain-Python form."""

    name = "verifiers"
    code_file = "environment.py"
    blank = render("blank.py")

    def instructions(self, tools: Sequence[Tool]) -> str:
        stubs = "".join(f"\n    @vf.tool\n    def {tool.name}({parameters_of(tool)}) -> str: ...\n" for tool in tools)
        return render("instructions.md", sandbox=self.guest().describe(), stubs=stubs).strip()

    def from_plain_python(self, files: Mapping[str, str], family: Family) -> Mapping[str, str]:
        return {**files, self.code_file: native_source(files[self.code_file], family.tools)}

    def with_only_reward(self, files: Mapping[str, str], source: str) -> Mapping[str, str]:
        replacement = render("only_reward.py", control=source, as_rollout=render("as_rollout.py"))
        return {**files, self.code_file: f"{files[self.code_file]}\n{replacement}"}

    def guest(self) -> Guest:
        return Guest(("verifiers.v1", *self.libraries), read_package_file("adapter.py"), _SCORING_SECONDS)

    def open(self, files: Mapping[str, str], *, unsafe_no_sandbox: bool, scratch: Path | None = None) -> Environment:
        return self.guest().open(files, unsafe=unsafe_no_sandbox, parent=scratch)

    def export(self, files: Mapping[str, str], folder: Path) -> None:
        """Write the environment exactly as the agent wrote it, so that verifiers can load it directly."""
        for name, text in {"README.md": render("exported_README.md"), **files}.items():
            write_atomically(folder / _EXPORTED_FOLDER / name, text)
