"""The result of validating a workspace."""

from trainwright.jobs.job import Job
from trainwright.stored import Stored


class Problem(Stored):
    """One reason why a workspace cannot be trained. docs/reference/jobs.md lists the codes."""

    code: str
    message: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part)
        return f"{place}: {self.message}" if place else self.message


class Verdict(Stored):
    """Either the job that a valid workspace makes, or all problems that were found."""

    job: Job | None = None
    problems: tuple[Problem, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the workspace is valid."""
        return self.job is not None
